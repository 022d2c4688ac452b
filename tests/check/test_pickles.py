"""The pickles in `version1` are the first release's, and are never regenerated."""

import io
import json
import pickle
import re
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import dualnet as dn
from dualnet.frontends.topology.topology import primitives_of

FILES = Path(__file__).with_name("version1")
REFERENCE = Path(__file__).parents[2] / "docs" / "api.md"
PUBLIC_MODULES = re.findall(r"^\| `(dualnet[\w.]*)` \|", REFERENCE.read_text(), re.MULTILINE)


class PublicOnly(pickle.Unpickler):
    def find_class(self, module, name):
        assert not module.startswith("dualnet") or (module in PUBLIC_MODULES and not name.startswith("_"))
        return super().find_class(module, name)


def through_public_paths(thing):
    return PublicOnly(io.BytesIO(pickle.dumps(thing))).load()


@pytest.fixture(params=["released", "pickled again"])
def stored(request):
    things = dn.unpickle((FILES / "objects.pickle").read_bytes())
    if request.param == "released":
        return things
    return through_public_paths({name: x for name, x in things.items() if name not in ("explanation", "port")})


def test_the_reference_lists_the_public_modules():
    names = "session onnx_backend cluster conformance backend reference errors ops.matmul schedule memory"
    listed = {import_module(module).__name__ for module in PUBLIC_MODULES}
    assert listed == {"dualnet", *(f"dualnet.{name}" for name in names.split())}


def test_a_released_network_of_a_model_file_needs_no_migration():
    released = pickle.loads((FILES / "network.pickle").read_bytes())
    for net in (released, through_public_paths(released)):
        assert net.run({"x": np.float32([-1, 2, -3, 4])})["y"].tolist() == [0, 2, 0, 4]
        assert (net.backend, net._options.limits) == ("reference", dn.Limits(rank=5))


def test_a_graph_computes_what_it_did(stored):
    for net in (stored["network"], dn.Network(stored["topology"], backend="reference")):
        assert net.run({"x": np.ones((1, 1, 2, 2), np.float32)})["y"].ravel().tolist() == [-3, -4, -7, -8]


def test_every_primitive_finds_its_lowering(stored):
    lowered = [x for x in primitives_of(stored["every_primitive"]).values() if x.kind not in ("input", "data")]
    assert len({x.kind for x in lowered}) == 20
    assert all(x.lower.__name__ == x.kind for x in lowered)


def test_values_are_whole(stored):
    assert stored["layout"] == stored["tensor"].layout == dn.Layout((1, 1, 2, 2), "f32", "byxf", (0, 0, 0, 1), 9)
    assert stored["tensor"].memory().tolist() == list(range(8))
    assert stored["limits"] == dn.Limits(rank=5)
    assert (stored["custom_op"].name, stored["custom_op"].reference) == ("Negate", np.negative)


def test_a_report_writes_the_released_json_and_its_reproducer(stored, tmp_path):
    assert str(stored["error"]) == "failed"
    for report in (stored["report"], stored["error"].report):
        assert json.loads(report.to_json()) == json.loads((FILES / "report.json").read_text())
        report.save_reproducer(tmp_path / "step.npz")
        assert dn.crosscheck(tmp_path / "step.npz").first.fault == "overflow"


def test_released_descriptions_of_a_network_open():
    things = dn.unpickle((FILES / "objects.pickle").read_bytes())
    assert things["port"].shape == (1, 1, 2, 2)
    assert "y" in things["explanation"].steps[-1].nodes
    assert "reference" in str(things["explanation"])


@pytest.mark.parametrize("model", [b"", b"\x08\x08\x3a\x7f\x0a", b"\x08\x08\x3a\x02\x0a\x7f", 3])
def test_an_error_keeps_its_message(model):
    with pytest.raises(dn.DualnetError) as raised:
        dn.load(model, backend="reference")
    raised.value.__context__ = None  # once Dask is imported, its hook pickles the chain of causes too
    assert str(through_public_paths(raised.value)) == str(raised.value)

"""Files in format version 1, as a release wrote them. They are never regenerated: a change must go on reading them."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

import dualnet as dn
from check.doubles import chain
from dualnet.check import reproducer
from dualnet.ir.expr import F32, F64
from dualnet.ir.graph import Value, make_node
from dualnet.ops import codec
from dualnet.ops.convolution import Conv
from dualnet.ops.window import Window
from dualnet.options import Options
from dualnet.planning.tuning import node_key

FILES = Path(__file__).with_name("version1")


def test_a_reproducer_replays(double):
    assert dn.crosscheck(FILES / "reproducer.npz").ok
    double.faults["conv1"] = lambda y: y * 1.01
    assert "is the same as the saved one" in str(dn.crosscheck(FILES / "reproducer.npz"))


def test_a_tuning_file_still_finds_its_node(tmp_path, opencl_device):
    content = json.loads((FILES / "tuning.json").read_text())
    (table,) = content["devices"].values()
    (tmp_path / "own.json").write_text(json.dumps({**content, "devices": {f"opencl: {opencl_device.name}": table}}))

    def kernels(**options):
        return [step.kernel for step in dn.Network(chain([1])[0], backend="opencl", **options).explain().steps]

    assert "conv_direct" not in kernels()
    assert "conv_direct" in kernels(tuning="use_cache", tuning_file=tmp_path / "own.json")


@pytest.mark.parametrize(("name", "released"), json.loads((FILES / "ops.json").read_text()).items())
def test_an_op_keeps_its_fields(name, released):
    """Stored forms hold these names in this order. Any other field needs a default, for the files that lack it."""
    fields = dataclasses.fields(Window if name == "Window" else codec._op_classes()[name])
    assert [field.name for field in fields[: len(released)]] == released
    assert all(field.default is not dataclasses.MISSING for field in fields[len(released) :])


@pytest.mark.parametrize(("text", "data"), json.loads((FILES / "spellings.json").read_text()).items())
def test_an_op_is_stored_as_it_was_released(text, data):
    op = codec.decode(data, ())
    assert (codec.spell(op), codec.encode(op)) == (text, data)


def test_a_custom_op_is_spelled_by_its_name():
    op = dn.CustomOp("Gain", np.multiply, attributes={"by": 2.0}).bind({})
    assert codec.spell(op) == "Custom(definition=CustomOp('Gain'), values=(2.0,))"


def test_an_op_may_gain_a_field_and_move(monkeypatch):
    added = [("sums", np.dtype | None, None)]
    grown = dataclasses.make_dataclass("Conv", added, bases=(Conv,), frozen=True, repr=False)
    monkeypatch.setitem(codec._op_classes(), "Conv", grown)
    window = Window((3,), (1,), (1,), (0,), (0,))
    x, weights, y = (Value(shape, F32) for shape in ((1, 2, 5), (2, 2, 3), (1, 2, 3)))

    def key(op):
        return node_key(make_node(op, [x, weights], [y], ("conv",)), Options())

    assert key(Conv(window)) == key(grown(window)) != key(grown(window, sums=F64))
    assert codec.encode(grown(window)) == codec.encode(Conv(window))
    assert codec.decode(codec.encode(Conv(window)), ()) == grown(window)
    assert codec.decode(codec.encode(grown(window, sums=F64)), ()).sums is F64
    assert type(reproducer.read((FILES / "reproducer.npz").read_bytes(), Options())[1].nodes[0].op.core) is grown

"""Files in format version 1, as a release wrote them. They are never regenerated: a change must go on reading them."""

import dataclasses
import json
from pathlib import Path

import pytest

import dualnet as dn
from check.doubles import chain
from dualnet.ops import codec
from dualnet.ops.window import Window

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
    """Reproducers spell them out, and tuning files hold their digest. So a change here needs a migration."""
    kind = Window if name == "Window" else codec._op_classes()[name]
    assert [field.name for field in dataclasses.fields(kind)] == released

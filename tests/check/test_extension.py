"""Users' ops, and a third backend."""

import numba
import numpy as np
import pytest
from onnx import TensorProto, helper

import dualnet as dn
from check.doubles import gain_network, normal
from graphs import assert_close


def shifted_sums(out, x, y, scale, shift):
    width = len(x) // len(out)
    for i in range(len(out)):
        out[i] = x[i * width : (i + 1) * width].sum() * scale + y[0] + (shift >> 32)


ROW_SUMS = dn.CustomOp(
    "RowSums",
    lambda x, y, scale, shift: x.sum(-1) * scale + y.item() + (shift >> 32),
    opencl="""
        float total = 0;
        for (int j = 0; j < in0_shape[1]; j++) total += in0[i * in0_shape[1] + j];
        out[i] = total * scale + in1[0] + (shift >> 32);
    """,
    cpu=shifted_sums,
    shape=lambda x, y, **_: x[:-1],
    attributes={"scale": 1.0, "shift": 0},
)


def model(**attributes):
    nodes = [
        helper.make_node("Transpose", ["x"], ["turned"]),
        helper.make_node("Constant", [], ["seven"], value_ints=[7]),
        helper.make_node("RowSums", ["turned", "seven"], ["y"], "sums", domain="example.test", **attributes),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("example.test", 1)]
    return helper.make_model(helper.make_graph(nodes, "g", [x], [y]), opset_imports=opsets)


@pytest.mark.parametrize(("precision", "tolerance"), [("f32", 1e-6), ("f16", 1e-3)])
def test_an_op_serves_a_model_file_on_its_own_kernels(backend, precision, tolerance):
    options = {"backend": backend, "precision": precision, "strict": True, "crosscheck": "always"}
    net = dn.load(model(scale=0.5, shift=-3 << 32), custom_ops=[ROW_SUMS], **options)
    for x in (normal(30, 5), normal(3, 70)):
        assert_close(net.run({"x": x})["y"], (x.sum(0, np.float64) / 2 + 4).astype(np.float32), tolerance)


@pytest.mark.parametrize(
    ("attributes", "words"),
    [({"gain": 1.0}, "has no attribute 'gain'"), ({"scale": "1; }"}, "must be a number"), ({"shift": 0.5}, "whole")],
)
def test_a_model_sets_only_declared_attributes_of_the_declared_kind(attributes, words):
    with pytest.raises(dn.DualnetError, match=f"'sums'.*{words}"):
        dn.load(model(**attributes), custom_ops=[ROW_SUMS], backend="reference").run({"x": normal(2, 2)})


@pytest.mark.parametrize("dtype", ["f16", "i32"])
def test_the_result_has_the_declared_type(native_backend, dtype):
    op = dn.CustomOp("count", lambda x: x * 0 + np.arange(x.size).reshape(x.shape), opencl="out[i] = i;", dtype=dtype)
    topology, feeds = gain_network(op)
    result = dn.Network(topology, backend=native_backend).execute(feeds)["after"]
    assert (result.layout.dtype, result.memory().tolist()) == (dtype, list(range(0, -144, -1)))


def triple(out, x):
    out[:] = 3 * x


@pytest.mark.parametrize(
    ("side", "kernel"),
    [("opencl", {"opencl": "out[i] = in0[i] * 3.0f;"}), ("cpu", {"cpu": triple}), ("cpu", {"cpu": numba.njit(triple)})],
)
def test_a_wrong_kernel_is_blamed_like_any_other(side, kernel):
    report = dn.crosscheck(*gain_network(dn.CustomOp("gain", lambda x: x * 2, **kernel)))
    assert {(step.backend, step.nodes) for step in report.faults} == {(side, ("gain",))}


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_an_error_of_a_thousandth_in_one_element_is_found_in_any_precision(precision):
    op = dn.CustomOp("gain", lambda x: x + 2, opencl="out[i] = (in0[i] + 2) * (i == 77 ? 1.001f : 1);")
    assert dn.crosscheck(*gain_network(op), precision=precision).first.nodes == ("gain",)


def test_an_approximation_passes_only_if_it_says_so():
    def approximate(**keywords):
        return dn.CustomOp("third", lambda x: x / 3, opencl="out[i] = in0[i] * 0.333f;", **keywords)

    assert not dn.crosscheck(*gain_network(approximate())).ok
    assert dn.crosscheck(*gain_network(approximate(tolerance=2e-3))).ok


def overrun(out, x):
    out[len(out)] = 0


@pytest.mark.parametrize(
    ("op", "words"),
    [
        (dn.CustomOp("mine", lambda x: 1 / 0), "reference of the custom op 'mine' raised ZeroDivisionError"),
        (dn.CustomOp("mine", lambda x: x[0]), "but numbers of shape 1x4x6x6 are due"),
        (dn.CustomOp("mine", abs, shape=lambda x: [1.5]), "whole numbers"),
        (dn.CustomOp("mine", abs, cpu=overrun), "CPU kernel of the custom op 'mine' raised IndexError"),
        (dn.CustomOp("mine", abs, cpu=lambda out, x: x.no_such_thing), "raised TypingError"),
    ],
)
def test_faulty_user_code_gives_an_error_that_names_the_node(op, words):
    with pytest.raises(dn.DualnetError, match=f"'gain'.*{words}"):
        topology, feeds = gain_network(op)
        dn.Network(topology, backend="cpu").run(feeds)


@pytest.mark.parametrize(
    "keywords", [{"reference": None}, {"opencl": 1}, {"dtype": "bin"}, {"attributes": {"in0": 1}}, {"tolerance": 2}]
)
def test_bad_definitions(keywords):
    with pytest.raises(dn.DualnetError, match=r"must be|cannot name"):
        dn.CustomOp("mine", **{"reference": abs, **keywords})


PLUGIN = """
from dualnet.reference import Reference

class Third(Reference):
    name = "third"
"""


def test_a_third_backend_plugs_in_by_entry_point_and_runs_the_conformance_cases(tmp_path, monkeypatch):
    from dualnet.conformance.__main__ import main

    (tmp_path / "third_backend.py").write_text(PLUGIN)
    (metadata := tmp_path / "third-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: third\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[dualnet.backends]\nthird = third_backend:Third\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "third" in [device.backend for device in dn.devices()]
    assert dn.crosscheck(*gain_network(dn.CustomOp("gain", abs)), ("cpu", "third")).ok
    assert main(["third", "--only", "conv"]) == 0

"""Overflow in half precision, and the way out of it."""

import numpy as np
import pytest

import dualnet as dn
from check.doubles import chain, normal
from dualnet.ops.bitcast import BitCast
from graphs import assert_close, program

THIRD_OVERFLOWS = (30, 30, 300, 0.001)


@pytest.mark.parametrize("precision", ["f32_f16", "f16", ("f32", "f16")])
def test_the_third_convolution_is_named_even_if_both_sides_overflow(precision):
    first = dn.crosscheck(*chain(THIRD_OVERFLOWS), precision=precision).first
    assert (first.nodes[0], first.fault) == ("conv3", "overflow")
    assert "overflows f16" in first.reason


def test_the_first_run_names_it_and_its_advice_works():
    topology, feeds = chain(THIRD_OVERFLOWS)
    with pytest.raises(dn.CrosscheckError, match=r"overflows at 'conv3'.*keep_f32=") as raised:
        dn.Network(topology, backend="opencl", precision="f16").run(feeds)
    keep = raised.value.report.keep_f32
    assert {name[-1] for name in keep} == {"3"}
    got = dn.Network(topology, backend="opencl", precision="f16", keep_f32=keep).run(feeds)["relu4"]
    assert_close(got, dn.Network(topology, backend="reference").run(feeds)["relu4"], 5e-3)


@pytest.mark.parametrize(
    ("gains", "scale", "node"),
    [((30, 30, 300, 1), 1, "conv3"), ((1e-3, 1e6, 1e-3, 1), 1, "conv2"), ((1e-4, 1, 1, 1), 1e5, "conv1")],
    ids=["several results", "weights", "the input"],
)
def test_one_round_of_advice_is_enough(gains, scale, node):
    topology, feeds = chain(gains)
    feeds["x"] *= scale
    report = dn.crosscheck(topology, feeds, ("reference", "double"), "f16")
    assert (report.first.nodes[0], report.first.fault) == (node, "overflow")
    again = dn.crosscheck(topology, feeds, ("reference", "double"), ("f32", "f16"), keep_f32=report.keep_f32)
    assert again.ok, again
    assert again.outputs["relu4"] < 5e-3


def test_a_cancellation_passes_with_advice_that_restores_accuracy():
    t = dn.Topology()
    x = t.pooling(t.activation(t.input("x", (1, 2, 8, 8)), "linear", 1, 2000, id="lift"), "max", 1, id="carry")
    t.activation(t.activation(x, "linear", 1, -2000, id="drop"), "tanh", id="end")
    arguments = t, {"x": normal(1, 2, 8, 8)}, ("reference", "double"), ("f32", "f16")
    report = dn.crosscheck(*arguments)
    assert (report.ok, report.keep_f32) == (True, ("lift", "carry", "end"))
    assert report.outputs["end"] > 0.1
    assert dn.crosscheck(*arguments, keep_f32=report.keep_f32).outputs["end"] < 1e-3


def test_a_cast_that_the_model_asks_for_may_overflow():
    x = np.array([1e6, 1], np.float32)
    assert dn.crosscheck(program(lambda b, x: b.cast(x, np.float16), [x]), {"x0": x}, ("reference", "double")).ok


def test_a_mask_of_minus_infinity_is_no_overflow():
    x = normal(4).astype(np.float16)
    masked = program(lambda b, x: b.map("add", x, b.constant([0, -np.inf, 0, 0], np.float16)), [x])
    assert dn.crosscheck(masked, {"x0": x}, ("reference", "double"), "f16").ok


@pytest.mark.parametrize(("source", "target"), [("f2", "i2"), ("f4", "i4")])
def test_a_bit_cast_sees_its_declared_type_and_must_be_exact(double, source, target):
    x = np.array([1, -2.5, 0.25], source)
    bits = program(lambda b, x: b.add(BitCast(np.dtype(target)), b.map("neg", x)), [x])
    got = dn.Network(bits, backend="reference", precision="f16").run({"x0": x})["y0"]
    np.testing.assert_array_equal(got, (-x).view(target))
    double.faults["node"] = lambda y: y + (y.dtype.kind == "i")
    assert dn.crosscheck(bits, {"x0": x}, ("reference", "double"), "f16").first.op == "BitCast"


def test_a_sum_of_squares_stays_wide():
    def norm(b, x):
        return b.map("sqrt", b.reduce(b.map("mul", x, x), "sum", [1]))

    x = normal(4, 50) * 1000
    got = dn.Network(program(norm, [x]), backend="reference", precision="f16").run({"x0": x})["y0"]
    assert_close(got, np.linalg.norm(x, axis=1, keepdims=True), 1e-3)


@pytest.mark.parametrize("optimize", [True, False])
def test_arithmetic_that_ends_in_integers_stays_wide(optimize):
    def halve(b, x):
        return b.cast(b.reshape(b.map("mul", b.cast(x, np.float32), 0.5), [-1]), np.int32)

    x = np.arange(9000, 9012, dtype=np.int32).reshape(3, 4)
    net = dn.Network(program(halve, [x]), backend="reference", precision="f16", optimize=optimize)
    np.testing.assert_array_equal(net.run({"x0": x})["y0"], x.ravel() // 2)


def test_a_misspelt_node_is_refused():
    with pytest.raises(dn.DualnetError, match="keep_f32 names 'conv33'"):
        dn.Network(chain()[0], backend="reference", precision="f16", keep_f32=["conv33"])
    with pytest.raises(dn.DualnetError, match="kernels names 'conv33'"):
        dn.Network(chain()[0], backend="reference", kernels={"conv33": "numpy"})

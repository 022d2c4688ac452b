"""Binary networks as training code writes them, and what `explain` says of layers that narrowly are not."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto

import dualnet as dn
from graphs import assert_close
from passes.binary.models import Model, ops


def detached(m, signs, carrier):
    return m("Add", m("Sub", m("Identity", signs), m("Identity", carrier)), carrier)


def bi_real(m, x):
    """The carrier is two parabolas between -1 and 1, chosen by products with masks."""
    square, twice, carrier = m("Mul", x, x), m("Mul", x, 2.0), -1.0
    for edge, piece in ((-1.0, m("Add", square, twice)), (0.0, m("Add", m("Neg", square), twice)), (1.0, 1.0)):
        below = m("Cast", m("Less", x, edge), to=TensorProto.FLOAT)
        carrier = m("Add", m("Mul", carrier, below), m("Mul", piece, m("Sub", 1.0, below)))
    return detached(m, m("Sign", x), carrier)


ESTIMATORS = {
    "plain": lambda m, x: m("Add", x, m("Sub", m("Sign", x), x)),
    "subtracted": lambda m, x: m("Sub", x, m("Sub", x, m.step(x))),
    "zero first": lambda m, x: m("Add", m("Sub", x, x), m("Sign", x)),
    "clipped": lambda m, x: detached(m, m("Sign", x), m("Clip", x, -1.0, 1.0)),
    "clipped before both": lambda m, x: detached(m, m.step(c := m("Clip", x, -1.0, 1.0)), c),
    "tanh": lambda m, x: detached(m, m.step(x), m("Tanh", m("Div", x, 0.3))),
    "bi-real": bi_real,
    "react": lambda m, x: bi_real(m, m("Add", x, m.rng.standard_normal((16, 1, 1)))),
}


def trained_conv(m, x):
    latent = m.rng.standard_normal((16, 16, 3, 3)) * 0.1
    signs = m("Mul", m("ReduceMean", m("Abs", latent), axes=[1, 2, 3]), m("Sign", latent))
    return m("Conv", x, detached(m, signs, m("Clip", latent, -1.0, 1.0)), pads=[1] * 4)


def two_layers(name, shortcut=False):
    m, x = Model((2, 16, 6, 5)), "x"
    m.x += m.rng.standard_normal(m.x.shape) * (m.x != 0)
    for _ in range(2):
        y = m("Add", trained_conv(m, ESTIMATORS[name](m, x)), m.rng.standard_normal((16, 1, 1)))
        x = m("Add", y, x) if shortcut else y
    return m, m.proto(x)


def run(model, x, backend):
    """The steps, once the result has been found to be that of ONNX Runtime's float kernels."""
    (want,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    with dn.load(model, backend=backend, crosscheck="off", strict=True) as net:
        assert_close(*net.run({"x": x}).values(), want, 1e-5)
        return [op for op in ops(net.explain({"x": x}).steps) if op[0].isupper()]


@pytest.mark.parametrize("name", ESTIMATORS)
def test_bits_stay_packed_through_an_estimator(name):
    m, model = two_layers(name)
    assert run(model, m.x, "reference") == ["PackBits", "BinaryConvToBits", "BinaryConv"]


def test_a_react_block_computes_nothing_for_its_gradient():
    m, model = two_layers("react", shortcut=True)
    assert run(model, m.x, "cpu") == ["PackBits", "BinaryConv"] * 2
    assert len(ops(dn.load(model, backend="cpu").explain().steps)) == 4


@pytest.mark.parametrize("value", [2.0**25, -3e38, np.inf, np.nan])
def test_beyond_its_limit_an_estimator_gives_what_the_graph_says(value, backend):
    m = Model((1, 8, 2, 3))
    model = m.proto(m.conv(m("Add", "x", m("Sub", m.step("x"), "x")), 8, 8, 1))
    m.x[0, 3, 1, 1] = 2.0**24
    assert "BinaryConv" in run(model, m.x, backend)
    m.x[0, 3, 1, 1] = value
    run(model, m.x, backend)


def estimated_by(carrier):
    return lambda m: m.conv(detached(m, m.step("x"), carrier(m)), 8, 4)


NEAR_MISSES = {
    "feature 0 range from 0 to 1": lambda m: m(
        "Conv", m.step("x"), m.signs(4, 8, 1, 1) * (np.arange(8) > 0)[:, None, None]
    ),
    "range from 1 to 1.00001": lambda m: m("Conv", m.step("x"), np.resize([1, -1.00001], (4, 8, 1, 1))),
    "values -1, 3 are not": lambda m: m.conv(m("Where", m("Greater", "x", 0.0), 3.0, -1.0), 8, 4),
    "two or three values": lambda m: m.conv(m("AveragePool", m("Sign", "x"), kernel_shape=[2, 2]), 8, 4),
    "padding of 0.5": lambda m: m.conv(m("Pad", m.step("x"), [0, 0, 1, 1] * 2, 0.5), 8, 4),
    "fewer than 4": lambda m: m.conv(m.step("x"), 8, 8, group=8),
    "estimator cannot": estimated_by(lambda m: m("Reciprocal", "x")),
    "estimator cannot be": estimated_by(lambda m: m("Transpose", "x", perm=[0, 1, 3, 2])),
    "estimator cannot be shown": lambda m: m.conv(m("Concat", *[ESTIMATORS["plain"](m, "x")] * 2, axis=1), 16, 4),
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_a_near_miss_stays_in_float_and_says_why(reason):
    m = Model((1, 8, 5, 5))
    layer = NEAR_MISSES[reason](m)
    explanation = dn.load(m.proto(layer), backend="reference").explain()
    (remark,) = explanation.remarks
    assert remark.startswith(f"{layer!r} is not a binary layer: ") and reason in remark
    assert ops(explanation.steps)[-1] == "Conv"


def test_an_ordinary_layer_gets_no_remark():
    m = Model((1, 8, 5, 5))
    assert dn.load(m.proto(m.conv(m("Relu", "x"), 8, 4)), backend="reference").explain().remarks == ()

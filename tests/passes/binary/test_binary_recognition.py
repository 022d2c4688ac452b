"""The passes, on the reference backend: what they recognise, what stays packed, and that no answer changes."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import dualnet as dn
from passes.binary.models import SPELLINGS, Model, ops, random_chain

PACKED_CHAIN = ["PackBits", "BinaryConvToBits", "BinaryConv"]


def check(m, *outputs):
    return m.check(*outputs, backend="reference")


def heavy(steps):
    """The steps other than elementwise ones."""
    return [op for op in ops(steps) if op[0].isupper()]


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("pad", [0, 1])
def test_every_spelling_stays_packed_between_layers(spelling, pad):
    m, x = Model((2, 40, 6, 7)), "x"
    for _ in range(2):
        x = m.batch_norm(m.conv(SPELLINGS[spelling](m, x), 40, 40, scaled=True, pads=[pad] * 4), 40)
    assert ops(check(m, x))[:3] == PACKED_CHAIN


@pytest.mark.parametrize("fill", [-1.0, 0.0, 1.0])
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_pad_joins_the_convolution(fill, channels_last):
    m = Model((1, 8, 8, 8))
    if channels_last:
        padded = m("Transpose", m("Pad", m.step("x"), [0, 2, 0, 0, 0, 1, 3, 0], fill), perm=[0, 3, 1, 2])
    else:
        padded = m("Pad", m.step("x"), [0, 0, 2, 0, 0, 0, 1, 3], fill)
    assert ops(check(m, m.conv(padded, 8, 5))) == ["PackBits", "BinaryConv"]


def test_a_pad_beside_other_padding_stays():
    m = Model((1, 8, 5, 5))
    padded = m("Pad", m.step("x"), [0, 0, 1, 1] * 2, 1.0)
    assert heavy(check(m, m.conv(padded, 8, 5, pads=[1] * 4))) == ["Pad", "PackBits", "BinaryConv"]


def planes_between_layers(features, size, pad, offset):
    m = Model((1, features, 6, 6))
    sums = m.conv(m.step("x"), features, 32, size, pads=[pad] * 4)
    steps = check(m, m.conv(m("Sign", m("Add", sums, offset)), 32, 8))
    assert heavy(steps) == PACKED_CHAIN
    return {"u32[1x1": 1, "u32[1x2": 2}[steps[1].result[:7]]


def test_a_sign_gets_a_second_plane_only_if_it_can_be_zero():
    assert planes_between_layers(4, 3, 0, 0.0) == 2
    assert planes_between_layers(4, 3, 0, 0.5) == 1
    assert planes_between_layers(4, 3, 0, 1.0) == 1  # an even sum is never -1
    assert planes_between_layers(5, 3, 0, 0.0) == 1
    assert planes_between_layers(5, 3, 1, 0.0) == 2  # at the border, zeros leave an even number of terms


def test_zero_scales_and_filters_give_constant_bits():
    m = Model((1, 16, 5, 5))
    weights = m.signs(16, 16, 1, 1) * np.resize([1, 0, -2, 1], (16, 1, 1, 1))
    scaled = m("Mul", m("Conv", m.step("x"), weights), np.resize([0.0, 1, -1], (16, 1, 1)))
    shifted = m("Add", scaled, np.resize([0.0, 1, -1, 100, -100], (16, 1, 1)))
    assert heavy(check(m, m.conv(m("Sign", shifted), 16, 4))) == PACKED_CHAIN


@pytest.mark.parametrize("order", ["pool norm sign", "norm pool sign", "norm sign pool", "norm pool norm sign"])
def test_max_pooling_works_on_bits(order):
    m = Model((2, 24, 9, 9))
    x = m.conv(m.step("x"), 24, 40, scaled=True)
    for name in order.split():
        if name == "pool":
            x = m("MaxPool", x, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1], ceil_mode=1)
        else:
            x = m.batch_norm(x, 40) if name == "norm" else m("Sign", x)
    assert heavy(check(m, m.conv(x, 40, 8, pads=[1] * 4))) == ["PackBits", "BinaryConvToBits", "PoolBits", "BinaryConv"]


@pytest.mark.parametrize("channels_last", [False, True])
def test_bits_stay_packed_into_fully_connected_layers(channels_last):
    m = Model((3, 16, 5, 6))
    x = m.batch_norm(m.conv(m.step("x"), 16, 20), 20)
    x = m("Flatten", m("Transpose", x, perm=[0, 2, 3, 1]) if channels_last else x)
    x = m("Gemm", m.step(x), m.signs(33, 240) * m.scales(33, 1), m.scales(33), transB=1, alpha=0.5)
    x = m("MatMul", m("Sign", x), m.signs(33, 7))
    assert heavy(check(m, x)) == ["PackBits", "BinaryConvToBits", "BinaryConvToBits", "BinaryConv"]


def test_sequences_stay_packed():
    m = Model((2, 12, 9))
    x = m("Conv", m.step("x"), m.signs(12, 12, 3), pads=[1, 1])
    x = m("MatMul", m.step(m("Transpose", x, perm=[0, 2, 1]), m.scales(12)), m.signs(12, 5))
    assert ops(check(m, x)) == PACKED_CHAIN


def test_layers_that_read_the_same_signs_share_their_bits():
    m = Model((1, 16, 6, 6))
    signs = m.step(m.conv(m.step("x"), 16, 16))
    assert ops(check(m, m.conv(signs, 16, 8), m.conv(signs, 16, 4, 1))) == [*PACKED_CHAIN, "BinaryConv"]


def test_sums_that_are_needed_as_floats_are_computed_once():
    m = Model((1, 16, 6, 6))
    sums = m.conv(m.step("x"), 16, 16)
    assert ops(check(m, sums, m.conv(m.step(sums), 16, 8))) == ["PackBits", "BinaryConv"] * 2


def test_each_step_bears_the_names_of_its_own_nodes():
    m, x = Model((1, 8, 9, 9)), "x"
    for _ in range(3):
        x = m.conv(m.step(x), 8, 8)
    names = [("Greater0", "Where1"), ("Conv2", "Greater3", "Where4"), ("Conv5", "Greater6", "Where7"), ("Conv8",)]
    assert [step.nodes for step in check(m, x)] == names


NOT_BINARY = {
    "uneven weights": lambda m: m("Conv", m.step("x"), m.signs(4, 8, 1, 1) * m.scales(1, 8, 1, 1)),
    "a zero weight": lambda m: m("Conv", m.step("x"), m.signs(4, 8, 1, 1) * (np.arange(8) > 0)[:, None, None]),
    "a float input": lambda m: m.conv(m("Relu", "x"), 8, 4),
    "a scale for each input feature": lambda m: m.conv(m("Mul", m.step("x"), np.arange(8.0)[:, None, None]), 8, 4),
    "uneven levels": lambda m: m.conv(m("Where", m("Greater", "x", 0.0), 3.0, -1.0), 8, 4),
    "another pad value": lambda m: m.conv(m("Pad", m.step("x"), [0, 0, 1, 1] * 2, 0.5), 8, 4),
    "an average": lambda m: m.conv(m("AveragePool", m.step("x"), kernel_shape=[2, 2]), 8, 4),
    "depthwise": lambda m: m.conv(m.step("x"), 8, 8, group=8),
}


@pytest.mark.parametrize("case", NOT_BINARY)
def test_other_layers_stay_in_float(case):
    m = Model((1, 8, 5, 5))
    assert heavy(check(m, NOT_BINARY[case](m)))[-1] == "Conv"


NOT_MONOTONE = {
    "abs": lambda m, x: m("Sub", m("Abs", x), 3.0),
    "square": lambda m, x: m("Sub", m("Mul", x, x), 9.0),
    "equal": lambda m, x: m("Cast", m("Equal", x, 2.0), to=TensorProto.FLOAT),
    "prelu": lambda m, x: m("Sub", m("PRelu", x, np.resize([0.5, -0.5], (8, 1, 1))), 1.0),
    "reciprocal": lambda m, x: m("Div", 1.0, m("Add", x, 0.5)),
    "a level for each pixel": lambda m, x: m("Add", x, m.scales(3, 3)),
}


@pytest.mark.parametrize("case", NOT_MONOTONE)
def test_what_is_no_threshold_is_computed_in_float(case):
    m = Model((1, 8, 5, 5))
    x = NOT_MONOTONE[case](m, m.conv(m.step("x"), 8, 8))
    assert heavy(check(m, m.conv(m.step(x), 8, 4))) == ["PackBits", "BinaryConv"] * 2


@pytest.mark.parametrize("spelling", [name for name in SPELLINGS if "sign" not in name])
def test_folded_thresholds_are_exact_to_the_last_bit(spelling, backend):
    """Around the point where `x * scale + offset` changes sign, and for values that are not numbers."""
    m = Model((1, 32, 4, 9))
    scale, offset = m.rng.standard_normal((2, 32, 1, 1)).astype(np.float32)
    offset[:4] = 0
    m.x[0] = ((-offset / scale).view(np.int32) + np.arange(-4, 5, dtype=np.int32)).view(np.float32)
    m.x[0, :, 0] = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-45, -1e-45, 3e38]
    signs = SPELLINGS[spelling](m, m("Add", m("Mul", "x", scale), offset))
    assert ops(m.check(m.conv(signs, 32, 32, 1), backend=backend))[:2] == ["PackBits", "BinaryConv"]


def test_the_sign_of_nan_is_nan(backend):
    m = Model((1, 4))
    model = m.proto(m("MatMul", m("Sign", "x"), np.ones((4, 1))))
    (got,) = dn.load(model, backend=backend).run({"x": np.float32([[np.nan, 2, 3, -np.nan]])}).values()
    assert np.isnan(got.item())


def test_bipolar_quant_with_scales():
    m, quantise = Model((5, 48)), {"domain": "qonnx.custom_op.general"}
    weights, scales = m.rng.standard_normal((2, 48, 48)), np.abs(m.scales(48))
    x, want = "x", m.x
    for matrix in weights:
        x = m("MatMul", m("BipolarQuant", x, 0.5, **quantise), m("BipolarQuant", matrix, scales, **quantise))
        want = np.where(want >= 0, 0.5, -0.5) @ np.where(matrix >= 0, scales, -scales)
    model = m.proto(x)
    model.opset_import.append(helper.make_opsetid(quantise["domain"], 1))
    net = dn.load(model, backend="reference")
    np.testing.assert_array_equal(net.run({"x": m.x})[x], want)
    assert ops(net.explain().steps)[:3] == PACKED_CHAIN


def test_bits_that_a_topology_declares_are_never_unpacked():
    rng, t = np.random.default_rng(0), dn.Topology()
    x, weights = rng.standard_normal((1, 40, 6, 6), np.float32), rng.choice([-1, 1], (2, 40, 40, 1, 1))
    y, want = t.input("x", x.shape), x
    for matrix in weights:
        y = t.binary_convolution(t.reorder(y, "bin", "b_fs_yx_32fp"), matrix)
        want = np.einsum("oi,biyx->boyx", matrix[:, :, 0, 0], np.where(want > 0, 1, -1))
    net = dn.Network(t, backend="reference")
    np.testing.assert_array_equal(net.run({"x": x})[y], want)
    assert ops(net.explain().steps) == PACKED_CHAIN


@pytest.mark.parametrize("seed", range(40))
def test_random_chains_are_binary_throughout(seed):
    assert not {"Conv", "MatMul"} & set(ops(check(*random_chain(seed))))

"""How an op is spelled out or rewritten must not move, make or hide a NaN or an infinity."""

import itertools

import numpy as np
import pytest

from frontends.onnx.build import floats, ints, load, model, node, peer, run, single
from graphs import assert_close, random

MARKS = [np.nan, np.inf, -np.inf]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def with_mark(array, mark, place=None):
    marked = array.copy()
    marked.flat[array.size * 3 // 7 if place is None else place] = mark
    return marked


def scattered(x, weights, strides, dilations, group):
    """A transposed convolution by its definition."""
    (_, _, *image), (depth, each, *taps) = x.shape, weights.shape
    size = (np.array(image) - 1) * strides + (np.array(taps) - 1) * dilations + 1
    y = np.zeros((len(x), group, each, *size))
    for channel, pixel, tap in itertools.product(range(depth), np.ndindex(*image), np.ndindex(*taps)):
        at = np.multiply(pixel, strides) + np.multiply(tap, dilations)
        y[:, channel * group // depth, :, *at] += np.outer(x[:, channel, *pixel], weights[channel, :, *tap])
    return y.reshape(len(x), -1, *size).astype(np.float32)


@pytest.mark.parametrize(
    ("image", "taps", "strides", "dilations", "group"),
    [((4, 3), (3, 3), (2, 2), (1, 1), 1), ((3, 4), (2, 3), (3, 1), (1, 2), 2), ((5,), (4,), (4,), (2,), 1)],
)
@pytest.mark.parametrize(("marked", "fed"), [(0, 1), (1, 1), (1, 2)], ids=["input", "weights", "fed weights"])
def test_transposed_convolution(native_backend, image, taps, strides, dilations, group, marked, fed):
    for mark in MARKS[:2]:
        operands = [random((2, 4, *image)), random((4, 3, *taps))]
        operands[marked] = with_mark(operands[marked], mark)
        layer = single("ConvTranspose", *operands, fed=fed, strides=strides, dilations=dilations, group=group)
        assert_close(run(*layer, native_backend, strict=True)[0], scattered(*operands, strides, dilations, group))


@pytest.mark.parametrize("group", [1, 4])
@pytest.mark.parametrize("fed", [1, 2])
def test_padding_meets_every_weight(native_backend, group, fed):
    x, weights = random((1, 4, 5, 5)), with_mark(random((4, 4 // group, 3, 3)), np.inf, 0)
    want = peer(*single("Conv", np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), weights, group=group))[0]
    assert np.isnan(want[0, 0, 0]).all()
    assert_close(run(*single("Conv", x, weights, fed=fed, group=group, pads=[1] * 4), native_backend)[0], want)


@pytest.mark.parametrize("mark", MARKS)
def test_columns_to_image(backend, mark):
    x = with_mark(random((2, 12, 12)), mark)
    layer = single("Col2Im", x, ints(7, 5), ints(3, 2), strides=[2, 1], dilations=[1, 2], pads=[1, 0, 1, 0])
    assert_close(run(*layer, backend)[0], peer(*layer)[0])


@pytest.mark.parametrize("fed", [1, 2])
def test_a_slope_touches_only_negative_values(backend, fed):
    x, slopes = np.float32([[1, 2, 3], [-1, -2, -3]]), floats(np.nan, np.inf, 0.5)
    assert_close(run(*single("PRelu", x, slopes, fed=fed), backend)[0], np.where(x < 0, x * slopes, x))


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_an_antialiased_resize_spreads_a_mark_only_as_far_as_its_filter_reaches(backend, mode):
    x = np.eye(20, dtype=np.float32)[None, None]
    layer, _ = single("Resize", x, None, None, ints(1, 1, 20, 7), mode=mode, antialias=1)
    weights = peer(layer, {"x0": x})[0]
    got = run(layer, {"x0": np.where(x, np.nan, x)}, backend)[0]
    np.testing.assert_array_equal(np.isnan(got), np.abs(weights) > 1e-6)


@pytest.mark.parametrize("operand", range(3), ids=list("qkv"))
@pytest.mark.parametrize("cap", [0.0, 5.0])
def test_a_row_without_keys_is_zero_but_a_nan_stays(backend, operand, cap):
    operands, mask = list(random((3, 1, 2, 4, 8))), np.ones((4, 4), bool)
    mask[3], operands[operand] = False, with_mark(operands[operand], np.nan, 9)
    q, k, v = (x.astype(np.float64) for x in operands)
    scores = q @ k.swapaxes(2, 3) / np.sqrt(8)
    powers = np.exp(np.tanh(scores / cap) * cap if cap else scores)
    want = (powers / powers.sum(3, keepdims=True) @ v).astype(np.float32)
    (got,) = run(*single("Attention", *operands, mask, fed=4, opset=23, softcap=cap), backend, strict=True)
    assert np.isnan(want).any()
    assert_close(got[:, :, :3], want[:, :, :3])
    assert not got[:, 1, 3].any()


@pytest.mark.parametrize("op", ["Mul", "Div"])
@pytest.mark.parametrize(
    ("size", "factor"), [(10, 1e38), (1e-9, 1e-38), (1e36, 1e4), (1e36, 1e-4), (1, 0), (1, np.inf), (1, np.nan)]
)
def test_a_factor_is_folded_only_where_the_weights_can_hold_it(backend, op, size, factor):
    x, weights = np.abs(random((3, 16))) / np.float32(100 * size), random((16, 8)) * np.float32(size)
    nodes = [node("MatMul", "x,w", "p"), node(op, "p,c")]
    layers = model(nodes, {"x": x}, constants={"w": weights, "c": np.full(8, factor, np.float32)})
    want = {"Mul": np.multiply, "Div": np.divide}[op](x.astype(np.float64) @ weights, np.float32(factor))
    assert_close(run(layers, {"x": x}, backend)[0], want.astype(np.float32), 1e-4)


@pytest.mark.parametrize("shape", [(2, 64), (1, 32, 5, 5), (1, 40, 1, 1)])
def test_a_binary_layer_passes_nan_on_and_then_returns_to_bits(native_backend, shape):
    x = random(shape)
    weights = np.sign(random((64, 8) if x.ndim == 2 else (8, shape[1], *[min(3, shape[2])] * 2)))
    nodes = [node("Sign", "x", "s"), node("MatMul" if x.ndim == 2 else "Conv", "s,w")]
    layers = model(nodes, {"x": x}, constants={"w": weights})
    with load(layers, native_backend) as net:
        for fed in (x, with_mark(x, np.nan, 0), with_mark(x, np.nan, -1), with_mark(x, -np.inf), x):
            product = model(nodes[1:], {"s": x}, constants={"w": weights})
            np.testing.assert_array_equal(net.run({"x": fed})["y"], peer(product, {"s": np.sign(fed)})[0])
        assert any("binary" in step.kernel for step in net.explain({"x": x}).steps)

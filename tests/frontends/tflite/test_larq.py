"""Larq's operators against their definitions on signs, in NumPy."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import dualnet as dn
from frontends.tflite.files import RELU, SAME, VALID, File, fed, load, result, run, single
from graphs import assert_close, random


def signs(x):
    return np.where(x < 0, -1.0, 1.0)


def words(values):
    """Larq's packing: along the last axis, a set bit for each negative value."""
    negative = np.pad(values < 0, [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % 32)])
    return np.ascontiguousarray(np.packbits(negative, -1, bitorder="little")).view("<i4")


def convolve(x, weights, padding=SAME, stride=1, dilation=1, pad_value=1):
    span = 2 * dilation + 1
    if padding == SAME:
        margins = [max((-(-length // stride) - 1) * stride + span - length, 0) for length in x.shape[1:3]]
        x = np.pad(x, [(0, 0), *((m // 2, m - m // 2) for m in margins), (0, 0)], constant_values=pad_value)
    windows = sliding_window_view(x, (span, span), (1, 2))[:, ::stride, ::stride, :, ::dilation, ::dilation]
    groups = x.shape[3] // weights.shape[3]
    pairs = zip(np.split(windows, groups, 3), np.split(weights, groups), strict=True)
    return np.concatenate([np.einsum("byxcij,oijc->byxo", *pair) for pair in pairs], 3)


def settings(channels, padding=SAME, stride=1, dilation=1, pad_value=1, activation=0):
    return {
        "channels_in": channels,
        "dilation_height_factor": dilation,
        "dilation_width_factor": dilation,
        "fused_activation_function": activation,
        "pad_values": pad_value,
        "padding": padding,
        "stride_height": stride,
        "stride_width": stride,
    }


def one_layer(channels, depth, window, activation=0, out="float32"):
    graph, x, weights = File().main, random((2, 7, 6, channels)), signs(random((6, 3, 3, depth)))
    x[0, 0] = 0
    factor, bias = random((6,)), random((6,), seed=1)
    inputs = [graph.op("LceQuantize", [fed(x)], out="int32"), words(weights), factor, bias, None]
    sums = convolve(signs(x), weights, **window)
    file = graph.gives(graph.op("LceBconv2d", inputs, settings(channels, **window, activation=activation), out))
    return file, (np.maximum(sums, 0) if activation else sums) * factor + bias


LAYERS = [
    (32, 32, {}),
    (40, 40, {"pad_value": 0}),
    (6, 6, {"stride": 2}, RELU),
    (70, 70, {"padding": VALID, "dilation": 2}),
    (128, 64, {"stride": 2, "pad_value": 0}),
]


@pytest.mark.parametrize("layer", LAYERS)
def test_binary_convolution_to_floats(layer):
    file, want = one_layer(*layer)
    assert_close(*run(file), want.astype(np.float32))


def test_binary_convolution_to_int8():
    file, want = one_layer(32, 32, {}, out=result("int8", 0.3, 4))
    np.testing.assert_array_equal(*run(file), np.clip(np.rint(want / 0.3) + 4, -128, 127).astype(np.int8))


def chain():
    """Quantise, convolve to bits, pool, convolve to floats. Returns the file, and each stage on signs."""
    graph, x = File().main, random((2, 8, 6, 40))
    first, second = signs(random((36, 3, 3, 40))), signs(random((5, 3, 3, 36)))
    thresholds = np.arange(162, 198, dtype=np.int32)
    thresholds[:2] = np.iinfo(np.int32).min, np.iinfo(np.int32).max  # channels whose sign never changes
    pool = {"padding": SAME, "stride_height": 2, "stride_width": 2, "filter_height": 2, "filter_width": 2}
    bits = graph.op("LceQuantize", [fed(x)], out="int32")
    bits = graph.op(
        "LceBconv2d", [bits, words(first), None, None, thresholds], settings(40), result("int32", name="bits")
    )
    bits = graph.op("LceBMaxPool2d", [bits], pool, result("int32", name="pooled"))
    inputs = [bits, words(second), np.ones(5, np.float32), np.zeros(5, np.float32), None]
    hidden = np.where((360 - convolve(signs(x), first)) / 2 > thresholds, -1.0, 1.0)
    pooled = hidden.reshape(2, 4, 2, 3, 2, 36).max((2, 4))
    return graph.gives(graph.op("LceBconv2d", inputs, settings(36))), hidden, pooled, convolve(pooled, second)


def test_a_chain_is_exact_and_stays_packed(native_backend):
    file, _, _, want = chain()
    np.testing.assert_array_equal(*run(file, native_backend), want)
    kernels = [step.kernel for step in load(file, native_backend, strict=True).explain().steps]
    assert len(kernels) == 4 and all("binary" in kernel for kernel in kernels), kernels


def test_words_leave_and_enter_a_model_in_larqs_form():
    file, hidden, pooled, _ = chain()
    for got, want in zip(run(file, outputs=["bits", "pooled"]), (hidden, pooled), strict=True):
        assert_close(got, words(want))
    for out, want in [
        (result(shape=hidden.shape), hidden.astype(np.float32)),
        (result("bool", shape=hidden.shape), hidden > 0),
        (result("int8", 0.125, -3, hidden.shape), (hidden * 8 - 3).astype(np.int8)),
    ]:
        assert_close(*run(single("LceDequantize", [fed(words(hidden))], out=out)), want)


def test_integers_are_compared_with_their_zero_point_and_booleans_are_signs():
    x = random((3, 40), np.int8)
    assert_close(*run(single("LceQuantize", [fed(x, 0.1, 7)], out="int32")), words(x.astype(int) - 7))
    assert_close(*run(single("LceQuantize", [fed(x > 0)], out="int32")), words(x - 0.5))


def test_a_filter_for_other_channels_is_refused():
    with pytest.raises(dn.DualnetError, match="no filter for 96 channels"):
        run(single("LceBconv2d", [fed(words(random((1, 3, 3, 96)))), words(random((2, 3, 3, 64)))], settings(96)))

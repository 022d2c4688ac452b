"""Kinds of fault that users have met in inference engines, on every backend, against values worked out in NumPy."""

import itertools

import numpy as np
import onnx
import pytest

from frontends.onnx.build import declare, floats, ints, load, model, node, run, single
from graphs import assert_close, random


def pooled(x, combine, size, stride, pad, fill):
    """In ceil mode a window may overhang the padding, but must start before the image ends."""
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), (pad, pad), (pad, pad)], constant_values=fill)
    starts = [[at for at in range(0, n + pad, stride) if at - stride + size < n + 2 * pad] for n in x.shape[2:]]
    cells = [[combine(padded[..., i : i + size, j : j + size], (2, 3)) for j in starts[1]] for i in starts[0]]
    return np.float32(cells).transpose(2, 3, 0, 1)


@pytest.mark.parametrize(("size", "stride", "pad"), [(2, 2, 1), (3, 2, 1), (3, 3, 1), (2, 3, 0), (3, 2, 0)])
@pytest.mark.parametrize(
    ("op", "attributes", "combine", "fill"),
    [
        ("MaxPool", {}, np.max, -np.inf),
        ("AveragePool", {"count_include_pad": 1}, np.mean, 0),
        ("AveragePool", {}, np.nanmean, np.nan),
    ],
)
def test_ceil_mode(backend, op, attributes, combine, fill, size, stride, pad):
    x, window = random((1, 2, 7, 8)) + 3, {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [pad] * 4}
    (got,) = run(*single(op, x, ceil_mode=1, **window, **attributes), backend)
    assert_close(got, pooled(x, combine, size, stride, pad, fill))


@pytest.mark.parametrize("op", ["Conv", "MaxPool"])
@pytest.mark.parametrize(("auto_pad", "stride"), list(itertools.product(["SAME_UPPER", "SAME_LOWER"], [1, 2])))
def test_same_padding_follows_the_dilated_window(backend, op, auto_pad, stride):
    x, w = random((1, 3, 7, 10)), random((4, 3, 3, 2))
    totals = [(-(-n // stride) - 1) * stride + span - n for n, span in zip(x.shape[2:], (5, 4), strict=True)]
    pads = [(total // 2, total - total // 2)[:: 1 if auto_pad == "SAME_UPPER" else -1] for total in totals]
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *pads], constant_values=0 if op == "Conv" else -np.inf)
    seen = np.lib.stride_tricks.sliding_window_view(padded, (5, 4), (2, 3))[:, :, ::stride, ::stride, ::2, ::3]
    want = np.einsum("bcyxij,fcij->bfyx", seen, w) if op == "Conv" else seen.max((4, 5))
    window = {"kernel_shape": [3, 2], "dilations": [2, 3], "strides": [stride] * 2, "auto_pad": auto_pad}
    (got,) = run(*single(op, x, *[w] * (op == "Conv"), **window), backend)
    assert_close(got, np.float32(want))


@pytest.mark.parametrize("size", [1, 3, 8])
@pytest.mark.parametrize("mode", ["align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel"])
def test_resize_coordinates(backend, mode, size):
    x, at = random((1, 1, 2, 5)), np.arange(size)
    centres = (at + 0.5) * 5 / size - 0.5
    sources = {"align_corners": np.linspace(0, 4, size), "asymmetric": at * 5 / size, "half_pixel": centres}
    source = sources.get(mode, centres * (size > 1))
    resize = single("Resize", x, None, None, ints(1, 1, 2, size), mode="linear", coordinate_transformation_mode=mode)
    assert_close(run(*resize, backend)[0], floats([[np.interp(source, range(5), row) for row in x[0, 0]]]))


@pytest.mark.parametrize(
    "cut",
    [
        (-1, -(2**63), -1),
        (99, 2, -3),
        (2**63 - 1, -99, -2),
        (3, 3, -1),
        (2, 8, -1),
        (-99, 2**63 - 1, 4),
        (5, 0, -(2**63)),
    ],
    ids=str,
)
@pytest.mark.parametrize("fed", [1, 5])
def test_slices_clamp_and_run_backward(backend, cut, fed):
    x, (start, end, step) = random((4, 11)), cut
    (got,) = run(*single("Slice", x, ints(start), ints(end), ints(-1), ints(step), fed=fed), backend)
    np.testing.assert_array_equal(got, x[:, start:end:step], strict=True)


@pytest.mark.parametrize(
    ("opset", "axis", "axes"), [(11, None, (1, 2, 3)), (12, -2, (2, 3)), (13, None, (3,)), (13, 1, (1,))], ids=str
)
@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
def test_softmax_axes_changed_in_opset_13(backend, op, opset, axis, axes):
    x = random((2, 3, 2, 5))
    shares = np.exp(x, dtype=np.float64) / np.exp(x, dtype=np.float64).sum(axes, keepdims=True)
    want = {"Softmax": shares, "LogSoftmax": np.log(shares), "Hardmax": x == x.max(axes, keepdims=True)}[op]
    assert_close(run(*single(op, x, opset=opset, axis=axis), backend)[0], np.float32(want))


def spelled_out_layer_norm(x):
    nodes = [
        node("ReduceMean", "x", "mean", axes=[-1]),
        node("Sub", "x,mean", "d"),
        node("Pow", "d,two", "squares"),
        node("ReduceMean", "squares", "variance", axes=[-1]),
        node("Add", "variance,epsilon", "safe"),
        node("Sqrt", "safe", "spread"),
        node("Div", "d,spread"),
    ]
    return model(nodes, {"x": x}, "y", {"two": np.float16(2), "epsilon": np.float16(1e-5)}, opset=14), {"x": x}


def standardized(x):
    return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)


ONES, ZEROS = np.ones(32, np.float16), np.zeros(32, np.float16)
STATISTICS = {
    "layer norm": (lambda x: single("LayerNormalization", x, ONES), standardized),
    "spelled-out layer norm": (spelled_out_layer_norm, standardized),
    "instance norm": (lambda x: single("InstanceNormalization", x, ONES[:3], ZEROS[:3]), standardized),
    "group norm": (lambda x: single("GroupNormalization", x, ONES[:3], ZEROS[:3], num_groups=3), standardized),
    "mean-variance norm": (lambda x: single("MeanVarianceNormalization", x, axes=[2]), standardized),
    "rms norm": (
        lambda x: single("RMSNormalization", x, ONES, opset=23),
        lambda x: x / np.sqrt((x * x).mean(-1))[..., None],
    ),
    "l2 norm": (lambda x: single("LpNormalization", x), lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True)),
    "l2 reduction": (lambda x: single("ReduceL2", x, ints(2), keepdims=0), lambda x: np.linalg.norm(x, axis=-1)),
}


@pytest.mark.parametrize("name", STATISTICS)
def test_squares_beyond_float16_do_not_overflow(backend, name):
    (build, formula), x = STATISTICS[name], random((2, 3, 32), np.float16)
    x[..., 5] = 900
    assert_close(run(*build(x), backend)[0], np.float16(formula(x.astype(np.float64))), 2**-10)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
@pytest.mark.parametrize("fed", [0, 2])
def test_integer_division_truncates_and_remainders_have_two_signs(backend, dtype, fed):
    a, b = np.array([9, -9, 9, -9, 123, -128], dtype), np.array([4, 4, -4, -4, 41, 5], dtype)
    assert run(*single("Div", a, b, fed=fed), backend)[0].tolist() == [2, -2, -2, 2, 3, -25]
    assert run(*single("Mod", a, b, fed=fed), backend)[0].tolist() == [1, 3, -3, -1, 0, 2]
    assert run(*single("Mod", a, b, fed=fed, fmod=1), backend)[0].tolist() == [1, -1, 1, -1, 0, -3]


def test_integer_products_neither_saturate_nor_round(backend):
    a, b = np.full((2, 4099), 251, np.uint8), np.tile(np.int8([125, -127, 3]), (4099, 1))
    want = a.astype(np.int64) @ b
    assert run(*single("MatMulInteger", a, b), backend)[0].tolist() == want.tolist()
    (got,) = run(*single("ConvInteger", a[:, :, None], b.T[:, :, None]), backend)
    assert got[..., 0].tolist() == want.tolist()


EMPTY, NEW = np.zeros((1, 2, 0, 4), np.float32), random((1, 2, 3, 4))
EMPTY_CASES = {
    "joined to data": (single("Concat", EMPTY, NEW, axis=2, fed=2), NEW),
    "joined to itself": (single("Concat", EMPTY, EMPTY, axis=3, fed=2), np.zeros((1, 2, 0, 8), np.float32)),
    "cast": (single("Cast", EMPTY, to=onnx.TensorProto.FLOAT16), EMPTY.astype(np.float16)),
    "summed": (single("ReduceSum", EMPTY, ints(2)), np.zeros((1, 2, 1, 4), np.float32)),
    "multiplied": (single("MatMul", EMPTY.swapaxes(2, 3), EMPTY, fed=2), np.zeros((1, 2, 4, 4), np.float32)),
    "as indices": (single("Gather", NEW, ints(), axis=2, fed=2), EMPTY),
    "as a batch": (single("Conv", NEW[:0], random((5, 2, 3, 3))), np.zeros((0, 5, 1, 2), np.float32)),
    "padded": (single("Pad", EMPTY, ints(0, 0, 1, 0, 0, 0, 0, 0)), np.zeros((1, 2, 1, 4), np.float32)),
    "in a softmax": (single("Softmax", EMPTY, axis=2), EMPTY),
    "reshaped": (single("Reshape", EMPTY, ints(0, 0, -1)), np.zeros((1, 2, 0), np.float32)),
}


@pytest.mark.parametrize("name", EMPTY_CASES)
def test_empty_tensors(backend, name):
    case, want = EMPTY_CASES[name]
    np.testing.assert_array_equal(run(*case, backend)[0], want, strict=True)


def test_feeds_mean_what_numpy_says_whatever_their_strides(backend):
    unaligned = np.frombuffer(b"\0" + random((3, 5)).tobytes(), np.float32, offset=1).reshape(3, 5)
    views = [random((5, 3)).T, random((3, 10))[::-1, ::2], np.broadcast_to(random((5,)), (3, 5)), unaligned]
    views.append(random((3, 5)).astype(">f4"))
    with load(single("Sub", views[0], views[0], fed=2)[0], backend) as net:
        for a, b in itertools.permutations(views, 2):
            np.testing.assert_array_equal(net.run({"x0": a, "x1": b})["y0"], a - b)


def test_an_initializer_listed_as_an_input_is_a_default(backend):
    x, w, other = random((2, 3)), random((3, 4)), random((3, 4), seed=1)
    proto = model([node("MatMul", "x,w")], {"x": x}, "y", {"w": w})
    proto.graph.input.insert(0, declare("w", w, w.shape))
    with load(proto, backend) as net:
        for feeds, used in (({}, w), ({"w": other}, other), ({}, w), ({"w": -other}, -other)):
            assert_close(net.run({"x": x, **feeds})["y"], x @ used)


def test_weights_at_offsets_in_a_side_file(backend, tmp_path):
    x, w, bias = random((1, 3, 1, 6)), random((4, 3, 1, 1)), random((4,))
    proto, feeds = single("Conv", x, w, bias)
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    want = np.einsum("bcyx,fc->bfyx", x.astype(np.float64), w[..., 0, 0]) + bias[:, None, None]
    assert_close(run(tmp_path / "model.onnx", feeds, backend)[0], np.float32(want))


def test_the_faint_bins_of_a_steady_signal_keep_a_phase(backend):
    window = np.float32(0.5) - np.float32(0.5) * np.cos(np.arange(20, dtype=np.float32) * np.float32(np.pi / 10))
    levels = np.linspace(0.01, 1, 50, dtype=np.float32)[:, None]
    (got,) = run(*single("STFT", levels.repeat(20, 1)[..., None], np.array(5), window), backend)
    want = np.fft.rfft(levels.astype(np.float64) * window).real
    np.testing.assert_allclose(got[:, 0, :, 0], want, rtol=1e-4, atol=1e-15)

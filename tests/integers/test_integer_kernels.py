"""Every integer kernel that a backend offers, against sums in NumPy's int64. All must agree to the last bit."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from dualnet.ops.integer import IntegerConv, IntegerMatMul, integer_layer
from dualnet.ops.quantization import I8, U8, Extremes, Lookup, Quantize
from dualnet.ops.window import Window
from dualnet_cpu import Cpu
from dualnet_opencl import OpenCL
from graphs import compute, network

pytestmark = pytest.mark.usefixtures("guard_regions")


def codes(dtype, *shape, seed=0, spread=None):
    """The ends of the range are as frequent as all the rest. A `spread` makes them bell-shaped, like weights."""
    rng, info = np.random.default_rng([seed, *shape]), np.iinfo(dtype)
    if spread:
        return (rng.normal(0, spread, shape).round().clip(-128, 127) + info.min + 128).astype(dtype)
    return rng.integers(info.min - 128, info.max + 129, shape).clip(info.min, info.max).astype(dtype)


def convolved(x, w, x_zero, zeros, window, groups):
    margins = [(0, 0), (0, 0), *zip(window.before, window.after, strict=True)]
    (down, across), (tall, wide) = window.stride, window.dilation
    seen = sliding_window_view(np.pad(x.astype(np.int64) - x_zero, margins), window.span, (2, 3))
    seen = seen[:, :, ::down, ::across, ::tall, ::wide]
    w = (w.astype(np.int64) - zeros.reshape(-1, 1, 1, 1)).reshape(groups, -1, *w.shape[1:])
    sums = np.einsum("ngcyxij,gfcij->ngfyx", seen.reshape(len(x), groups, -1, *seen.shape[2:]), w)
    return sums.reshape(len(x), -1, *sums.shape[3:]).astype(np.int32)


def window_of(size, stride=1, dilation=1, before=0, after=0):
    return Window(*(n if isinstance(n, tuple) else (n, n) for n in (size, stride, dilation, before, after)))


def assert_every_kernel_gives(want, function, arrays, backend):
    """On a CPU's OpenCL driver, where each takes a second to build, only the first."""
    kind, offered = {"cpu": Cpu, "opencl": OpenCL}[backend], []
    with pytest.MonkeyPatch.context() as patch:
        kernels = kind.kernels
        patch.setattr(kind, "kernels", lambda *node: (offered.extend(kernels(*node)), kernels(*node))[1])
        net, feeds = network(function, *arrays, backend=backend, strict=True)
    with net:
        np.testing.assert_array_equal(net.run(feeds)["y0"], want, strict=True)
        best, *others = dict.fromkeys(kernel.name for kernel in offered if "int8" in kernel.name)
        assert best in [step.kernel for step in net.explain(feeds).steps]
        others = [] if backend == "opencl" and net.device.type == "cpu" else others
    for name in others:
        np.testing.assert_array_equal(compute(function, *arrays, backend=backend, kernels={"node": name}), want, name)


CONVOLUTIONS = {  # the image, the features, the groups and the window
    "pointwise": ((2, 16, 5, 7), 24, 1, window_of(1)),
    "pointwise, strided and odd": ((1, 13, 6, 5), 70, 1, window_of(1, 2)),
    "3x3": ((2, 32, 9, 7), 80, 1, window_of(3, before=1, after=1)),
    "first layer": ((1, 3, 17, 19), 10, 1, window_of(7, 2, before=3, after=2)),
    "one channel": ((1, 1, 12, 10), 8, 1, window_of((10, 4), 2, before=(4, 1), after=(5, 1))),
    "dilated groups": ((1, 12, 8, 8), 15, 3, window_of((2, 3), (1, 2), 2, (3, 0), (0, 4))),
    "depthwise": ((2, 20, 7, 19), 20, 20, window_of(3, before=1, after=1)),
    "depthwise, strided": ((1, 67, 5, 120), 67, 67, window_of(5, 2, before=1, after=2)),
    "depthwise, wide": ((1, 3, 5, 30), 3, 3, window_of((2, 9), 1, 2, 4, 1)),
    "depthwise, tall": ((1, 8, 12, 4), 8, 8, window_of((7, 1), before=(3, 1))),
    "depth multiplier": ((1, 4, 5, 5), 8, 4, window_of(3)),
}


TYPES = {"symmetric": (U8, I8), "asymmetric": (I8, U8)}


@pytest.mark.parametrize(
    ("backend", "name", "weights"),
    [("cpu", name, weights) for name in CONVOLUTIONS for weights in TYPES]
    + [("opencl", name, "symmetric") for name in ("pointwise", "pointwise, strided and odd", "3x3", "first layer")]
    + [("opencl", name, "asymmetric") for name in ("dilated groups", "depthwise, strided", "depth multiplier")],
)
def test_convolutions(backend, name, weights):
    (shape, features, groups, window), (x_type, w_type) = CONVOLUTIONS[name], TYPES[weights]
    x, w = codes(x_type, *shape), codes(w_type, features, shape[1] // groups, *window.size)
    x_zero, zeros = np.array(37, x_type), np.array(0, w_type) if weights == "symmetric" else codes(w_type, features)

    def layer(b, x, x_zero):
        return b.add(IntegerConv(window, groups), x, b.constant(w), x_zero, b.constant(zeros))

    assert_every_kernel_gives(convolved(x, w, x_zero, zeros, window, groups), layer, (x, x_zero), backend)


@pytest.mark.parametrize("channels", [43, 114, 150])
def test_the_largest_sums_of_3x3_windows(channels):
    """F(4x4) has 26 bits for a sum, which 114 channels just fit into."""
    x, w = codes(I8, 3, channels, 13, 18), codes(I8, 70, channels, 3, 3, spread=30)
    x[0], x[1], w[0], w[1] = 127, np.resize(np.int8([127, -128]), 18), -128, 127
    window, zeros = window_of(3, before=(1, 0), after=(2, 1)), (np.array(-128, I8), np.array(0, I8))

    def layer(b, x):
        return b.add(IntegerConv(window), x, *map(b.constant, (w, *zeros)))

    assert_every_kernel_gives(convolved(x, w, *zeros, window, 1), layer, (x,), "cpu")


@pytest.mark.parametrize("name", ["dilated groups", "depthwise"])
def test_convolutions_with_fed_weights(native_backend, name):
    shape, features, groups, window = CONVOLUTIONS[name]
    arrays = (
        codes(U8, *shape),
        codes(I8, features, shape[1] // groups, *window.size),
        np.array(9, U8),
        codes(I8, features),
    )
    got = compute(lambda b, *inputs: b.add(IntegerConv(window, groups), *inputs), *arrays, backend=native_backend)
    np.testing.assert_array_equal(got, convolved(*arrays, window, groups))


@pytest.mark.parametrize(("backend", "spread"), [("cpu", None), ("cpu", 12), ("cpu", 28), ("opencl", None)])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 200, 33), (59, 136, 150), (131, 7, 3)])
def test_products_with_weights(backend, rows, depth, columns, spread):
    """With these spreads, `vpmaddubsw` would saturate often, never and seldom."""
    x, w = codes(U8, rows, depth), codes(I8, depth, columns, spread=spread)

    def layer(b, x):
        return b.add(IntegerMatMul(), x, b.constant(w), b.constant(3, U8), b.constant(0, I8))

    assert_every_kernel_gives(((x.astype(np.int64) - 3) @ w).astype(np.int32), layer, (x,), backend)


@pytest.mark.parametrize(("backend", "fed"), [("cpu", False), ("cpu", True), ("opencl", True)])
@pytest.mark.parametrize(
    ("shapes", "types"),
    [
        (((2, 3, 9, 21), (2, 3, 21, 70), (), ()), (U8, U8)),
        (((2, 1, 5, 8), (3, 8, 4), (), (4,)), (I8, I8)),
        (((3, 5, 6), (6, 17), (3, 5, 1), (17,)), (I8, U8)),
        (((2, 5, 6), (2, 6, 7), (5, 1), (2, 1, 7)), (U8, I8)),
    ],
)
def test_batches_of_products_with_any_zero_points(backend, shapes, types, fed):
    arrays = [codes(types[index % 2], *shape, seed=index) for index, shape in enumerate(shapes)]
    x, w, x_zero, zeros = (array.astype(np.int64) for array in arrays)

    def layer(b, *inputs):
        return integer_layer(b, IntegerMatMul(), *inputs, *map(b.constant, arrays[len(inputs) :]))

    got = compute(layer, *arrays[: 4 if fed else 1], backend=backend, strict=True)
    np.testing.assert_array_equal(got, (x - x_zero) @ (w - zeros))


def test_a_product_of_transposed_activations(native_backend):
    q, k, zero = codes(I8, 11, 2, 16), codes(I8, 19, 2, 16, seed=1), np.array(-5, I8)

    def scores(b, q, k):
        zeros = b.constant(zero), b.constant(zero)
        return b.add(IntegerMatMul(), b.transpose(q, (1, 0, 2)), b.transpose(k, (1, 2, 0)), *zeros)

    want = np.einsum("mhd,nhd->hmn", q.astype(np.int64) - zero, k.astype(np.int64) - zero)
    np.testing.assert_array_equal(compute(scores, q, k, backend=native_backend), want)


def test_threads_share_a_large_layer():
    window, x, w = window_of(3, before=1, after=1), codes(U8, 1, 40, 23, 23), codes(I8, 200, 40, 3, 3)
    zeros = np.array(200, U8), np.array(1, I8)
    got = compute(
        lambda b, x: b.add(IntegerConv(window), x, *map(b.constant, (w, *zeros))), x, backend="cpu", threads=3
    )
    np.testing.assert_array_equal(got, convolved(x, w, *zeros, window, 1))


@pytest.mark.parametrize("zero", [np.uint8(0), np.uint8(131), np.int8(-7)])
def test_quantising_rounds_to_even_and_saturates(backend, zero):
    x = np.float32([*np.arange(-300, 300, 0.25), 3e9, -3e9, np.inf, -np.inf, np.nan])
    got = compute(lambda b, x: b.add(Quantize(), x, b.constant(np.float32(0.5)), b.constant(zero)), x, backend=backend)
    info = np.iinfo(zero.dtype)
    want = np.nan_to_num(np.rint(x.astype(np.float64) * 2) + zero, nan=info.min).clip(info.min, info.max)
    np.testing.assert_array_equal(got, want.astype(zero.dtype), strict=True)


@pytest.mark.parametrize(("dtype", "shape", "cut"), [(U8, (700,), 700), (I8, (5, 90), 75), (I8, (40, 3), 1)])
def test_tables(native_backend, dtype, shape, cut):
    x, table = np.resize(np.arange(256).astype(dtype), shape), np.random.default_rng(0).permutation(256).astype(I8)
    got = compute(lambda b, x: b.add(Lookup(), b.narrow(x, -1, 0, cut), b.constant(table)), x, backend=native_backend)
    np.testing.assert_array_equal(got, table[x[..., :cut].view(U8)])


@pytest.mark.parametrize("odd", [-7.0, 9.0, np.inf, np.nan])
@pytest.mark.parametrize("shape", [(1,), (3, 5, 41), (300, 301)])
def test_extremes(native_backend, shape, odd):
    x = np.random.default_rng(0).uniform(1, 2, (*shape[:-1], shape[-1] + 1)).astype(np.float32)
    x[..., -1], x.flat[-2] = 99, odd

    def extremes(b, x):
        return tuple(b.add_many(Extremes(), b.narrow(x, -1, 0, shape[-1])))

    got = compute(extremes, x, outputs=2, backend=native_backend)
    np.testing.assert_array_equal(got, [x[..., :-1].min(initial=0), x[..., :-1].max(initial=0)])

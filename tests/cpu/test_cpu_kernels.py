"""Every CPU kernel variant against the float64 reference, between guard regions."""

import itertools
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import dualnet as dn
from dualnet.backend import WINOGRAD_ROUNDING
from dualnet.ir.expr import SCALAR_OPS, call
from dualnet.ops import activations
from dualnet.ops.attention import Attention
from dualnet.ops.convolution import Conv, ConvTranspose
from dualnet.ops.pooling import POOL_MODES, Pool, Resample
from dualnet.ops.reduction import REDUCE_MODES, ArgReduce, Normalize, Reduce, Softmax
from dualnet.ops.window import Window
from dualnet_cpu import Cpu
from dualnet_cpu import backend as cpu_backend
from dualnet_cpu.kernels.common import products
from dualnet_cpu.plan import executable
from graphs import assert_close, compute, network, random

pytestmark = pytest.mark.usefixtures("guard_regions")


def window(size, stride=1, dilation=1, before=0, after=None):
    fields = (size, stride, dilation, before, before if after is None else after)
    return Window(*((field, field) if isinstance(field, int) else field for field in fields))


def check(function, *arrays, tolerance=3e-6, threads=3, **options):
    """Compare with the reference, and return the names of the kernels."""
    net, feeds = network(function, *arrays, backend="cpu", threads=threads, strict=True, **options)
    with net:
        assert_close(net.run(feeds)["y0"], compute(function, *arrays, backend="reference"), tolerance)
        return [step.kernel for step in net.explain(feeds).steps]


def check_variants(function, *arrays, **options):
    offered = []
    with pytest.MonkeyPatch.context() as patch:
        kernels = Cpu.kernels
        patch.setattr(Cpu, "kernels", lambda cpu, node: (offered.extend(kernels(cpu, node)), kernels(cpu, node))[1])
        check(function, *arrays, **options)
    names = {kernel.name for kernel in offered} - {"map"}
    assert all((kernel.rounding == WINOGRAD_ROUNDING) == ("winograd" in kernel.name) for kernel in offered)
    for name in names:
        assert name in check(function, *arrays, kernels={"node": name}, **options)
    return names


def bias_relu(b, y):
    return b.map(activations.relu, b.map("add", y, b.constant(random((y.shape[1], 1, 1), seed=3))))


@pytest.mark.parametrize(
    ("shape", "features", "geometry", "groups"),
    [
        ((1, 3, 23, 19), 32, window(7, 2, before=3), 1),
        ((3, 16, 9, 11), 41, window(1), 1),
        ((2, 20, 9, 7), 24, window(1, 2), 1),
        ((5, 6, 4, 5), 10, window((2, 3), (3, 1), (2, 2), (1, 4), (3, 0)), 2),
        ((1, 8, 31, 1), 3, window((5, 1), before=(2, 0)), 1),
        ((2, 4, 6, 6), 8, window(3, before=1), 4),
        ((1, 1, 1, 1), 1, window(3, before=1), 1),
        ((2, 19, 13, 21), 19, window(3, before=1), 19),
        ((1, 40, 10, 18), 40, window(5, 2, 1, 1, 2), 40),
        ((1, 3, 9, 20), 3, window((2, 9), 1, 2, 4), 3),
        ((2, 20, 5, 11), 20, window(3, before=1), 5),
        ((1, 72, 7, 4), 72, window((2, 1), 2), 36),
        ((2, 9, 1, 900), 10, window((1, 7), (1, 2), (1, 3), (0, 9), (0, 4)), 1),
        ((2, 48, 6, 19), 1, window(3, (1, 2), before=1), 1),
    ],
)
def test_convolution(shape, features, geometry, groups):
    weights = random((features, shape[1] // groups, *geometry.size))
    check_variants(lambda b, x: bias_relu(b, b.add(Conv(geometry, groups), x, b.constant(weights))), random(shape))
    check(lambda b, x, w: b.add(Conv(geometry, groups), x, w), random(shape), weights)


@pytest.mark.parametrize(
    ("shape", "features", "before"), [((2, 16, 13, 10), 32, 1), ((1, 37, 7, 7), 131, 1), ((3, 32, 30, 41), 16, (0, 2))]
)
@pytest.mark.parametrize("threads", [1, 2])
def test_winograd(shape, features, before, threads):
    op, weights = Conv(window(3, before=before)), random((features, shape[1], 3, 3))
    names = check_variants(lambda b, x: bias_relu(b, b.add(op, x, b.constant(weights))), random(shape), threads=threads)
    assert {name[:9] for name in names} >= {"winograd2", "winograd4"}


def test_a_convolution_into_one_feature_has_its_channels_along_the_lanes():
    op, weights = Conv(window(1)), random((1, 32, 1, 1))
    kernels = check(lambda b, x: b.map("logistic", b.add(op, x, b.constant(weights))), random((1, 32, 9, 13)))
    assert "few_features_1_taps" in kernels


def test_a_profile_keeps_its_places_behind_a_launch_without_jobs(monkeypatch):
    """A Winograd layer of free size has one."""
    listed = executable.CpuExecutable._link

    def link(self):
        self._launches[0] = self._launches[0]._replace(jobs=0)
        listed(self)

    monkeypatch.setattr(executable.CpuExecutable, "_link", link)
    net, feeds = network(lambda b, x: b.add(Reduce(1, "sum"), b.map("neg", x)), random((4, 37)), backend="cpu")
    net.run(feeds)
    monkeypatch.undo()
    first, second = net.profile(feeds).steps
    assert first.seconds == 0 < second.seconds


def test_convolution_before_a_sign_is_exact():
    x, weights = np.sign(random((1, 64, 24, 24))), np.sign(random((64, 64, 3, 3)))
    check(lambda b, x: b.map("sign", b.add(Conv(window(3, before=1)), x, b.constant(weights))), x, tolerance=0)


def test_epilogue_operands_with_any_strides():
    weights = random((20, 8, 1, 1))

    def layer(b, x, residual, gate):
        y = b.map("mul", b.map("add", b.add(Conv(window(1)), x, b.constant(weights)), residual), gate)
        return b.concat([b.map(activations.gelu, y), residual], 3)

    check(layer, random((3, 8, 5, 7)), random((3, 20, 5, 7)), random((3, 20, 1, 1)))


def test_transposed_convolution():
    op, weights = ConvTranspose(window(4, 2, before=1), (10, 14)), random((6, 5, 4, 4))
    check(lambda b, x: b.add(op, x, b.constant(weights)), random((2, 5, 5, 7)))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((1, 300), (300, 70)),
        ((2, 3, 13, 9), (9, 33)),
        ((2, 1, 7, 5), (3, 5, 18)),
        ((50, 1), (1, 1)),
        ((4, 6), (2, 6, 3)),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
def test_matmul(left, right, dtype):
    a, weights = random(left, dtype), random(right, dtype)
    check(lambda b, x: b.matmul(x, b.constant(weights)), a)
    flip = (*range(len(right) - 2), len(right) - 1, len(right) - 2)
    check(lambda b, x, w: b.matmul(x, b.transpose(w, flip)), a, weights.transpose(flip).copy())


@pytest.mark.parametrize("mask", [None, (2, 1, 1, 85), (53, 85), (3, 53, 1)])
def test_attention(mask):
    tensors = [random(shape) for shape in ((2, 3, 53, 12), (2, 3, 12, 85), (2, 3, 85, 20), mask) if shape]
    assert "attention" in check(lambda b, *xs: b.add(Attention(0.3), *xs), *tensors)


@pytest.mark.parametrize("guarded", [False, True])
def test_attention_row_with_every_key_masked(guarded):
    mask = np.zeros((5, 9), np.float32)
    mask[2] = mask[:, 4] = -np.inf
    tensors = [random(shape) for shape in ((1, 2, 5, 16), (1, 2, 16, 9), (1, 2, 9, 32))]
    check(lambda b, *xs: b.add(Attention(1, guarded), *xs), *tensors, mask)


@pytest.mark.parametrize("mode", POOL_MODES)
@pytest.mark.parametrize(("geometry", "size"), [(window(3, 2, before=1), (7, 10)), (window((2, 9), 1, 2, 3), (16, 9))])
def test_pooling(mode, geometry, size):
    x = random((2, 11, 12, 19))
    x[1, 3, 5, 5] = np.nan
    check_variants(lambda b, x: b.add(Pool(mode, geometry, size), x), x)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2)])
@pytest.mark.parametrize(("channels", "taps", "width"), [(1, 1, 4), (19, 2, 6), (8, 4, 43), (3, 3, 43)])
def test_resample(channels, taps, width, order):
    rng = np.random.default_rng(0)
    sides = (9, 5), (21, width)
    tables = [t for n, size in sides for t in (rng.integers(0, size, (n, taps), np.int32), random((n, taps)))]
    x = random((2, channels, 5, width)).transpose(np.argsort(order))
    check(lambda b, x: b.add(Resample(), b.transpose(x, order), *map(b.constant, tables)), x.copy())


@pytest.mark.parametrize("axis", [0, 2])
@pytest.mark.parametrize(
    "make",
    [
        Softmax,
        lambda axis: Normalize(axis, 1e-3),
        lambda axis: Normalize(axis, 1e-3, centred=False),
        *(lambda axis, mode=mode: Reduce(axis, mode) for mode in REDUCE_MODES),
        *(lambda axis, mode=mode: ArgReduce(axis, mode) for mode in ("max", "min")),
    ],
)
def test_along_an_axis(axis, make):
    x = random((5, 3, 43))
    x[1, 1, 40] = np.nan
    check(lambda b, x: b.add(make(axis), x), x)


@pytest.mark.parametrize("op", [Softmax(1), ArgReduce(1, "max")])
def test_along_many_short_lines(op):
    check(lambda b, x: b.add(op, x), random((101, 3)))


@pytest.mark.parametrize("axis", [0, 2])
@pytest.mark.parametrize("values", [[-np.inf], [np.inf, 3, -np.inf], [np.nan, *range(30)]])
def test_the_first_of_equal_maxima_wins(axis, values):
    x = np.random.default_rng(0).choice(np.float32(values), (19, 3, 53))
    check(lambda b, x: b.add(ArgReduce(axis, "max"), x), x)


@pytest.mark.parametrize(("dtype", "mode"), [("int64", "sum"), ("int32", "mean"), ("bool", "min"), ("uint8", "max")])
def test_reduction_of_other_types(dtype, mode):
    check(lambda b, x: b.add(Reduce(1, mode), x), random((4, 37), dtype))


@pytest.mark.parametrize("shape", [(1, 2_000_000), (100_000, 20)])
def test_long_sums_stay_accurate(shape):
    check(lambda b, x: b.add(Reduce(int(np.argmax(shape)), "mean"), x), np.full(shape, 0.1, np.float32), tolerance=2e-5)


SPECIAL = [0, -0.0, 1, -1, 0.5, 2.5, -3.5, 1e-40, 1e-20, 7e4, 88.5, -100, 3e38, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        (name, dtype)
        for name, op in SCALAR_OPS.items()
        for dtype in ("float32", "int32", "uint8")
        if np.dtype(dtype).kind in op.kinds
    ],
)
def test_scalar_op(name, dtype):
    if dtype == "float32":
        values = np.array([*SPECIAL, *np.linspace(-20, 20, 41) * 0.987, *np.geomspace(1e-8, 1, 20)], dtype)
    else:
        values = np.array([0, 1, -1, 2, 7, -7, 33, np.iinfo(dtype).min, np.iinfo(dtype).max]).astype(dtype)
    binary = name in "add sub mul div mod pow atan2 min max eq ne lt le and or xor shl shr".split()  # noqa: SIM905
    arrays = (values[:, None], values) if binary else (values,)
    got, want = (compute(lambda b, *xs: b.map(name, *xs), *arrays, backend=side) for side in ("cpu", "reference"))
    np.testing.assert_allclose(got, want, rtol=6e-7 * (want.dtype.kind == "f"), atol=2e-38)


@pytest.mark.parametrize("name", ["sin", "cos", "atan"])
def test_angles_keep_their_digits_near_zeros_and_far_out(name):
    quarter_turns = np.arange(-(2**21), 2**21, 37) * (np.pi / 2)
    x = np.concatenate([quarter_turns, np.linspace(-9, 9, 100_000), np.geomspace(1e-30, 3e38, 9999)]).astype("f4")
    want = getattr(np, name.replace("atan", "arctan"))(x.astype("f8"))
    np.testing.assert_allclose(compute(lambda b, x: b.map(name, x), x, backend="cpu"), want, rtol=4e-7)


@pytest.mark.parametrize("name", ["asin", "acos"])
def test_inverse_angles_keep_their_digits_at_the_ends(name):
    near = np.geomspace(1e-30, 1, 9999)
    x = np.concatenate([np.linspace(-1, 1, 100_001), near, 1 - near, near - 1]).astype("f4")
    want = getattr(np, name.replace("a", "arc", 1))(x.astype("f8"))
    np.testing.assert_allclose(compute(lambda b, x: b.map(name, x), x, backend="cpu"), want, rtol=4e-7)


def test_nan_literal_survives_max():
    got = compute(lambda b, x: b.map(lambda v: call("max", v, np.nan), x), random((9,)), backend="cpu")
    assert np.isnan(got).all()


@pytest.mark.parametrize(
    ("source", "target"), list(itertools.permutations(["float32", "float16", "int8", "uint32", "int64", "bool"], 2))
)
def test_cast(source, target):
    x = np.array([*SPECIAL, 6e-8, 3e-8, 65519, 65520, 1.00049, 300, -300])
    with np.errstate(all="ignore"):
        x = x.astype(source) if source.startswith("f") else np.arange(-300, 300, 25).astype(source)
    got, want = (compute(lambda b, x: b.cast(x, target), x, backend=side) for side in ("cpu", "reference"))
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_transposed_and_reversed_copies(order):
    check(lambda b, x: b.narrow(b.transpose(x, order), 1, 2, 3, -1), random((3, 70, 37)), tolerance=0)


@pytest.mark.parametrize("shape", [(2, 16, 3, 16), (1, 530, 2, 37), (2, 19, 1, 257), (3, 260, 2, 270)])
def test_transposed_copies_in_squares(shape):
    x = np.arange(np.prod(shape), dtype=np.int32).reshape(shape) | 0x7F800000  # as floats, these would be NaN
    check(lambda b, x: b.transpose(x, (2, 0, 3, 1)), x)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_gather(dtype):
    data, indices = random((3, 7, 5)), np.array([[0, -7], [4, -1]], dtype)
    check(lambda b, x, i: b.gather(x, i, 1), data, indices, tolerance=0)
    net, feeds = network(lambda b, x, i: b.gather(x, i, 2), data, indices, backend="cpu")
    with pytest.raises(dn.DualnetError, match=r"'node'.*-5 to 4"):
        net.run(feeds)
    np.testing.assert_array_equal(net.run({**feeds, "x1": indices // 2})["y0"], np.take(data, indices // 2, 2))


def test_half_precision():
    wide, deep = random((24, 8, 3, 3)), random((24, 1, 3, 3))

    def layers(b, x):
        y = bias_relu(b, b.add(Conv(window(3, before=1)), x, b.constant(wide)))
        return b.add(Conv(window(3), 24), y, b.constant(deep))

    check(layers, random((1, 8, 9, 9)), precision="f16", tolerance=2e-3)


@pytest.mark.parametrize("seed", range(12))
def test_chains_in_bands_equal_their_layers_one_by_one(seed, monkeypatch):
    rng = np.random.default_rng(seed)

    def any_window(size):
        stride, dilation, before, after = (int(rng.integers(*span)) for span in ((1, 3), (1, 3), (0, 4), (0, 4)))
        return window((size, 3), (stride + (seed == 0), 1), (dilation, 1), (before, 1), (after, 1))

    first, depthwise, pooling = any_window(3), any_window(int(rng.integers(1, 6))), any_window(2)

    def layers(b, x):
        x = bias_relu(b, b.add(Conv(first, direct=True), x, b.constant(random((16, 3, 3, 3)))))
        x = b.add(Conv(depthwise, 16), x, b.constant(random((16, 1, *depthwise.size))))
        x = bias_relu(b, b.add(Conv(window(1)), x, b.constant(random((16, 16, 1, 1)))))
        return b.add(Pool("average", pooling, pooling.positions(x.shape[2:])), x)

    launched, chain_launch = [], executable.chain_launch
    monkeypatch.setattr(executable, "chain_launch", lambda *given: launched.append(given) or chain_launch(*given))
    monkeypatch.setattr(cpu_backend, "l2_bytes", lambda: 8192)
    x = random((2, 3, 150, 49))
    check(layers, x, threads=2)
    assert launched
    banded = compute(layers, x, backend="cpu", threads=2)
    monkeypatch.setattr(executable, "find_chains", lambda *_: [])
    np.testing.assert_array_equal(banded, compute(layers, x, backend="cpu", threads=2))


@pytest.mark.parametrize("rows", [129, 200])
def test_a_xeon_halves_the_rows_of_a_tall_product(rows, monkeypatch):
    split_product, splits = products.split_product, []

    def as_on_a_xeon(machine, *sizes):  # the target itself stays, since compiled code is kept under its name
        splits.append(split_product(replace(machine, target=mock.Mock(is_xeon=True), l2_bytes=2 << 20), *sizes))
        return splits[-1]

    monkeypatch.setattr(products, "split_product", as_on_a_xeon)
    check(lambda b, x: b.matmul(x, b.constant(random((128, 600)))), random((rows, 128)), threads=4)
    assert {(split.row_blocks, split.panels_outside) for split in splits} == {(2, False)}

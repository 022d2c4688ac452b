"""Every kernel against the definition of its op. On an NVIDIA GPU that includes the tensor-core kernels."""

import numpy as np
import pytest

import dualnet as dn
from dualnet.ops.attention import Attention
from dualnet.ops.convolution import Conv
from dualnet.ops.matmul import MatMul
from dualnet.ops.pooling import Pool
from dualnet.ops.reduction import ArgReduce, Normalize, Reduce, Softmax
from dualnet_opencl.device import hopper
from dualnet_opencl.device.target import Target
from dualnet_opencl.driver.programs import Program, Programs
from dualnet_opencl.kernels import products
from graphs import assert_close, compute, network, random
from opencl.cases import CASES, Case, as_a_gpu, check, conv, offered, window

IN_HALVES = [
    *("conv", "conv_odd_everything", "conv_stem", "conv_stem_odd_stride", "conv_groups", "conv_in_a_concatenation"),
    *("dense_odd", "dense_one_row", "depthwise", "attention_masked", "attention_wide", "max_pool", "mean_columns"),
    *("layer_norm_ragged", "gelu", "swish", "gather", "pad"),
]


@pytest.mark.parametrize("name", CASES)
def test_the_default_kernel(name):
    check(CASES[name])


@pytest.mark.parametrize("name", IN_HALVES)
def test_halves(name):
    check(CASES[name], precision="f32_f16")


@pytest.mark.parametrize("precision", ["f32", "f16"])
@pytest.mark.parametrize("name", ["conv", "conv_stem", "dense", "depthwise", "attention", "layer_norm", "sum_rows"])
def test_other_variants(opencl_device, name, precision):
    """A CPU's compiler is slow, so there one of each kind must do. The test under Oclgrind takes all."""
    names = offered(CASES[name], precision=precision)
    if opencl_device.type == "gpu":  # each tile, and a split of each kind of kernel; halves have their own tiles
        kinds = {k.partition("x")[0][:10] if "split" in k else k: k for k in reversed(names)}
        own = [k for k in kinds.values() if "mma" in k]
        names = [*own, names[-2]] if own else list(kinds.values())
    else:
        kinds = {("winograd" in k, "folded" in k, "split" in k, "x" in k): k for k in reversed(names)}
        names = list(kinds.values()) if precision == "f32" else names[:1]
    for kernel in names:
        plan = check(CASES[name], kernel, precision=precision)
        assert kernel in [step.kernel for step in plan.steps]


@pytest.mark.parametrize("name", ["conv", "max_pool", "depthwise", "dense_one_row", "dense_few_rows"])
def test_the_code_for_gpus(monkeypatch, name):
    as_a_gpu(monkeypatch)
    check(CASES[name])


@pytest.mark.parametrize("name", ["dense_one_row", "dense_few_rows"])
def test_few_rows_read_the_packing_of_tensor_cores_in_one_pass(monkeypatch, name):
    as_a_gpu(monkeypatch)
    monkeypatch.setattr(Target, "tensor_cores", True)
    assert "fully_connected" in [step.kernel for step in check(CASES[name], precision="f32_f16").steps]


def test_a_first_layer_in_halves_narrows_its_own_input(monkeypatch):
    as_a_gpu(monkeypatch)
    plan = check(CASES["conv_stem"], precision="f16", crosscheck="always")
    assert plan.steps[0].op.startswith("Conv")


@pytest.mark.parametrize("warpgroups", [False, True])
def test_tensor_cores_are_chosen_by_capability_and_each_has_a_portable_twin(monkeypatch, warpgroups):
    """Plans and sources only, so that a machine without the GPU still goes through this code."""
    as_a_gpu(monkeypatch, ptx=90 if warpgroups else 80, warpgroups=warpgroups)
    monkeypatch.setattr(Programs, "get", lambda self, launches: [Program(launch.source(), 1024) for launch in launches])
    names = {name: [k for k in offered(case, precision="f16") if k != "map"] for name, case in CASES.items()}
    assert names["attention_wide"][0] == "attention_few"  # its three queries would not fill a tile
    names["attention_wide"] = [kernel for kernel in names["attention_wide"] if "few" not in kernel]
    for name in ("conv", "conv_odd_everything", "conv_stem", "conv_groups", "dense", "attention", "attention_wide"):
        assert "mma" in names[name][0]
        assert not all("mma" in kernel for kernel in names[name])
        assert not any("mma" in kernel for kernel in offered(CASES[name]))  # f32 stays true f32
    assert any("wgmma" in kernel for kernel in names["conv"]) == warpgroups


def test_small_devices_get_kernels_within_their_limits(monkeypatch):
    as_a_gpu(monkeypatch, max_group=64, local_bytes=16384, ptx=0, warpgroups=False)
    assert offered(CASES["conv_stem"]) == ["conv_direct"]
    check(CASES["conv_stem"])
    check(CASES["softmax"])


def test_winograd_is_the_default_only_where_it_pays_and_may_be_used(monkeypatch):
    as_a_gpu(monkeypatch, compute_units=2)
    large, small = conv((4, 64, 16, 16), 64, window(3, pad=1)), conv((1, 64, 8, 8), 64, window(3, pad=1))
    assert "winograd" in offered(large)[0]
    assert "winograd" not in offered(small)[0]
    before_a_sign = Case(lambda b, x: b.map("sign", large.function(b, x)), large.arrays)
    assert not any("winograd" in name for name in offered(before_a_sign))


def test_without_float64_a_node_moves_and_says_why(monkeypatch):
    as_a_gpu(monkeypatch, doubles=False)
    x = random((5,), np.float64)
    with pytest.raises(dn.DualnetError, match="no float64"):
        network(lambda b, x: b.map("neg", x), x, backend="opencl", strict=True)


NAN, INF = np.nan, np.inf
LINES = np.array([[1, NAN, 3, 2], [-INF, -INF, -INF, -INF], [0, INF, 1, INF], [-INF, 0, -INF, 0], [2, 2, 1, 1]], "f")


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        (Reduce(1, "max"), [[NAN], [-INF], [INF], [0], [2]]),
        (Reduce(1, "sum"), [[NAN], [-INF], [INF], [-INF], [6]]),
        (ArgReduce(1, "max"), [[1], [0], [1], [1], [0]]),
        (ArgReduce(1, "min"), [[1], [0], [0], [0], [2]]),
        (Softmax(1), [[NAN] * 4] * 3 + [[0, 0.5, 0, 0.5], np.array([np.e, np.e, 1, 1]) / (2 * np.e + 2)]),
        (Normalize(1, 0.0), [[NAN] * 4] * 4 + [[1, 1, -1, -1]]),
    ],
    ids=repr,
)
def test_lines_with_nan_infinities_and_ties(op, expected):
    np.testing.assert_allclose(compute(lambda b, x: b.add(op, x), LINES, backend="opencl"), expected, rtol=1e-6)


def test_the_best_of_a_long_line_is_found_in_parts():
    lines = np.round(random((4, 5001)))  # with ties across the parts
    lines[1, [700, 4000]], lines[2, -1], lines[3] = NAN, 9, -INF
    net, feeds = network(
        lambda b, x: b.add(ArgReduce(1, "max"), x), lines, backend="opencl", kernels={"node": "arg_reduce_split"}
    )
    np.testing.assert_array_equal(net.run(feeds)["y0"], lines.argmax(1, keepdims=True))


def test_max_pooling_keeps_nan_and_ignores_its_margins():
    op, x = Pool("max", window((1, 2), pad=(0, 1)), (5, 5)), LINES[None, None]
    padded = np.pad(LINES, [(0, 0), (1, 1)], constant_values=-INF)
    got = compute(lambda b, x: b.add(op, x), x, backend="opencl")
    np.testing.assert_array_equal(got[0, 0], np.maximum(padded[:, 1:], padded[:, :-1]))


def test_a_fully_masked_row_is_nan_unless_the_op_asks_for_zeros():
    q, k, v = random((1, 1, 2, 4)), random((1, 1, 4, 3)), random((1, 1, 3, 4))
    mask = np.array([[-INF] * 3, [-INF, 0, -INF]], "f")
    for zeros, blank in ((False, NAN), (True, 0)):
        got = compute(lambda b, *x, zeros=zeros: b.add(Attention(1, zeros), *x), q, k, v, mask, backend="opencl")
        np.testing.assert_allclose(got[0, 0], [[blank] * 4, v[0, 0, 1]], rtol=1e-6)


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_an_infinity_reaches_only_the_windows_that_hold_it(precision):
    """Kernels fill windows and channels up with zero weights, which must never meet real data."""
    x = np.ones((1, 3, 9, 16), "f")
    x[0, 1, 4, 7] = INF
    weights = np.ones((8, 3, 3, 3), "f")
    y = compute(
        lambda b, x: b.add(Conv(window(3, 2)), x, b.constant(weights)), x, backend="opencl", precision=precision
    )
    expected = np.full((1, 8, 4, 7), 27, "f")
    expected[:, :, 1:3, 3] = INF
    np.testing.assert_array_equal(y, expected)


def test_a_long_sum_loses_little():
    """One running float32 sum would be off by more than a hundredth here."""
    x = np.full((1, 3_000_000), 0.1, "f")
    total = compute(lambda b, x: b.reduce(x, "sum", [1]), x, backend="opencl")
    assert abs(total.item() / x.sum(dtype=np.float64) - 1) < 2e-6


def test_a_large_mean_does_not_spoil_the_variance():
    x = random((3, 96)) + np.float32(4096)
    wide = x.astype(np.float64) - x.mean(1, np.float64, keepdims=True)
    got = compute(lambda b, x: b.add(Normalize(1, 0.0), x), x, backend="opencl")
    np.testing.assert_allclose(got, wide / wide.std(1, keepdims=True), atol=1e-3)


@pytest.mark.parametrize("index", [5, -6, 1 << 40])
def test_an_index_out_of_range_names_its_node_and_spoils_no_later_run(index):
    data = random((5, 3))
    net, feeds = network(lambda b, x, i: b.gather(x, i, 0), data, np.array([0, -1]), backend="opencl")
    for _ in range(2):  # the second time the whole plan is enqueued at once
        with pytest.raises(dn.DualnetError, match="'node': an index is outside the range -5 to 4"):
            net.run(feeds | {"x1": np.array([1, index])})
        np.testing.assert_array_equal(net.run(feeds)["y0"], data[[0, -1]])


def test_empty_tensors():
    def function(b, a, c, d):
        return b.add(MatMul(), a, c), b.map("neg", a), b.concat([a, d], 1)

    arrays = random((3, 0)), random((0, 2)), random((3, 2))
    product, negated, joined = compute(function, *arrays, outputs=3, backend="opencl", strict=True)
    np.testing.assert_array_equal(product, np.zeros((3, 2)))
    assert negated.shape == (3, 0)
    np.testing.assert_array_equal(joined, arrays[2])


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32, np.int64])
@pytest.mark.parametrize("extremum", ["min", "max"])
def test_a_negation_survives_two_comparisons(dtype, extremum):
    """NVIDIA's driver drops it on Hopper, unless `hopper.shield_negations` has been at work."""
    x, y, z = np.random.default_rng(0).integers(-100, 100, (3, 64)).astype(dtype)

    def function(b, x, y, z):
        return b.map(extremum, b.map(extremum, b.map("neg", x), y), z)

    np.testing.assert_array_equal(compute(function, x, y, z, backend="opencl"), getattr(np, extremum)([-x, y, z], 0))


def test_fed_weights_of_an_odd_width_are_read_rightly_in_every_slab():
    """The same fault of that driver, here in the addresses of all slabs but the first."""
    x, weights = random((1, 100)), random((100, 9))
    got = compute(lambda b, x, weights: b.add(MatMul(), x, weights), x, weights, backend="opencl")
    assert_close(got, (x.astype(np.float64) @ weights).astype(np.float32))


def test_only_negations_that_are_compared_are_shielded():
    ptx = b"neg.s32 \t%r1, %r7;\nneg.s32 \t%r12, %r8;\nmax.s32 \t%r3, %r9, %r12;\n"
    first, second, third = hopper.shield_negations(ptx).splitlines()
    assert [first, third] == ptx.splitlines()[::2]
    assert second.startswith(b"neg.s32 \t%r12, %r8;") and b"xor.b32 %r12, %r12, zero;" in second


@pytest.mark.parametrize("size", [1, 2])
def test_weights_packed_for_tensor_cores_do_not_make_a_portable_tile_read_the_next_pixel(monkeypatch, size):
    monkeypatch.setattr(products, "chunk_of", lambda weights, target: 8)
    case = conv((1, 12, 4, 4), 8, window(size))
    case.arrays[0][0, :, 2:] = np.nan
    portable = next(name for name in offered(case, precision="f16") if "x" in name and "mma" not in name)
    check(case, portable, precision="f16")


@pytest.mark.parametrize(
    ("channels", "geometry", "precision"), [(24, window(7, pad=3), "f16"), (6, window((5, 4), 2, 2, (2, 1)), "f16")]
)
def test_a_small_depthwise_layer_shares_out_the_rows_of_a_tall_window(monkeypatch, channels, geometry, precision):
    as_a_gpu(monkeypatch)
    case = conv((2, channels, 9, 7), channels, geometry, groups=channels, residual=True)
    assert "depthwise_rows_2" in [step.kernel for step in check(case, precision=precision).steps]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_variance_of_a_constant_is_zero(dtype):
    """NVIDIA's compiler would merge the square of the mean into the difference, unrounded."""

    def deviation(b, mean, mean_square):
        return b.map("sqrt", b.map("sub", mean_square, b.map("mul", mean, mean)))

    mean = random((64,), dtype)
    np.testing.assert_array_equal(compute(deviation, mean, mean * mean, backend="opencl"), 0)

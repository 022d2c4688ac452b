"""The rewrites that save launches, on the OpenCL kernels, against NumPy in float64."""

import numpy as np
import pytest

import dualnet as dn
from dualnet.check import comparison
from dualnet.ops.convolution import Conv
from dualnet.ops.pooling import Pool
from dualnet.ops.reduction import Normalize, Softmax
from dualnet_opencl.codegen import sources
from graphs import assert_close, network, program, random
from opencl.cases import window
from passes.merged_steps import (
    image,
    inverted_residual,
    marked,
    mixed,
    norm_and_relu,
    norm_before_a_layer,
    normed,
    pointwise,
    rolled_rows,
    shifted_windows,
    squeeze_and_excite,
)

pytestmark = pytest.mark.usefixtures("opencl_device")


def steps_of(function, arrays, want, precision="f32", **options):
    """NaN and infinity must fall where NumPy has them."""
    net, feeds = network(function, *arrays, precision=precision, strict=True, **{"backend": "opencl", **options})
    with np.errstate(invalid="ignore"):
        assert_close(net.run(feeds)["y0"], want().astype(np.float32), 2e-6 if precision == "f32" else 3e-3)
    return [step for step in net.explain().steps if step.op != "copy"]


def ops_of(*arguments, **options):
    return [step.op for step in steps_of(*arguments, **options)]


@pytest.mark.parametrize(
    ("geometry", "precision"),
    [
        (((3, 13, 19, 11), 22, (3, 3), 1, 1), "f32"),
        (((3, 13, 5, 6), 22, (3, 3), 1, 12), "f32"),
        (((3, 16, 9, 9), 16, (5, 3), 2, 2), "f32_f16"),
    ],
)
def test_a_depthwise_layer_computes_the_pointwise_one_before_it(geometry, precision):
    assert ops_of(*inverted_residual(*geometry), precision) == ["Pool(max)", "Conv+add,max+Conv+add"]


@pytest.mark.parametrize(("channels", "precision"), [(13, "f32"), (40, "f32_f16")])
def test_a_pointwise_layer_applies_the_norm_before_it(channels, precision):
    assert ops_of(*norm_before_a_layer(channels), precision) == ["Pool(max)", "mul,add,max+Conv"]


def test_a_pool_applies_the_norm_before_it_and_leaves_its_padding_alone():
    x = marked(random((3, 6, 5, 5)))

    def function(b, x):
        return b.add(Pool("average", window(2, stride=2, pad=1), (3, 3)), norm_and_relu(b, image(b, x)))

    def want():
        return np.pad(normed(x[1:]), [(0, 0), (0, 0), (1, 0), (1, 0)]).reshape(2, 6, 3, 2, 3, 2).mean((3, 5))

    assert ops_of(function, [x], want) == ["Pool(max)", "mul,add,max+Pool(average)"]


def test_a_layer_that_reads_only_padding_is_no_excitation():
    x, weights = random((2, 8, 3, 3)), random((8, 8))

    def function(b, x):
        hidden = b.add(Conv(window(1, 3, 1)), b.reduce(x, "mean", [2, 3]), b.constant(weights[..., None, None]))
        return pointwise(b, b.map("logistic", hidden), weights)

    assert len(ops_of(function, [x], lambda: mixed(np.full((2, 8, 1, 1), 0.5), weights))) == 3


def test_a_layer_norm_adds_its_residual():
    x, y = random((5, 22)), random((5, 22), seed=1)

    def want():
        total = x.astype(float) + y
        return (total - total.mean(1, keepdims=True)) / np.sqrt(total.var(1, keepdims=True) + 1e-5)

    assert ops_of(lambda b, x, y: b.add(Normalize(1, 1e-5), b.map("add", x, y)), [x, y], want) == ["add+Normalize"]


@pytest.mark.parametrize(
    ("shape", "width", "kernel"), [((3, 150, 3, 5), 6, "excitation"), ((4, 18, 61, 59), 5, "excitation_split")]
)
def test_squeeze_and_excite_is_one_step_and_a_prologue(shape, width, kernel):
    function, (x,), want = squeeze_and_excite(shape, width)
    x[1, 2, 0, 1] = np.nan
    _, gates, layer = steps_of(function, [x], want)
    assert (gates.op, gates.kernel, layer.op) == ("Excitation+logistic", kernel, "mul+Conv")


def test_rolls_and_windows_cost_no_step():
    function, arrays, want = shifted_windows(12)
    ops = ["Normalize", "TakeRows+MatMul", "Softmax", "TakeRows+MatMul+add"]
    assert ops_of(function, arrays, want) == ops
    assert len(network(function, *arrays, backend="opencl")[0].explain().steps) == len(ops)


def test_merging_patches_is_one_step():
    x = random((2, 4, 6, 10))
    corners = [(0, 0), (1, 0), (0, 1), (1, 1)]

    def function(b, x):
        parts = [b.crop(x, (0, *corner, 0), (2, 2, 3, 10), (1, 2, 2, 1)) for corner in corners]
        return b.add(Normalize(3, 0.0, centred=False), b.concat(parts, 3))

    def want():
        merged = np.concatenate([x[:, top::2, left::2] for top, left in corners], 3).astype(float)
        return merged / np.sqrt(np.square(merged).mean(3, keepdims=True))

    assert ops_of(function, [x], want) == ["TakeRows", "Normalize"]


def test_a_shuffle_of_a_kept_half_and_a_new_one_is_one_step():
    x = marked(random((2, 12, 5, 3)))

    def function(b, x):
        joined = b.concat([b.narrow(x, 1, 0, 6), b.narrow(x, 1, 11, 6, -1)], 1)
        return b.reshape(b.transpose(b.reshape(joined, (2, 2, 6, 5, 3)), (0, 2, 1, 3, 4)), x.shape)

    net, feeds = network(function, x, backend="opencl")
    np.testing.assert_array_equal(net.run(feeds)["y0"], x[:, [0, 11, 1, 10, 2, 9, 3, 8, 4, 7, 5, 6]])
    assert [step.op for step in net.explain().steps] == ["where"]


def test_layers_of_one_input_are_one_product():
    x, layers = random((2, 5, 12)), [(random((12, n), seed=i), random((n,), seed=i)) for i, n in enumerate((8, 8, 16))]

    def function(b, x):
        q, k, v = (b.map("add", b.matmul(x, b.constant(w)), b.constant(bias)) for w, bias in layers)
        return b.matmul(b.matmul(q, b.transpose(k, (0, 2, 1))), v)

    def want():
        q, k, v = (x.astype(float) @ w + bias for w, bias in layers)
        return q @ k.swapaxes(1, 2) @ v

    assert ops_of(function, [x], want) == ["MatMul+add", "MatMul", "MatMul"]


def test_a_last_layer_of_halves_widens_its_own_result():
    x, weights, bias = random((3, 12), np.float16), random((12, 8), np.float16), random((8,))

    def function(b, x):
        return b.map("add", b.matmul(x, b.constant(weights, np.float32)), b.constant(bias))

    net, feeds = network(function, x.astype(np.float32), backend="opencl", precision="f32_f16")
    assert [step.op for step in net.explain().steps] == ["copy", "MatMul+add,round_half"]
    got = net.run(feeds)["y0"]
    assert_close(got, (x.astype(float) @ weights + bias).astype(np.float32), 2**-11)
    np.testing.assert_array_equal(got, got.astype(np.float16))


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_bias_and_a_mask_for_each_window_join_attention(backend):
    q, bias, mask = random((6, 2, 5, 4)), random((2, 5, 5)), np.where(random((3, 1, 5, 5)) > 1, np.float32(-100), 0)

    def function(b, q):
        scores = b.map("add", b.matmul(q, b.transpose(q, (0, 1, 3, 2))), b.constant(bias))
        masked = b.map("add", b.reshape(scores, (2, 3, 2, 5, 5)), b.constant(mask))
        return b.matmul(b.add(Softmax(3), b.reshape(masked, scores.shape)), q)

    def want():
        powers = np.exp(q.astype(float) @ q.swapaxes(2, 3) + bias + np.tile(mask, (2, 1, 1, 1)))
        return powers / powers.sum(3, keepdims=True) @ q

    assert ops_of(function, [q], want, backend=backend) == ["Attention"]


@pytest.mark.usefixtures("tensor_cores")
@pytest.mark.parametrize(
    ("case", "kernel"),
    [
        (norm_before_a_layer(458), "conv_mma_32x32x64_t128"),
        (squeeze_and_excite((3, 200, 3, 5), 6), "conv_wgmma3_64x64x64_t128"),
        (rolled_rows(), "matmul_mma_32x32x64_t128"),
    ],
    ids=["a norm", "a gate", "rows"],
)
def test_tensor_cores_take_prologues(case, kernel):
    last = steps_of(*case, "f32_f16", kernels={"node": kernel})[-1]
    assert last.kernel == kernel
    assert last.op.startswith(("mul", "TakeRows"))


def crosscheck(case, precision, other="reference"):
    function, arrays, _ = case
    return dn.crosscheck(program(function, arrays), {"x0": arrays[0]}, [other, "opencl"], precision)


@pytest.mark.parametrize(
    ("case", "precision"),
    [
        (norm_before_a_layer(40), "f32_f16"),
        (squeeze_and_excite((3, 150, 3, 5), 6), "f32"),
        (shifted_windows(12), "f32"),
        (inverted_residual((3, 16, 9, 9), 16, (5, 3), 2, 2), "f32_f16"),
    ],
)
def test_the_cross_check_passes_the_merged_steps(case, precision):
    report = crosscheck(case, precision)
    assert report.ok, report


def test_the_cross_check_finds_a_fault_in_a_merged_step_and_saves_it(monkeypatch, tmp_path):
    right, wrong = "total / n.pixels", "total / n.pixels * 1.01f"
    monkeypatch.setattr(sources, "read", lambda file, read=sources.read: read(file).replace(right, wrong))
    report = crosscheck(squeeze_and_excite((3, 150, 3, 5), 6), "f32")
    assert [(step.side, step.kernel) for step in report.faults] == [("opencl", "excitation")], report


@pytest.mark.parametrize(
    ("case", "precision"), [(norm_before_a_layer(40), "f32_f16"), (shifted_windows(12), "f32")], ids=["map", "rows"]
)
def test_the_cpu_vouches_for_a_heavy_step_with_a_prologue(case, precision, monkeypatch):
    """That spares the cross-check its float64."""
    monkeypatch.setattr(comparison, "_HEAVY_FLOPS", 0)
    monkeypatch.setattr(comparison, "_HEAVY_TERMS", 16)
    function, (x,), _ = case
    report = crosscheck((function, [random(x.shape)], None), precision, "cpu")
    assert report.ok, report
    assert "cpu" in [step.judge for step in report.steps if step.side == "opencl"], report

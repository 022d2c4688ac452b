"""Weights in blocks as ONNX files have them, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest

import dualnet as dn
from dualnet.errors import ModelError
from dualnet.planning import runner, tuning
from frontends.onnx.build import agree, assert_all_close, describe, ints, load, model, node, peer, run, single, sweep
from graphs import assert_close, random
from ops.block_cases import Matrix, packed

NBITS, GATHER = "com.microsoft.MatMulNBits", "com.microsoft.GatherBlockQuantized"


def nbits(matrix, x, groups=None, bias=None, fed=1, **attributes):
    levels, scales, *zeros = matrix.parts()
    codes = packed(levels, matrix.bits).reshape(*scales.shape, -1)
    zero = packed(zeros[0], matrix.bits) if matrix.zeros == "uint8" else zeros[0] if zeros else None
    sizes = {"K": matrix.depth, "N": matrix.columns, "bits": matrix.bits, "block_size": matrix.block}
    return single(NBITS, x, codes, scales, zero, groups, bias, fed=fed, **sizes, **attributes)


CASES = sweep(
    24,
    bits=[2, 4, 4, 8],
    block=[16, 32, 128],
    depth=[40, 96, 256],
    zeros=["", "uint8", "float32"],
    bias=[False, True],
    shape=[(), (1,), (2, 3)],
)


@pytest.mark.parametrize("case", CASES, ids=describe)
def test_products(case):
    matrix = Matrix(case["bits"], case["block"], case["depth"], 5, case["zeros"])
    x, bias = random((*case["shape"], matrix.depth)), random((5,)) * case["bias"]
    proto, feeds = nbits(matrix, x, bias=bias if case["bias"] else None)
    assert_close(run(proto, feeds)[0].astype(float), x @ matrix.weights().T + bias)
    if (matrix.bits, matrix.zeros) != (8, "float32"):  # which the peer refuses
        agree(proto, feeds)


@pytest.mark.parametrize("level", range(5))
def test_only_accuracy_level_4_rounds_the_input(level):
    proto, feeds = nbits(Matrix(scales="bfloat16"), random((3, 96)), accuracy_level=level)
    net = load(proto, "cpu")
    assert net.explain(feeds).steps[0].kernel == ("blocks_4bit_i8" if level == 4 else "blocks_4bit_f32")
    if level in (0, 4):  # the peer rounds to the same grid
        assert_all_close(list(net.run(feeds).values()), peer(proto, feeds))


def test_halves():
    matrix, x = Matrix(zeros="float16", scales="float16"), random((2, 96), np.float16)
    assert_all_close(run(*nbits(matrix, x)), peer(*nbits(matrix, x)), 2e-3)


@pytest.mark.parametrize("shuffled", [False, True])
def test_weights_that_name_their_blocks(shuffled):
    groups = np.random.default_rng(0).permutation(96) if shuffled else np.arange(96)
    proto, feeds = nbits(Matrix(zeros="float32"), random((2, 96)), groups=groups.astype(np.int32) // 32)
    agree(proto, feeds)
    assert load(proto).explain(feeds).steps[0].op == ("MatMul" if shuffled else "BlockMatMul")


def test_a_projection_that_is_left_out():
    bias, empty = random((5,)), np.zeros((0, 2, 8), np.uint8)
    proto, feeds = single(NBITS, random((3, 32)), empty, random((0, 2)), None, None, bias, K=32, N=5, block_size=16)
    assert_close(run(proto, feeds)[0], np.tile(bias, (3, 1)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"K": 128}, "weights must be 37 rows of 64"),
        ({"block_size": 24}, "block_size must be a multiple of 16"),
        ({"block_size": 48}, "scales must be 37 rows of 2"),
        ({"K": 90}, "rows of 90 floats"),
    ],
)
def test_sizes_that_do_not_fit(change, message):
    attributes = {"K": 96, "N": 37, "block_size": 32} | change
    with pytest.raises(ModelError, match=message):
        run(*single(NBITS, random((2, 96)), *Matrix().operands(), **attributes))


def gathering(data, indices, *parameters, **attributes):
    constants = dict(zip(("data", "scales", "zeros"), (data, *parameters), strict=False))
    names = ",".join(["data", "indices", *list(constants)[1:]])
    return model([node(GATHER, names, **attributes)], {"indices": indices}, "y", constants), {"indices": indices}


@pytest.mark.parametrize("case", sweep(12, bits=[2, 4, 8], depth=[48, 64], zeros=[0, 1], rank=[2, 3]), ids=describe)
def test_gathering_from_bytes(case):
    matrix = Matrix(case["bits"], 32, case["depth"], 12, "uint8" * case["zeros"])
    (levels, scales, *zeros), rows = matrix.parts(), (12,) if case["rank"] == 2 else (6, 2)
    parts = packed(levels[:, : matrix.depth], matrix.bits), scales, *(packed(x, matrix.bits) for x in zeros)
    data, *parameters = (x.reshape(*rows, -1) for x in parts)
    indices = ints([5, 0], [-2, 12])
    proto, feeds = gathering(data, indices, *parameters, bits=matrix.bits, block_size=32, quantize_axis=-1)
    want = matrix.weights().reshape(*rows, -1)[indices % rows[0]]
    want[1, 1] = 0
    assert_close(run(proto, feeds)[0].astype(float), want)
    agree(proto, {"indices": indices % rows[0]})


def test_the_cross_check_holds_a_kernel_to_its_own_rounding(monkeypatch):
    proto, feeds = nbits(Matrix(scales="bfloat16"), random((3, 96)), bias=random((37,)), accuracy_level=4)
    report = dn.crosscheck(proto, feeds, backends=("cpu", "reference"))
    assert report.ok
    assert max(step.tolerance for step in report.steps) < 1e-4
    monkeypatch.setattr("dualnet_cpu.kernels.blocks.product.ByteRounding", dn.backend.Rounding)
    assert dn.crosscheck(proto, feeds, backends=("cpu", "reference")).first.fault == "mismatch"


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(("along", "across", "has_zeros"), [(0, 1, True), (0, 1, False), (1, 0, True), (0, 0, False)])
def test_gathering_from_narrow_types(dtype, along, across, has_zeros):
    shape = [(3, 35), (40, 3)][across]
    parameters = [random(shape), random(shape, np.int8).astype(dtype)][: 1 + has_zeros]
    attributes = {"block_size": 16, "gather_axis": along, "quantize_axis": across}
    agree(*gathering(random((40, 35), np.int8).astype(dtype), ints([5, -2, 34]), *parameters, **attributes))


def test_every_length_shares_one_plan(native_backend, monkeypatch):
    plans, build = [], runner.Plan
    monkeypatch.setattr(runner, "Plan", lambda *given, **options: (plans.append(None), build(*given, **options))[1])
    matrix = Matrix(scales="bfloat16")
    nodes = [
        node(GATHER, "codes,ids,scales", "x", block_size=32),
        node(NBITS, "x,codes,scales", K=96, N=37, block_size=32),
    ]
    constants = dict(zip(("codes", "scales"), matrix.operands(), strict=True))
    net = load(model(nodes, {"ids": ints([0])}, "y", constants), native_backend)
    for length in (9, 30, 17, 12):
        ids = random((1, length), np.int64) % 37
        assert_close(net.run({"ids": ids})["y"].astype(float), matrix.weights()[ids] @ matrix.weights().T)
    assert len(plans) == 1


def test_rows_that_nobody_reads_are_never_multiplied():
    matrix, x = Matrix(), random((1, 9, 96))
    nodes = [node(NBITS, "x,codes,scales", "all", K=96, N=37, block_size=32), node("Gather", "all,last", axis=1)]
    constants = dict(zip(("codes", "scales", "last"), (*matrix.operands(), ints(-1)), strict=True))
    net = load(model(nodes, {"x": x}, "y", constants))
    assert_close(net.run({"x": x})["y"].astype(float), x[:, -1:] @ matrix.weights().T)
    assert [step.result for step in net.explain({"x": x}).steps] == ["f32[1x1x37]"]


def test_tuning_accepts_a_kernel_that_rounds(monkeypatch, tmp_path):
    proto, feeds = nbits(Matrix(scales="bfloat16"), random((3, 96)), accuracy_level=4)
    monkeypatch.setattr(tuning, "_time", lambda executable, *_: 1 if "i8" in executable.steps[0][1].name else 2)
    monkeypatch.setattr(tuning, "_warn", pytest.fail)
    net = load(proto, "cpu", tuning="tune_and_cache", tuning_file=tmp_path / "tuning.json")
    assert net.explain(feeds).steps[0].kernel == "blocks_4bit_i8"


def test_the_peer_may_round_where_we_do_not():
    proto, feeds = nbits(Matrix(), random((3, 96)), accuracy_level=4)
    report = dn.crosscheck(proto, feeds, backends=("reference", "onnxruntime"))
    assert report.ok
    assert 1e-4 < max(step.error for step in report.steps) < 2e-2


READERS = {  # the axis of the blocks, the nodes that read the weights "w", and the op that is left of all that
    "MatMul": (0, [node("MatMul", "x,w")], "BlockMatMul"),
    "Transpose": (1, [node("Transpose", "w", "turned"), node("MatMul", "x,turned")], "BlockMatMul"),
    "Gemm": (1, [node("Gemm", "x,w", transB=1)], "BlockMatMul"),
    "Gather": (1, [node("Gather", "w,ids")], "BlockGather"),
    "Gather of columns": (0, [node("Gather", "w,ids", axis=1)], "BlockGather"),
    "blocks across the sums": (1, [node("MatMul", "x,w")], "MatMul"),
}


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8])
@pytest.mark.parametrize("reader", READERS)
def test_weights_that_are_dequantised_first_stay_packed(reader, dtype, has_zeros):
    (axis, nodes, op), feeds = READERS[reader], {"x": random((2, 41)), "ids": ints([3, -1], [0, 40])}
    shape = [(3, 41), (41, 3)][axis]
    constants = {"levels": random((41, 41), np.int8).astype(dtype), "scales": random(shape)}
    constants |= {"zeros": random(shape, np.int8).astype(dtype)} if has_zeros else {}
    proto = model(
        [node("DequantizeLinear", ",".join(constants), "w", axis=axis, block_size=16), *nodes], feeds, "y", constants
    )
    agree(proto, feeds)
    agree(proto, feeds, optimize=False)
    (step,) = (step for step in load(proto, "cpu").explain(feeds).steps if step.op != "copy")
    assert step.op == op
    assert op == "MatMul" or f"{ml_dtypes.iinfo(dtype).bits}bit" in step.kernel


def test_a_table_of_small_floats_with_one_scale():
    data = random((5, 20)).astype(ml_dtypes.float8_e4m3fn)
    (got,) = run(*gathering(data, ints(4, 0), np.float32([[0.5]]), block_size=0))
    assert_close(got, data[[4, 0]].astype(np.float32) / 2)


def test_backends_that_round_differently_clear_each_other():
    """The layers are heavy enough for each backend to be the other's witness, and the second reads drifted inputs."""
    sizes = {"K": 256, "N": 256, "block_size": 32, "accuracy_level": 4}
    nodes = [node(NBITS, "x,codes,scales", "inner", **sizes), node(NBITS, "inner,codes,scales", **sizes)]
    matrix, feeds = Matrix(depth=256, columns=256, scales="bfloat16"), {"x": random((1, 64, 256))}
    proto = model(nodes, feeds, "y", dict(zip(("codes", "scales"), matrix.operands(), strict=True)))
    report = dn.crosscheck(proto, feeds, backends=("opencl", "cpu"))
    assert report.ok
    assert {(step.side, step.judge) for step in report.steps} == {("opencl", "cpu"), ("cpu", "float64")}

"""A matrix that a network both gathers from and multiplies by is held once."""

import ml_dtypes
import numpy as np
import pytest

from dualnet.errors import InputError
from dualnet.ir.constant import WeightStore
from frontends.onnx.build import ints, load, model, node
from graphs import assert_close, random
from ops.block_cases import Matrix

TABLE, IDS = random((301, 235)), ints([5, -1, 299, 0])
GATHER, TRANSPOSE = node("Gather", "table,ids", "rows"), node("Transpose", "table", "weights")
FORMS = {  # the nodes, the constants, and what the product gives
    "transposed": ([GATHER, TRANSPOSE, node("MatMul", "rows,weights")], {"table": TABLE}),
    "by Gemm": (
        [GATHER, node("Flatten", "rows", "flat", axis=2), node("Gemm", "flat,table", transB=1)],
        {"table": TABLE},
    ),
    "stored for the product": (
        [node("Transpose", "weights", "table"), GATHER, node("MatMul", "rows,weights")],
        {"weights": TABLE.T.copy()},
    ),
}


@pytest.fixture
def large_packings(monkeypatch):
    """The keys under which the backends pack constants of many bytes."""
    keys, get = set(), WeightStore.get

    def noting(store, constant, packing, pack):
        if np.prod(constant.shape) * constant.dtype.itemsize > 30_000:
            keys.add((constant.key, packing))
        return get(store, constant, packing, pack)

    monkeypatch.setattr(WeightStore, "get", noting)
    return keys


@pytest.mark.parametrize(("form", "precision"), [*((form, "f32") for form in FORMS), ("transposed", "f32_f16")])
def test_floats(form, precision, native_backend, large_packings):
    nodes, constants = FORMS[form]
    net = load(model(nodes, {"ids": IDS}, "y,rows", constants), native_backend, precision=precision, strict=True)
    got, want = net.run({"ids": IDS}), TABLE[IDS].astype(float) @ TABLE.T
    np.testing.assert_array_equal(got["rows"], TABLE[IDS].astype("f4" if precision == "f32" else "f2"))
    assert_close(got["y"].reshape(want.shape).astype(float), want, 2e-6 if precision == "f32" else 1e-3)
    assert len(large_packings) == 1
    with pytest.raises(InputError, match="outside the range -301 to 300"):
        net.run({"ids": IDS + 2})


def test_a_matrix_that_is_not_transposed(native_backend, large_packings):
    feeds = {"ids": IDS, "x": random((4, 301))}
    got = load(model([GATHER, node("MatMul", "x,table")], feeds, "y,rows", {"table": TABLE}), native_backend).run(feeds)
    np.testing.assert_array_equal(got["rows"], TABLE[IDS])
    assert_close(got["y"].astype(float), feeds["x"].astype(float) @ TABLE)
    assert len(large_packings) == 1


def test_packed_weights(native_backend, large_packings):
    matrix = Matrix(depth=256, columns=301, scales="bfloat16")
    codes, scales = matrix.operands()
    nodes = [
        node("Reshape", "codes,shape", "table"),
        node("com.microsoft.GatherBlockQuantized", "table,ids,scales", "rows", block_size=32),
        node("com.microsoft.MatMulNBits", "rows,codes,scales", K=256, N=301, block_size=32),
    ]
    constants = {"codes": codes.reshape(301, 8, 16), "scales": scales, "shape": ints(301, 128)}
    got = load(model(nodes, {"ids": IDS}, "y", constants), native_backend, strict=True).run({"ids": IDS})["y"]
    assert_close(got.astype(float), matrix.weights()[IDS] @ matrix.weights().T)
    assert len(large_packings) == 1


def test_weights_that_are_dequantised_first(native_backend, large_packings):
    levels, scales = (
        random((301, 256), np.int8).astype(ml_dtypes.int4),
        Matrix(depth=256, columns=301, scales="bfloat16").parts()[1],
    )
    nodes = [node("DequantizeLinear", "levels,scales", "table", block_size=32), *FORMS["transposed"][0]]
    net = load(model(nodes, {"ids": IDS}, "y", {"levels": levels, "scales": scales}), native_backend, strict=True)
    table = levels.astype(float) * scales.repeat(32, 1)
    assert_close(net.run({"ids": IDS})["y"].astype(float), table[IDS] @ table.T)
    assert len(large_packings) == 1

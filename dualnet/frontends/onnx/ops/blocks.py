"""Weights that are quantised in blocks, as language models have them. They stay packed wherever an op can read them."""

from __future__ import annotations

from typing import Literal

import numpy as np

from dualnet.errors import require
from dualnet.frontends.onnx.datatypes import NARROW
from dualnet.frontends.onnx.ops.common import keeping_shape
from dualnet.frontends.onnx.registry import MICROSOFT, Ints, op
from dualnet.frontends.ops.blocks import block_shape, dequantized_blocks
from dualnet.ir.expr import F32
from dualnet.ir.graph import Value
from dualnet.ops.blocks import BLOCK_GRAIN, U8, BlockGather, BlockMatMul, OnBlocks, gather_leniently, unpacked
from dualnet.ops.builder import Builder, normalize_axis
from dualnet.support.integers import ceil_div

Bits = Literal[2, 4, 8]
_EIGHT_BIT_ACCURACY = 4


def _matrix(b: Builder, form: OnBlocks, rows: int, codes: Value, scales: Value, zeros: Value | None) -> list[Value]:
    """The operands of a core op, from tensors of any shape whose zero points may be packed as the codes are."""

    def in_rows(x: Value, width: int, what: str) -> Value:
        require(x.size == rows * width, f"its {what} must be {rows} rows of {width}, but are {x}")
        return b.reshape(x, (rows, width))

    matrix = [in_rows(codes, form.row_bytes, "weights"), in_rows(scales, form.blocks, "scales")]
    if zeros and zeros.dtype == U8:
        packed = in_rows(zeros, ceil_div(form.blocks * form.bits, 8), "packed zero points")
        return [*matrix, b.narrow(unpacked(b, packed, form.bits), 1, 0, form.blocks)]
    return [*matrix, in_rows(zeros, form.blocks, "zero points")] if zeros else matrix


def _check_block_size(size: int) -> None:
    require(size > 0 and size % BLOCK_GRAIN == 0, f"block_size must be a multiple of {BLOCK_GRAIN}, but is {size}")


@op("MatMulNBits", domain=MICROSOFT)
def matmul_with_packed_weights(
    b: Builder,
    x: Value,
    w: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Bits = 4,
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0,
    weight_prepacked: Literal[0] = 0,
) -> Value:
    """Weights of no size stand for a projection that is left out."""
    require(min(K, N) > 0, "K and N must be positive")
    _check_block_size(block_size)
    product = BlockMatMul(bits, block_size, K, may_round=accuracy_level == _EIGHT_BIT_ACCURACY)
    if not w.size:
        y = b.broadcast(b.constant(0, x.dtype), (*x.shape[:-1], N))
    elif groups and not (groups.constant and np.array_equal(b.read(groups), np.arange(K) // block_size)):
        y = b.matmul(x, b.transpose(_regrouped(b, product, groups, *_matrix(b, product, N, w, scales, zeros)), (1, 0)))
    else:
        y = b.add(product, x, *_matrix(b, product, N, w, scales, zeros))
    return keeping_shape(b, "add", y, bias)


def _regrouped(b: Builder, form: OnBlocks, groups: Value, codes: Value, scales: Value, *zeros: Value) -> Value:
    """Each weight names its block, which leaves no runs for a kernel to work on."""
    form.rows_of(codes, scales, *zeros)
    levels = b.cast(b.narrow(unpacked(b, codes, form.bits), 1, 0, form.depth), F32)
    zero = b.cast(b.gather(zeros[0], groups, 1), F32) if zeros else b.constant(form.usual_zero, F32)
    return keeping_shape(b, "mul", keeping_shape(b, "sub", levels, zero), b.gather(scales, groups, 1))


@op("GatherBlockQuantized", domain=MICROSOFT, reads_narrow=True)
def gather_from_packed_weights(
    b: Builder,
    data: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: Bits = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    narrow_inputs: Ints,
) -> Value:
    """Bytes hold several codes each, whereas the narrow types come with one code to an element."""
    along, across = (normalize_axis(axis, data.rank) for axis in (gather_axis, quantize_axis))
    if data.dtype.kind != "f" or block_size:
        _check_block_size(block_size)
    if narrow := NARROW.get(narrow_inputs[0]):
        size = block_size or max(data.shape[across], 1)
        scales = b.broadcast(scales, block_shape(data, across, size)) if data.dtype.kind == "f" else scales
        table = dequantized_blocks(b, data, scales, zeros, across, size, narrow.bits)
        return gather_leniently(b, table, indices, along)
    require(data.dtype == U8, f"its data must be uint8 or have a narrow type, but is {data}")
    form = BlockGather(bits, block_size, data.shape[-1] * 8 // bits, lenient=True)
    if (data.rank, along, across) == (2, 0, 1):
        filled = b.pad(data, (0, 0), (0, form.row_bytes - data.shape[1]))
        return b.add(form, indices, *_matrix(b, form, data.shape[0], filled, scales, zeros))
    if zeros:
        zeros = b.narrow(unpacked(b, zeros, bits), -1, 0, scales.shape[-1])
    else:
        zeros = b.broadcast(b.constant(form.usual_zero, U8), scales.shape)
    table = dequantized_blocks(b, unpacked(b, data, bits), scales, zeros, across, block_size, bits)
    return gather_leniently(b, table, indices, along)

"""Dequantising in blocks, in a form from which `passes.packed_weights` can get the packed matrix back."""

from __future__ import annotations

from functools import partial

import numpy as np

from dualnet.errors import require
from dualnet.frontends.ops.indexing import iota
from dualnet.ir.constant import Constant
from dualnet.ir.expr import F16, F32
from dualnet.ir.graph import Shape, Value
from dualnet.ops.blocks import BITS, BLOCK_GRAIN, U8, DequantizeBlocks
from dualnet.ops.builder import Builder
from dualnet.ops.quantization import Dequantize
from dualnet.support.integers import ceil_div


def block_shape(x: Value, axis: int, block: int) -> Shape:
    return (*x.shape[:axis], ceil_div(x.shape[axis], block), *x.shape[axis + 1 :])


def spread_over_blocks(b: Builder, parameter: Value, x: Value, axis: int, block: int) -> Value:
    """A scale or zero point for each block, as one for each element."""
    fits = block > 0 and parameter.shape == block_shape(x, axis, block)
    require(fits, f"{parameter} does not hold one value for each block of {block} in {x}")
    return b.gather(parameter, b.map("div", iota(b, x.shape[axis]), block), axis)


def dequantized_blocks(
    b: Builder, levels: Value, scales: Value, zeros: Value | None, axis: int, block: int, bits: int
) -> Value:
    """`(levels - zeros) * scales` in the scales' type, for levels that fit into so many bits."""
    parameters = [spread_over_blocks(b, x, levels, axis, block) for x in (scales, zeros) if x]
    is_matrix = levels.constant and levels.rank == 2 and levels.size and levels.dtype in (U8, np.int8)
    if is_matrix and bits in BITS and block % BLOCK_GRAIN == 0 and scales.dtype in (F16, F32):
        order, zeros = (1 - axis, axis), zeros or b.broadcast(b.constant(0, levels.dtype), scales.shape)
        levels, scales, zeros = (b.transpose(x, order) for x in (levels, scales, zeros))
        return b.transpose(_from_packed(b, levels, scales, zeros, block, bits), order)
    zero = parameters[1] if zeros else b.constant(0, levels.dtype)
    return b.cast(b.add(Dequantize(), levels, b.cast(parameters[0], F32), zero), scales.dtype)


def _from_packed(b: Builder, levels: Value, scales: Value, zeros: Value, block: int, bits: int) -> Value:
    assert levels.constant
    op = DequantizeBlocks(bits, block, levels.shape[1])
    shift = op.usual_zero if levels.dtype.kind == "i" else 0  # codes have no sign
    shape, pack = (levels.shape[0], op.row_bytes), partial(_packed, op, shift)
    codes = b.constant(Constant.derived(("packed", op), [levels.constant], shape, U8, pack))
    zeros = b.map("add", b.cast(zeros, U8 if zeros.dtype == levels.dtype else F32), shift)
    is_usual = zeros.constant and (zeros.constant.array() == op.usual_zero).all()
    return b.add(op, codes, scales, *[zeros] * (not is_usual))


def _packed(op: DequantizeBlocks, shift: int, levels: np.ndarray) -> np.ndarray:
    codes, fields = np.zeros_like(levels, U8, shape=(len(levels), op.row_bytes)), 8 // op.bits
    for field in range(fields):
        part = levels[:, field::fields].view(U8) + U8.type(shift)
        codes[:, : part.shape[1]] |= np.left_shift(part, field * op.bits, out=part)
    return codes

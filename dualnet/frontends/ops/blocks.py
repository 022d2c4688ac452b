"""Dequantising in blocks, in a form from which `passes.packed_weights` can get the packed matrix back."""

from __future__ import annotations

from functools import partial

import numpy as np

from dualnet.errors import require
from dualnet.frontends.ops.indexing import iota
from dualnet.ir.constant import Constant
from dualnet.ir.expr import F16, F32, compute_dtype
from dualnet.ir.graph import Value
from dualnet.ops.blocks import BITS, BLOCK_GRAIN, U8, DequantizeBlocks
from dualnet.ops.builder import Builder
from dualnet.support.integers import ceil_div


def dequantized_blocks(
    b: Builder, levels: Value, scales: Value, zeros: Value | None, axis: int, block: int, bits: int
) -> Value:
    """`(levels - zeros) * scales`, which have one value for each `block` along `axis`, or one for a whole other axis.

    The levels fit into so many `bits`. The result has the scales' type.
    """
    shape = (*levels.shape[:axis], ceil_div(levels.shape[axis], block), *levels.shape[axis + 1 :])
    for x in (scales, zeros) if zeros else (scales,):
        fits = x.rank in (0, len(shape)) and all(n in (1, whole) for n, whole in zip(x.shape, shape, strict=False))
        require(fits, f"{x} does not hold one value for each block of {block} in {levels}")
    scales, zeros = b.broadcast(scales, shape), b.broadcast(zeros or b.constant(0, levels.dtype), shape)
    packs = levels.rank == 2 and levels.dtype.kind in "iu" and bits in BITS and block % BLOCK_GRAIN == 0
    if packs and levels.constant and levels.size and zeros.dtype == levels.dtype and scales.dtype in (F16, F32):
        order = (1 - axis, axis)
        levels, scales, zeros = (b.transpose(x, order) for x in (levels, scales, zeros))
        return b.transpose(_from_packed(b, levels, scales, zeros, block, bits), order)
    which, real = b.map("div", iota(b, levels.shape[axis]), block), compute_dtype(scales.dtype)
    centred = b.map("sub", b.cast(levels, real), b.cast(b.gather(zeros, which, axis), real))
    return b.cast(b.map("mul", centred, b.gather(scales, which, axis)), scales.dtype)


def _from_packed(b: Builder, levels: Value, scales: Value, zeros: Value, block: int, bits: int) -> Value:
    assert levels.constant
    op = DequantizeBlocks(bits, block, levels.shape[1])
    shift = op.usual_zero if levels.dtype.kind == "i" else 0  # codes have no sign
    shape, pack = (levels.shape[0], op.row_bytes), partial(_packed, op, shift)
    codes = b.constant(Constant.derived(("packed", op), [levels.constant], shape, U8, pack))
    zeros = b.map("add", b.cast(zeros, U8), shift)
    is_usual = zeros.constant and (zeros.constant.array() == op.usual_zero).all()
    return b.add(op, codes, scales, *[zeros] * (not is_usual))


def _packed(op: DequantizeBlocks, shift: int, levels: np.ndarray) -> np.ndarray:
    codes, fields = np.zeros_like(levels, U8, shape=(len(levels), op.row_bytes)), 8 // op.bits
    for field in range(fields):
        part = levels[:, field::fields].view(U8) + U8.type(shift)
        codes[:, : part.shape[1]] |= np.left_shift(part, field * op.bits, out=part)
    return codes

"""Quantising to bytes with x86's saturating packs, in a third of the instructions of plain casts."""

from __future__ import annotations

import numpy as np

from dualnet.ir.expr import I32
from dualnet_cpu.codegen.dots import I16, U8
from dualnet_cpu.codegen.vectors import Vec

_NAMES = {
    "round": {16: "sse2.cvtps2dq", 32: "avx.cvt.ps2dq.256", 64: "avx512.mask.cvtps2dq.512"},
    "to_words": {16: "sse2.packssdw.128", 32: "avx2.packssdw", 64: "avx512.packssdw.512"},
    "to_bytes": {16: "sse2.packuswb.128", 32: "avx2.packuswb", 64: "avx512.packuswb.512"},
}
_CURRENT_ROUNDING = 4


def has_packs(steps: Vec) -> bool:
    target = steps.e.target
    return target.is_x86 and steps.lanes >= 4 and (target.vector_bytes == 16 or target.shuffles_bytes)


def nearest_byte(steps: Vec, zero: Vec) -> Vec:
    """`rint(steps) + zero` as a saturated uint8. NaN gives 0."""
    e, lanes = steps.e, min(steps.lanes, steps.e.target.vector_bytes // 4)
    if steps.lanes > 4 * lanes:
        low, high = (nearest_byte(*(_part(x, index, steps.lanes // 2) for x in (steps, zero))) for index in (0, 1))
        return low.shuffle(range(steps.lanes), high)
    # What is too low, or NaN, becomes the lowest int32 by itself.
    wholes = [_rounded(e.min(_part(steps, index, lanes), 256.0)) for index in range(steps.lanes // lanes)]
    words = []
    for first in range(0, len(wholes), 2):
        pair = first, min(first + 1, len(wholes) - 1)
        order = [lanes * vector + block + lane for block in range(0, lanes, 4) for vector in pair for lane in range(4)]
        packed = _packed("to_words", I16, *(wholes[vector] for vector in pair))
        words.append(packed.apply("sadd.sat", zero.cast(I16).shuffle(order)))
    mixed = _packed("to_bytes", U8, words[0], words[-1]).view(I32)  # each 16 bytes hold four lanes of every vector
    return mixed.shuffle([4 * block + vector for vector in range(len(wholes)) for block in range(lanes // 4)]).view(U8)


def _part(x: Vec, index: int, lanes: int) -> Vec:
    return x.shuffle(range(index * lanes, (index + 1) * lanes))


def _rounded(x: Vec) -> Vec:
    e, zeros = x.e, x.e.constant(0, I32, x.lanes)
    unmasked = (zeros, e.constant(-1, I16), e.constant(_CURRENT_ROUNDING, I32)) if x.lanes == 16 else ()
    return e.call(f"llvm.x86.{_NAMES['round'][4 * x.lanes]}", zeros, x, *unmasked)


def _packed(instruction: str, dtype: np.dtype, a: Vec, b: Vec) -> Vec:
    name = _NAMES[instruction][a.lanes * a.dtype.itemsize]
    return a.e.call(f"llvm.x86.{name}", a.e.constant(0, dtype, 2 * a.lanes), a, b)

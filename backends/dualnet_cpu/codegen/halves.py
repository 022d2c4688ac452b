"""Between float32 and the bits of float16. Without F16C, LLVM would call helpers that no library provides."""

from __future__ import annotations

import numpy as np

from dualnet.ir.expr import F16, F32, I32
from dualnet_cpu.codegen.vectors import Vec

U16 = np.dtype("uint16")
_EXPONENT_GAP = (127 - 15) << 23
_INFINITY, _HALF_INFINITY, _HALF_NAN = 0x7F800000, 0x7C00, 0x7E00


def widen(bits: Vec) -> Vec:
    e = bits.e
    if e.target.converts_halves:
        return bits.view(F16).cast(F32)
    word = bits.cast(I32)
    magnitude = word & 0x7FFF
    normal = (magnitude << 13) + e.select(
        magnitude >= _HALF_INFINITY, e.constant(2 * _EXPONENT_GAP, I32), _EXPONENT_GAP
    )
    subnormal = (magnitude.cast(F32) * 2.0**-24).view(I32)
    return (e.select(magnitude < 0x400, subnormal, normal) | (word >> 15 << 31)).view(F32)


def narrow(value: Vec) -> Vec:
    """Rounds to the nearest, and to even on a tie."""
    e, value = value.e, value.cast(F32)
    if e.target.converts_halves:
        return value.cast(F16).view(U16)
    word, size = value.view(I32), value.apply("fabs")
    magnitude = size.view(I32)
    normal = e.min((magnitude - _EXPONENT_GAP + 0xFFF + (magnitude >> 13 & 1)) >> 13, _HALF_INFINITY)
    subnormal = (size + 0.5).view(I32) & 0x7FF  # beside 0.5, a float32 has the spacing of the smallest halves
    bits = e.select(magnitude > _INFINITY, _HALF_NAN, e.select(size < 2.0**-14, subnormal, normal))
    return (bits | (word >> 16 & 0x8000)).cast(U16)

"""Float weights in two bytes each, wherever that loses nothing.

A float16 file has such weights, and so has the float32 export of a model that was trained in either 16-bit type.
"""

from __future__ import annotations

import numpy as np

from dualnet.ir.expr import F16, F32, I32, compute_dtype
from dualnet_cpu.codegen.emitter import Emitter
from dualnet_cpu.codegen.halves import U16
from dualnet_cpu.codegen.vectors import Vec
from dualnet_cpu.host.target import Target

BF16 = np.dtype("V2")
"""The upper half of a float32, for which NumPy has no type."""
_AT_ONCE = 1 << 16


def narrowest(weights: np.ndarray, target: Target) -> np.dtype:
    """The smallest type that holds all the weights exactly, and that the CPU widens quickly."""
    if weights.dtype == F16 and target.converts_halves:
        return F16
    if weights.dtype == F32:
        flat = weights.ravel("K")
        pieces = [flat[start : start + _AT_ONCE] for start in range(0, flat.size, _AT_ONCE)]
        if not any(np.bitwise_or.reduce(piece.view(I32)) & 0xFFFF for piece in pieces):
            return BF16
        with np.errstate(all="ignore"):
            if target.converts_halves and all((piece.astype(F16) == piece).all() for piece in pieces):
                return F16
    return compute_dtype(weights.dtype)


def stored_as(weights: np.ndarray, stored: np.dtype) -> np.ndarray:
    """What to assign to an array of the type that `narrowest` chose. It copies nothing."""
    return weights[..., None].view(BF16)[..., 1] if stored == BF16 else weights


def load_stored(e: Emitter, address: Vec, stored: np.dtype, lanes: int = 1) -> Vec:
    if stored == BF16:
        return (e.load(address, U16, lanes).cast(I32) << 16).view(F32)
    return e.load(address, stored, lanes)

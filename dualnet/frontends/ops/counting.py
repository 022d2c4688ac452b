"""Evenly spaced numbers."""

from __future__ import annotations

import math

import numpy as np

from dualnet.errors import require
from dualnet.frontends.ops.indexing import iota
from dualnet.ir.expr import F64, I64, convert
from dualnet.ir.graph import Type, Value
from dualnet.ir.sizes import deferred, is_free, same
from dualnet.ops.builder import Builder


def counting(b: Builder, first: float, bound: float, step: float, dtype: np.dtype) -> Value:
    """From `first` up to `bound`, which is left out."""
    require(
        step and (dtype.kind != "f" or _is_finite(first + bound + step)),
        f"cannot count from {first} to {bound} in steps of {step}",
    )
    count = math.ceil((bound - first) / step) if dtype.kind == "f" else math.floor(-((first - bound) // step))
    count = max(count, 0)
    if is_free(count) and dtype.kind != "f" and same((first, step), (0, 1)):
        return b.cast(iota(b, count), dtype)
    return b.table(Type((count,), dtype), _progression, count, first, step, dtype)


@deferred
def _is_finite(number: float) -> bool:
    return math.isfinite(number)


def _progression(count: int, first: float, step: float, dtype: np.dtype) -> np.ndarray:
    return convert(np.arange(count, dtype=F64 if dtype.kind == "f" else I64) * step + first, dtype)

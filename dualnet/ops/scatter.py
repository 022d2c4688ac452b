"""Writing at computed places."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dualnet.errors import ModelError
from dualnet.ir.expr import F64, compute_dtype
from dualnet.ir.graph import Op, Type, Value
from dualnet.ops.movement import out_of_range

_COMBINERS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
SCATTER_MODES = ("none", "mean", *_COMBINERS)


@dataclass(frozen=True)
class Scatter(Op):
    """A copy of `data` whose row `rows[i]` is replaced by `updates[i]` (mode "none"), or is combined with it.

    Of several replacements the last one holds. A "mean" counts the row's old value once, and for integers rounds down.
    """

    mode: str

    def infer(self, data: Value, rows: Value, updates: Value) -> Type:
        if self.mode not in SCATTER_MODES or (self.mode == "mean" and data.dtype.kind == "b"):
            raise ModelError(f"cannot scatter {data.dtype} values in mode {self.mode!r}")
        fits = data.rank and rows.rank == 1 and rows.dtype.kind == "i" and updates.shape == rows.shape + data.shape[1:]
        if not fits or compute_dtype(data.dtype) != compute_dtype(updates.dtype):
            raise ModelError(f"cannot scatter {updates} into the rows {rows} of {data}")
        return Type(data.shape, data.dtype)

    def reference(self, data: np.ndarray, rows: np.ndarray, updates: np.ndarray) -> np.ndarray:
        if rows.size and not -len(data) <= int(rows.min()) <= int(rows.max()) < len(data):
            raise out_of_range(len(data))
        if self.mode == "none":
            result = data.copy()
            result[rows] = updates
            return result
        is_float = data.dtype.kind == "f"
        result = data.astype(F64 if is_float else object if self.mode == "mean" else data.dtype)  # sums cannot overflow
        _COMBINERS.get(self.mode, np.add).at(result, rows, updates.astype(result.dtype))
        if self.mode != "mean":
            return result
        counts = 1 + np.bincount(rows % len(data), minlength=len(data)).reshape(-1, *(1,) * (data.ndim - 1))
        return result / counts if is_float else (result // counts.astype(object)).astype(data.dtype)

    @property
    def label(self) -> str:
        return "Scatter" if self.mode == "none" else f"Scatter({self.mode})"

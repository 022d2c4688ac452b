"""Pooling and resampling over images."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from dualnet.errors import ModelError
from dualnet.ir.expr import F32, F64, I32
from dualnet.ir.graph import Op, Shape, Type, Value
from dualnet.ops.window import Window

POOL_MODES = ("max", "average", "average_no_padding")


def lowest(dtype: np.dtype) -> float:
    return -np.inf if dtype.kind == "f" else 0 if dtype.kind == "b" else np.iinfo(dtype).min


@dataclass(frozen=True)
class Pool(Op):
    """`size` windows an axis, of which the last may overhang the padding.

    "max" keeps NaN and ignores cells outside the image. "average" divides by the cells inside the padded image, and
    "average_no_padding" by those inside the image. A window without such cells gives -inf or 0.
    """

    mode: str
    window: Window
    size: Shape

    def infer(self, x: Value) -> Type:
        self.window.validate(x.shape)
        if self.mode not in POOL_MODES or (self.mode != "max" and x.dtype.kind != "f"):
            raise ModelError(f"cannot pool {x.dtype} values in mode {self.mode!r}")
        if len(self.size) != self.window.rank or any(count < 0 for count in self.size):
            raise ModelError(f"the output size must be {self.window.rank} numbers of 0 or more, but is {self.size}")
        return Type((*x.shape[:2], *self.size), x.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        shape = (*x.shape[:2], *self.size)
        if self.mode == "max":
            best = np.full(shape, lowest(x.dtype), x.dtype)
            for _, cells in self.window.taps(x, self.size, lowest(x.dtype)):
                np.maximum(best, cells, out=best)
            return best
        total = np.zeros(shape)
        for _, cells in self.window.taps(x, self.size, 0):
            total += cells
        counts = np.ix_(*(self.cells(axis, size) for axis, size in enumerate(x.shape[2:])))
        return total / np.maximum(math.prod(counts), 1)

    def cells(self, axis: int, size: int) -> np.ndarray:
        """How many cells along one axis count toward each window's divisor."""
        window = self.window
        first = np.arange(self.size[axis]) * window.stride[axis] - window.before[axis]
        at = first[:, None] + np.arange(window.size[axis]) * window.dilation[axis]
        return (at < size + window.after[axis] if self.mode == "average" else (at >= 0) & (at < size)).sum(1)

    def terms(self, *inputs: Value) -> int:
        return 1 if self.mode == "max" else math.prod(self.window.size)

    @property
    def label(self) -> str:
        return f"Pool({self.mode})"


@dataclass(frozen=True)
class Resample(Op):
    """Separable interpolation of (batch, features, y, x), to which every resize mode lowers.

    The other inputs are tables of shape (output size, taps): int32 rows, their float32 weights, and the same for
    columns. `out[y, x] = sum(row_weights[y, i] * column_weights[x, j] * in[rows[y, i], columns[x, j]])`.
    An index outside the image stands for the nearest one inside.
    """

    def infer(self, x: Value, rows: Value, row_weights: Value, columns: Value, column_weights: Value) -> Type:
        if x.rank != 4 or x.dtype.kind != "f":
            raise ModelError(f"resampling needs a float image of four axes, not {x}")
        for indices, weights in ((rows, row_weights), (columns, column_weights)):
            if indices.rank != 2 or indices.shape != weights.shape or (indices.dtype, weights.dtype) != (I32, F32):
                raise ModelError(f"resampling needs int32 and float32 tables, not {indices} and {weights}")
        if 0 in x.shape[2:] and rows.size and columns.size:
            raise ModelError(f"cannot resample the empty image {x}")
        return Type((*x.shape[:2], rows.shape[0], columns.shape[0]), x.dtype)

    def reference(
        self, x: np.ndarray, rows: np.ndarray, row_weights: np.ndarray, columns: np.ndarray, column_weights: np.ndarray
    ) -> np.ndarray:
        tall = (x.astype(F64).take(rows, 2, mode="clip") * row_weights[:, :, None]).sum(3)
        return (tall.take(columns, 3, mode="clip") * column_weights).sum(-1)

    def terms(self, *inputs: Value) -> int:
        return inputs[1].shape[1] * inputs[3].shape[1]

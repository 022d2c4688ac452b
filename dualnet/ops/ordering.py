"""Ops that depend on the order along an axis: rankings and running totals."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dualnet.errors import ModelError
from dualnet.ir.expr import F64, I64
from dualnet.ir.graph import Type, Value
from dualnet.ops.reduction import AxisOp


@dataclass(frozen=True)
class TopK(AxisOp):
    """The `k` largest or smallest values in order, and their int64 indices. Ties keep their order; NaN is largest."""

    k: int
    largest: bool = True

    def infer(self, x: Value) -> list[Type]:
        self.check(x, "fiu")
        if not 0 <= self.k <= x.shape[self.axis]:
            raise ModelError(f"cannot take {self.k} elements along axis {self.axis} of {x}")
        shape = (*x.shape[: self.axis], self.k, *x.shape[self.axis + 1 :])
        return [Type(shape, x.dtype), Type(shape, I64)]

    def reference(self, x: np.ndarray) -> list[np.ndarray]:
        if self.largest:  # sorting backward keeps ties in order, and unlike negation suits every type
            backward = np.argsort(np.flip(x, self.axis), self.axis, kind="stable")
            order = x.shape[self.axis] - 1 - np.flip(backward, self.axis)
        else:
            order = np.argsort(x, self.axis, kind="stable")
        indices = order.take(np.arange(self.k), self.axis)
        return [np.take_along_axis(x, indices, self.axis), indices]

    def terms(self, *inputs: Value) -> int:
        return 1


@dataclass(frozen=True)
class Cumulative(AxisOp):
    """The running "sum" or "prod", each element included."""

    mode: str

    def infer(self, x: Value) -> Type:
        if self.mode not in ("sum", "prod"):
            raise ModelError(f"unknown running total {self.mode!r}")
        self.check(x, "fiu")
        return Type(x.shape, x.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return (np.cumsum if self.mode == "sum" else np.cumprod)(x, self.axis, F64 if x.dtype.kind == "f" else x.dtype)

    @property
    def label(self) -> str:
        return f"Cumulative({self.mode})"

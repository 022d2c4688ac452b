"""Ops along one axis: reductions, softmax and normalisation. The builder merges several axes into one."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dualnet.errors import ModelError
from dualnet.ir.expr import F64, I64
from dualnet.ir.graph import Op, Shape, Type, Value
from dualnet.ops.pooling import lowest

REDUCE_MODES = ("sum", "mean", "prod", "max", "min")


@dataclass(frozen=True)
class AxisOp(Op):
    axis: int

    def check(self, x: Value, kinds: str) -> None:
        if not 0 <= self.axis < x.rank:
            raise ModelError(f"{x} has no axis {self.axis}")
        if x.dtype.kind not in kinds:
            raise ModelError(f"{self.label} does not take {x.dtype} values")

    def infer(self, x: Value) -> Type | list[Type]:
        """Floats keep their shape, unless an op says otherwise."""
        self.check(x, "f")
        return Type(x.shape, x.dtype)

    def reduced(self, x: Value) -> Shape:
        return (*x.shape[: self.axis], 1, *x.shape[self.axis + 1 :])

    def terms(self, *inputs: Value) -> int:
        return inputs[0].shape[self.axis]


@dataclass(frozen=True)
class Reduce(AxisOp):
    """The axis stays, with size 1. "max" and "min" keep NaN; the mean of integers truncates."""

    mode: str

    def infer(self, x: Value) -> Type:
        if self.mode not in REDUCE_MODES:
            raise ModelError(f"unknown reduction {self.mode!r}")
        self.check(x, "fiub" if self.mode in ("max", "min") else "fiu")
        return Type(self.reduced(x), x.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        if self.mode == "max":
            return x.max(self.axis, keepdims=True, initial=lowest(x.dtype))
        if self.mode == "min":
            highest = np.inf if x.dtype.kind == "f" else 1 if x.dtype.kind == "b" else np.iinfo(x.dtype).max
            return x.min(self.axis, keepdims=True, initial=highest)
        if self.mode == "mean":
            return x.sum(self.axis, F64, keepdims=True) / x.shape[self.axis]
        combine = np.prod if self.mode == "prod" else np.sum
        return combine(x, self.axis, F64 if x.dtype.kind == "f" else x.dtype, keepdims=True)

    @property
    def label(self) -> str:
        return f"Reduce({self.mode})"


@dataclass(frozen=True)
class ArgReduce(AxisOp):
    """The int64 index of the first "max" or "min", where NaN beats any number. The axis stays, with size 1."""

    mode: str

    def infer(self, x: Value) -> Type:
        self.check(x, "fiub")
        if self.mode not in ("max", "min") or not x.shape[self.axis]:
            raise ModelError(f"cannot find the index of the {self.mode} along axis {self.axis} of {x}")
        return Type(self.reduced(x), I64)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return (np.argmax if self.mode == "max" else np.argmin)(x, self.axis, keepdims=True)


@dataclass(frozen=True)
class Softmax(AxisOp):
    def reference(self, x: np.ndarray) -> np.ndarray:
        x = x.astype(F64)
        powers = np.exp(x - x.max(self.axis, keepdims=True))
        return powers / powers.sum(self.axis, keepdims=True)


@dataclass(frozen=True)
class Normalize(AxisOp):
    """`d / sqrt(mean(d * d) + epsilon)`, where `d` is the input, less its mean if `centred`.

    The gain and offset of a layer norm are a `Map` that follows.
    """

    epsilon: float
    centred: bool = True

    def reference(self, x: np.ndarray) -> np.ndarray:
        x = x.astype(F64)
        if self.centred:
            x = x - x.mean(self.axis, keepdims=True)
        return x / np.sqrt((x * x).mean(self.axis, keepdims=True) + self.epsilon)

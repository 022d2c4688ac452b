"""Log-softmax and its logarithm, without the rounding that loses a probability near 1."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dualnet.ir.expr import F64, call, where
from dualnet.ir.graph import Value
from dualnet.ops.builder import Builder
from dualnet.ops.reduction import AxisOp


@dataclass(frozen=True)
class LogSoftmax(AxisOp):
    def reference(self, x: np.ndarray) -> np.ndarray:
        x = x.astype(F64)
        peak = x.max(self.axis, keepdims=True)
        others = np.where(x == peak, 0, np.exp(x - peak)).sum(self.axis, keepdims=True)
        return x - peak - np.log1p(others + ((x == peak).sum(self.axis, keepdims=True) - 1))


def log_sum_exp(b: Builder, shifted: Value, axes: Sequence[int]) -> Value:
    """`log(sum(exp(shifted)))` of values whose maximum is 0. The peak's 1 stays out of the sum that it would swamp."""
    wide = b.widen(shifted)
    others = b.reduce(b.map(lambda v: where(call("eq", v, 0), 0, call("exp", v)), wide), "sum", axes)
    peaks = b.reduce(b.map(lambda v: call("eq", v, 0).cast(v.dtype), wide), "sum", axes)
    return b.cast(b.map(lambda rest, count: call("log1p", rest + (count - 1)), others, peaks), shifted.dtype)


def less_peak(b: Builder, x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """`x` less its peak, and that peak. One that is not finite counts as 0."""
    peak = b.map(lambda v: where(call("abs", v) < np.inf, v, 0), b.reduce(x, "max", axes))
    return b.map("sub", x, peak), peak


def log_softmax_in_parts(op: LogSoftmax, b: Builder, x: Value) -> Value:
    shifted, _ = less_peak(b, b.widen(x), [op.axis])
    return b.cast(b.map("sub", shifted, log_sum_exp(b, shifted, [op.axis])), x.dtype)

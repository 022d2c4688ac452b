"""The logarithm in a log-softmax, without the rounding that loses a probability near 1."""

from __future__ import annotations

from collections.abc import Sequence

from dualnet.ir.expr import call, where
from dualnet.ir.graph import Value
from dualnet.ops.builder import Builder


def log_sum_exp(b: Builder, shifted: Value, axes: Sequence[int]) -> Value:
    """`log(sum(exp(shifted)))` of values whose maximum is 0. The peak's 1 stays out of the sum that it would swamp."""
    wide = b.widen(shifted)
    others = b.reduce(b.map(lambda v: where(call("eq", v, 0), 0, call("exp", v)), wide), "sum", axes)
    peaks = b.reduce(b.map(lambda v: call("eq", v, 0).cast(v.dtype), wide), "sum", axes)
    return b.cast(b.map(lambda rest, count: call("log1p", rest + (count - 1)), others, peaks), shifted.dtype)

"""Interval arithmetic over elementwise expressions: every result that a correct kernel could give.

A threshold or a rounding turns a tiny error into a large one, so no fixed tolerance suits it. An interval does: it
holds both outcomes where the operand is within rounding of the edge, and one outcome everywhere else.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from dualnet.ir.expr import F32, F64, SCALAR_OPS, Expr, convert

_EXACT_OPS = {"min", "max", "neg", "abs", "sign", "rint", "floor", "ceil", "round_half", "mod"}
_RELATIVE_UNITS = {"mul": 2, "cast": 2, "div": 6, "sqrt": 6}
_FUNCTION_UNITS = 32  # OpenCL allows its library 16 ulp
_BOUNDED_FUNCTIONS = {"tanh", "erf", "logistic", "sin", "cos", "log", "log2", "acos", "acosh"}
"""Their polynomials and reductions have an absolute error, even where the result is near 0."""


class Interval(NamedTuple):
    """Bounds for each element, with floats as float64. NaN bounds demand NaN; infinite ones on both sides allow it."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def point(cls, array: np.ndarray) -> Interval:
        array = np.asarray(array, F64 if array.dtype.kind == "f" else None)
        return cls(array, array)

    @classmethod
    def around(cls, centre: np.ndarray, radius: np.ndarray | float) -> Interval:
        radius = np.where(np.isfinite(centre), radius, 0)
        return cls(centre - radius, centre + radius).freed(np.isnan(radius))

    @classmethod
    def hull(cls, arrays: Iterable[np.ndarray]) -> Interval:
        first, *others = arrays
        if not others:
            return cls(first, first)
        spanned = cls(reduce(np.minimum, others, first), reduce(np.maximum, others, first))
        if first.dtype.kind != "f":
            return spanned
        return spanned.freed(np.isnan(spanned.low) & ~np.isnan(reduce(np.fmax, others, first)))

    @property
    def unbounded(self) -> np.ndarray:
        return (self.low == -np.inf) & (self.high == np.inf)

    def freed(self, where: np.ndarray) -> Interval:
        """With any value allowed at these elements."""
        if not np.any(where):
            return self
        dtype = self.low.dtype
        if dtype.kind in "iu":
            ends = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
        else:
            ends = np.array([-np.inf, np.inf] if dtype.kind == "f" else [False, True], dtype)
        return Interval(np.where(where, ends[0], self.low), np.where(where, ends[1], self.high))

    def widened(self, radius: np.ndarray | float) -> Interval:
        radius = np.where(np.isfinite(radius), radius, 0)
        return Interval(self.low - radius, self.high + radius)

    def within_range(self, dtype: np.dtype) -> Interval:
        """As arithmetic in `dtype` may leave it: overflowed to infinity, or with subnormals flushed to zero."""
        info, (low, high) = np.finfo(dtype), self
        low = np.where(low < -info.max, -np.inf, np.where((low > 0) & (low < info.tiny), 0, low))
        high = np.where(high > info.max, np.inf, np.where((high < 0) & (high > -info.tiny), 0, high))
        return Interval(low, high)

    def holds(self, array: np.ndarray) -> np.ndarray:
        """Whether each element is a value of the interval, rounded to the array's type."""
        if array.dtype.kind != "f":
            return (array >= self.low) & (array <= self.high)
        inside = (array >= self.low.astype(array.dtype)) & (array <= self.high.astype(array.dtype))
        return inside | (np.isnan(array) & (np.isnan(self.low) | self.unbounded))


def unit_roundoff(dtype: np.dtype) -> float:
    return float(np.finfo(dtype).eps) / 2


def enclose_expr(expr: Expr, operands: Sequence[Interval], sum_units: float = 2) -> Interval:
    """`sum_units` is how many roundings an addition may make, of the size of its operands."""
    results: list[Interval] = []
    for op, dtype, args, value in expr.instructions:
        arguments = [results[index] for index in args]
        if op == "operand":
            result = operands[int(value)]
        elif op == "literal":
            result = Interval.point(np.array(value, dtype))
        elif op == "where":
            result = _choose(*arguments)
        else:
            result = _apply(op, dtype, arguments)
            if dtype.kind == "f" and op not in _EXACT_OPS:
                result = result.widened(_rounding(op, dtype, arguments, result, sum_units)).within_range(dtype)
        results.append(result)
    return results[-1]


def _choose(condition: Interval, a: Interval, b: Interval) -> Interval:
    sides = (condition.low, condition.high)
    return Interval.hull(np.where(side, x, y) for side in sides for x, y in zip(a, b, strict=True))


def _samples(x: Interval) -> tuple[np.ndarray, ...]:
    """Where a scalar op takes its extremes: at the ends, or at zero between them."""
    if x.low is x.high:
        return (x.low,)
    spans_zero = (x.low < 0) & (x.high > 0)
    return (*x, np.where(spans_zero, x.low.dtype.type(0), x.low)) if spans_zero.any() else x


def _apply(op: str, dtype: np.dtype, arguments: Sequence[Interval]) -> Interval:
    wide = F64 if dtype == F32 else dtype
    function: Callable[..., np.ndarray] = partial(convert, dtype=wide) if op == "cast" else SCALAR_OPS[op].numpy
    corners = itertools.product(*map(_samples, arguments))
    result = Interval.hull(np.asarray(function(*map(np.asarray, corner)), wide) for corner in corners)
    if all(x.low is x.high for x in arguments):
        return result
    for x in arguments:
        if x.low.dtype.kind == "f":
            result = result.freed(x.unbounded)
    return result.freed(_leaps(op, *arguments))


def _leaps(op: str, a: Interval, b: Interval | None = None) -> np.ndarray:
    """The elements at which the op does something between the ends of its operands that the ends do not show."""
    loose = a.low != a.high if b is None else (a.low != a.high) | (b.low != b.high)
    if op in ("sin", "cos"):
        return a.high - a.low > 1e-3
    if op == "tan":
        return (a.high - a.low > 1e-3) | (np.tan(a.low) > np.tan(a.high))
    if b is None:
        return np.zeros((), bool)
    if op in ("eq", "ne"):
        return loose & (a.low <= b.high) & (b.low <= a.high)
    if op in ("and", "or", "xor", "shl") and a.low.dtype.kind != "b":
        return loose
    if op == "mod":
        turns = Interval.hull(np.trunc(x / y) for x in a for y in b)
        return loose & (turns.low != turns.high)
    if op == "pow":  # a negative base has powers only at whole exponents
        return (a.low <= 0) & (b.low != b.high)
    if op == "atan2":
        return loose & (a.low <= 0) & (a.high >= 0) & (b.low <= 0)
    if op == "div":
        return (b.low != b.high) & (b.low <= 0) & (b.high >= 0)
    return np.zeros((), bool)


def _size(x: Interval) -> np.ndarray:
    """The larger finite end."""
    low, high = (np.where(np.isfinite(end), np.abs(end), 0) for end in x)
    return np.maximum(low, high)


def _rounding(
    op: str, dtype: np.dtype, arguments: Sequence[Interval], result: Interval, sum_units: float
) -> np.ndarray:
    unit, size = unit_roundoff(dtype), _size(result)
    if op in ("add", "sub"):  # a compiler may reorder sums, so the error goes by the operands
        return unit * sum_units * (_size(arguments[0]) + _size(arguments[1]))
    if op in _RELATIVE_UNITS:
        return unit * _RELATIVE_UNITS[op] * size
    units = _FUNCTION_UNITS * size
    if op in ("exp", "expm1", "pow", "sinh", "cosh"):  # the exponent's rounding is the result's relative error
        units = units + 4 * size * np.abs(np.log(np.where(size > 0, size, 1)))
    if op in _BOUNDED_FUNCTIONS:
        units = units + 8
    if op in ("sin", "cos", "tan"):
        units = units + _size(arguments[0]) * (1 + size * size)
    return unit * units + 4 * float(np.finfo(dtype).tiny)

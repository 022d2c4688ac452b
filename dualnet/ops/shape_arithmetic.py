"""Runs ops on small tensors whose elements follow from a request's sizes, as the shapes in a model's graph do."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dualnet.ir.expr import Expr
from dualnet.ir.graph import Op, Type, evaluate
from dualnet.ir.sizes import deferred, is_free, pinned
from dualnet.ops.elementwise import Map
from dualnet.ops.movement import Gather, is_structural
from dualnet.ops.reduction import Reduce

Elements = tuple[Any, ...]
"""A tensor's numbers in C order, any of which may be symbolic."""


def array_of(elements: Elements, kind: Type) -> np.ndarray:
    return np.array(elements, kind.dtype).reshape(kind.shape)


def follow(op: Op, inputs: Sequence[Elements], given: Sequence[Type], types: Sequence[Type]) -> list[Elements]:
    """Each output's elements. Integers keep their algebra where they can; the rest is computed for each request."""
    if (elements := _by_algebra(op, inputs, given, types[0])) is not None:
        return [elements]
    return list(_by_reference(op, tuple(inputs), tuple(given), tuple(types)))


@deferred
def _by_reference(op: Op, inputs: Sequence[Elements], given: Sequence[Type], types: Sequence[Type]) -> Elements:
    results = evaluate(op, list(map(array_of, inputs, given)), types)
    return tuple(tuple(result.ravel().tolist()) for result in results)


def _by_algebra(op: Op, inputs: Sequence[Elements], given: Sequence[Type], result: Type) -> Elements | None:
    everything = [number for elements in inputs for number in elements]
    ends = np.cumsum([len(elements) for elements in inputs])
    places = [
        np.arange(end - len(x), end).reshape(kind.shape) for end, x, kind in zip(ends, inputs, given, strict=True)
    ]

    def at(positions: Any) -> Elements:
        return tuple(everything[position] for position in np.ravel(positions))

    if is_structural(op) and not is_free(op):
        return at(pinned(op).reference(*places))
    if isinstance(op, Gather) and not is_free(inputs[1]):
        return at(op.reference(places[0], array_of(pinned(inputs[1]), given[1])))
    if any(kind.dtype.kind == "f" for kind in given) or not everything:
        return None
    if isinstance(op, Map) and all(s.op in _KNOWN and s.dtype.kind != "f" for s in op.expr.instructions):
        operands = zip(*map(at, np.broadcast_arrays(*places)), strict=True)
        numbers = [_on_integers(op.expr, each) for each in operands]
    elif isinstance(op, Reduce) and op.mode in _REDUCTIONS:
        lines = np.moveaxis(places[0], op.axis, -1).reshape(-1, given[0].shape[op.axis])
        numbers = [_unless_wrapped(_REDUCTIONS[op.mode](at(line)), result.dtype) for line in lines]
    else:
        return None
    return None if any(number is None for number in numbers) else tuple(numbers)


def _truncating(a: int, b: int) -> int:
    return 0 if b == 0 else abs(a) // abs(b) * (1 if (a >= 0) == (b >= 0) else -1)


_REDUCTIONS: dict[str, Callable[..., Any]] = {"sum": sum, "prod": math.prod, "min": min, "max": max}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "eq", "ne", "lt", "le")},
    "div": _truncating,
    "mod": lambda a, b: 0 if b == 0 else a - _truncating(a, b) * b,
    "min": min,
    "max": max,
    "where": lambda condition, a, b: a if condition else b,
    "cast": lambda x: x,
}
_LOGIC: dict[str, Callable[..., Any]] = {
    "and": lambda a, b: a and b,
    "or": lambda a, b: a or b,
    "xor": operator.ne,
    "not": operator.not_,
}
_KNOWN = {"operand", "literal", *_FUNCTIONS, *_LOGIC}


def _on_integers(expr: Expr, operands: Elements) -> Any:
    """None where Python's integers would not do as the tensor's do."""
    numbers: list[Any] = []
    for name, dtype, args, value in expr.instructions:
        if name in _LOGIC and dtype.kind != "b":
            return None
        if name in ("operand", "literal"):
            numbers.append(operands[int(value)] if name == "operand" else value)
            continue
        number = _unless_wrapped((_FUNCTIONS | _LOGIC)[name](*(numbers[index] for index in args)), dtype)
        if number is None:
            return None
        numbers.append(number)
    return numbers[-1]


def _unless_wrapped(number: Any, dtype: np.dtype) -> Any:
    if dtype.kind == "b":
        return bool(number)
    return number if np.iinfo(dtype).min <= number <= np.iinfo(dtype).max else None

"""Proves that a tensor takes only a few values, however the exporter spelled that."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from dualnet.ir.expr import BOOL, Expr, Instruction
from dualnet.ir.graph import Shape, Value
from dualnet.ir.sizes import deferred
from dualnet.ops.elementwise import Map
from dualnet.ops.movement import Concat, Pad, ViewOp
from dualnet.ops.pooling import Pool
from dualnet.passes.binary.estimators import forward_part

Levels = np.ndarray | None
"""Every value that can occur, in ascending order, or None if there may be many."""

_MAX_LEVELS = 4
_MAX_DEPTH = 16


def levels(value: Value) -> Levels:
    """The sign of NaN is left out, as is what an estimator gives beyond its limit: packing refuses both."""
    return _of_value(value, 0, {})


def estimators_behind(value: Value) -> set[Value]:
    """The results of the straight-through estimators on which the value's `levels` rest."""
    known: dict[Value, Levels] = {}
    known[value] = _of_value(value, 0, known)
    return {x for x, found in known.items() if found is not None and forward_part(x)}


def _of_value(value: Value, depth: int, known: dict[Value, Levels]) -> Levels:
    """`known` is passed along, since a cached closure that calls itself would be garbage that must be collected."""

    def of_input(x: Value) -> Levels:
        if x not in known:
            known[x] = _of_value(x, depth + 1, known)
        return known[x]

    node, op = value.node, value.op
    if value.constant:
        return _few(value.constant.array())
    if value.dtype == BOOL:
        return np.array([False, True])
    if not node or depth > _MAX_DEPTH:
        return None
    if signs := forward_part(value):
        return of_input(signs)
    if isinstance(op, Map):
        found = _of_step(op.expr, len(op.expr.instructions) - 1, lambda index: of_input(node.inputs[index]), {})
    elif isinstance(op, Pad):
        found = _union([of_input(node.inputs[0]), np.array([op.value], value.dtype)])
    elif isinstance(op, ViewOp | Concat | Pool):
        found = _union(map(of_input, node.inputs))
        if found is not None and isinstance(op, Pool) and not picks_maximum(value):
            return None
    else:
        return None
    return None if found is None else _few(found.astype(value.dtype))


def picks_maximum(value: Value) -> bool:
    """Whether each element is the largest of some elements of the producer's input: no window is all padding."""
    if not value.node or not isinstance(op := value.op, Pool) or op.mode != "max":
        return False
    return bool(_meets_image(op, value.node.inputs[0].shape[2:]))


@deferred
def _meets_image(op: Pool, image: Shape) -> bool:
    window = op.window
    for axis, size in enumerate(image):
        first = np.arange(op.size[axis]) * window.stride[axis] - window.before[axis]
        taps_before = np.maximum(0, -(first // window.dilation[axis]))
        if ((taps_before >= window.size[axis]) | (first + taps_before * window.dilation[axis] >= size)).any():
            return False
    return True


def _of_step(expr: Expr, position: int, of_operand: Callable[[int], Levels], known: dict[int, Levels]) -> Levels:
    def of_argument(at: int) -> Levels:
        if at not in known:
            known[at] = _of_step(expr, at, of_operand, known)
        return known[at]

    op, dtype, args, value = expr.instructions[position]
    if op == "operand":
        return of_operand(int(value))
    if op == "literal":
        return np.array([value], dtype)
    if dtype == BOOL:
        return np.array([False, True])
    if op == "where":
        return _union(map(of_argument, args[1:]))
    arguments = []
    for found in map(of_argument, args):
        if found is None:
            return np.array([-1, 0, 1], dtype) if op == "sign" and dtype.kind != "u" else None
        arguments.append(found)
    operands = [Instruction("operand", expr.instructions[at].dtype, (), index) for index, at in enumerate(args)]
    alone = Expr((*operands, Instruction(op, dtype, tuple(range(len(args))))))
    return _few(alone.evaluate(np.meshgrid(*arguments)))


def _union(parts: Iterable[Levels]) -> Levels:
    known = []
    for part in parts:
        if part is None:
            return None
        known.append(part)
    return _few(np.concatenate(known))


def _few(array: np.ndarray) -> Levels:
    if len(np.unique(array.flat[:64])) > _MAX_LEVELS:  # spares sorting a large tensor
        return None
    distinct = np.unique(array)
    return distinct if len(distinct) <= _MAX_LEVELS and np.isfinite(distinct).all() else None

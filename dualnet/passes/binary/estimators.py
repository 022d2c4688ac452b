"""Recognises straight-through estimators: `s - c + c` in any order, where `c` only served to carry a gradient.

That is `s` but for two roundings, as long as `c` is finite. Both come from one tensor, so a limit on the size of that
ensures it, and packing checks that limit as it runs.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dualnet.ir.expr import BOOL
from dualnet.ir.graph import Node, Value
from dualnet.ir.sizes import same
from dualnet.ops.elementwise import Map
from dualnet.passes.rewrite import scalar_op

LEAST_LIMIT = 64
"""Ordinary activations would exceed a smaller one, and each time the run would be repeated in floats."""
_MOST_NODES = 48
_MAGNITUDES: dict[str, Callable[[list[float]], float]] = {
    **dict.fromkeys(("add", "sub"), sum),
    **dict.fromkeys(("neg", "abs", "cast", "round_half", "min", "max", "where"), max),
    **dict.fromkeys(("sign", "tanh", "erf", "logistic"), lambda _: 1),
    "mul": math.prod,
}


class Estimator(NamedTuple):
    signs: Value
    source: Value
    limit: float
    """The largest magnitude of the source for which the result is `signs`."""
    idle_reads: int
    """How often the source is read only on account of `c`."""


def forward_part(value: Value) -> Value | None:
    """`s`, if the value has the form, whatever `c` is."""
    return parts[0] if (parts := _parts(value)) else None


def estimator(value: Value) -> Estimator | None:
    """None unless `c` is a bounded elementwise function of something that `s` is one of too."""
    if not (parts := _parts(value)):
        return None
    signs, carrier, sums = parts
    forward: list[Node] = []
    for source in _origins(signs):
        if (nodes := _nodes_between(source, carrier)) is not None and (limit := _limit(source, nodes)):
            idle = (node for node in (*nodes, *sums) if node not in forward)
            return Estimator(signs, source, limit, Counter(x for node in idle for x in node.inputs)[source])
        forward += filter(None, [source.node])
    return None


def _terms(value: Value) -> list[tuple[int, Value]]:
    name = scalar_op(value)
    if not value.node or name not in ("add", "sub"):
        return []
    return [(1, value.node.inputs[0]), (1 if name == "add" else -1, value.node.inputs[1])]


def _parts(value: Value) -> tuple[Value, Value, list[Node]] | None:
    """`s`, `c`, and the two nodes that sum them."""
    outer = _terms(value) if value.dtype.kind == "f" else []
    for (sign, inner), other in zip(outer, outer[::-1], strict=True):
        terms = [other, *((sign * own, x) for own, x in _terms(inner))]
        added, taken = ([x for own, x in terms if own == wanted] for wanted in (1, -1))
        if len(added) == 2 and len(taken) == 1 and taken[0] in added and value.node and inner.node:
            signs = added[added[0] is taken[0]]
            if same(signs.shape, value.shape) and signs.dtype == value.dtype:
                return signs, taken[0], [inner.node, value.node]
    return None


def _origins(value: Value) -> Iterator[Value]:
    """The value, and then each that it is an elementwise function of."""
    for _ in range(_MOST_NODES):
        yield value
        live = {x for x in value.node.inputs if not x.constant} if value.node and isinstance(value.op, Map) else ()
        if len(live) != 1:
            return
        (value,) = live


def _nodes_between(source: Value, result: Value) -> list[Node] | None:
    """In an order that can run, if they are `Map`s of nothing but the source and constants."""
    nodes: list[Node] = []

    def visit(value: Value, depth: int) -> bool:
        if value is source or value.constant or value.node in nodes:
            return True
        if not value.node or not isinstance(value.op, Map) or max(depth, len(nodes)) > _MOST_NODES:
            return False
        found = all(visit(x, depth + 1) for x in value.node.inputs)
        nodes.append(value.node)
        return found

    return nodes if source.dtype.kind == "f" and visit(result, 0) else None


def _limit(source: Value, nodes: Sequence[Node]) -> float | None:
    """The largest power of two at which nothing overflows, and 1 can still be taken from the source exactly."""
    info = np.finfo(source.dtype)
    limit = 2.0 ** (info.nmant + 1)
    while limit >= LEAST_LIMIT and not _largest_magnitude(source, nodes, limit) < float(info.max) / 2:
        limit /= 2
    return limit if limit >= LEAST_LIMIT else None


def _largest_magnitude(source: Value, nodes: Sequence[Node], limit: float) -> float:
    """A bound on all that the nodes compute, or NaN if there is none."""
    known, everything = {source: limit}, [limit]
    for node in nodes:
        assert isinstance(node.op, Map)
        sizes: list[float] = []
        least: list[float] = []  # of a constant, for dividing by it
        for op, dtype, args, value in node.op.expr.instructions:
            operand = node.inputs[int(value)] if op == "operand" else None
            content = np.abs(operand.constant.array() * 1.0 if operand and operand.constant else float(value))
            least.append(float(np.min(content)) if op == "literal" or (operand and operand.constant) else 0)
            if not args:
                sizes.append(known.get(operand, float(np.max(content))) if operand else float(content))
            elif dtype == BOOL:
                sizes.append(1)
            elif op == "div" and least[args[1]] > 0:
                sizes.append(sizes[args[0]] / least[args[1]])
            else:
                sizes.append(_MAGNITUDES[op]([sizes[at] for at in args]) if op in _MAGNITUDES else math.nan)
        known[node.output] = sizes[-1]
        everything += sizes
    return float(np.max(everything))

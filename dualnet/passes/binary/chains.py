"""Finds the chain of nodes that makes each feature of a tensor a monotone function of an earlier tensor's.

Rounding to nearest keeps order, so a chain of arithmetic with constants is monotone as the graph computes it, and
not only on paper. A comparison at its end therefore equals a comparison of its source with one exact threshold.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dualnet.ir.expr import BOOL, Expr
from dualnet.ir.graph import Node, Shape, Value, evaluate
from dualnet.ops.elementwise import Map
from dualnet.ops.movement import Reshape, Transpose
from dualnet.ops.pooling import Pool
from dualnet.passes.binary.estimators import estimator
from dualnet.passes.binary.levels import levels, picks_maximum
from dualnet.passes.rewrite import Rewriter

_KEEP_ORDER = {"add", "min", "max", "sign", "floor", "ceil", "rint", "round_half"}
_SLOPES = {"sub": (1, -1), "neg": (-1,), "lt": (-1, 1), "le": (-1, 1)}


class Features(NamedTuple):
    """Where a tensor's features are: it is (outer, count, the rest) in C order, so a reshape does not move them."""

    outer: int
    length: int

    @classmethod
    def along(cls, shape: Shape, axis: int) -> Features:
        return cls(math.prod(shape[:axis]), shape[axis])

    def axis(self, shape: Shape) -> int | None:
        return next((axis for axis in range(len(shape)) if Features.along(shape, axis) == self), None)


@dataclass(frozen=True)
class Link:
    node: Node
    source: Value
    features: Features
    """Where the features are in the source."""
    slopes: np.ndarray | int = 1
    """For each feature, 1 if the result rises with the source, -1 if it falls, and 0 if it is constant."""
    skips: bool = False
    """It leads from a straight-through estimator's result to its signs, and counts as computing nothing."""
    limit: float | None = None
    """Its source is that estimator's, and must not be larger than this."""
    idle_reads: int = 0
    """How many of that source's readers only serve the estimator's gradient."""


def chain_to(b: Rewriter, x: Value, features: Features) -> list[Link]:
    """The links from `x` backwards. They hold one pooling at most, and no wide value that another node needs."""
    links: list[Link] = []
    idle_reads = 0
    while x.node and (b.uses[x] - idle_reads <= 1 or levels(x) is not None):
        found = _through_estimator(x, features) or list(filter(None, [_link(x.node, features)]))
        if not found or (isinstance(x.op, Pool) and pooling_in(links) is not None):
            break
        links += found
        x, features, idle_reads = links[-1].source, links[-1].features, links[-1].idle_reads
    return links


def _through_estimator(x: Value, features: Features) -> list[Link]:
    """The links to the source of the estimator whose result is `x`, if it is one."""
    if not x.node or not (found := estimator(x)) or levels(found.signs) is None:
        return []
    links = [Link(x.node, found.signs, features, skips=True)]
    while (last := links[-1].source) is not found.source:
        if not last.node or not (link := _link(last.node, features)):
            return []
        links.append(link)
    return [*links[:-1], replace(links[-1], limit=found.limit, idle_reads=found.idle_reads)]


def shortened(links: Sequence[Link]) -> list[Link]:
    """Without the earliest link, or if that belongs to an estimator, without all of that."""
    if links[-1].limit is None:
        return list(links[:-1])
    return list(links[: max(index for index, link in enumerate(links) if link.skips)])


def pooling_in(links: Sequence[Link]) -> int | None:
    return next((index for index, link in enumerate(links) if isinstance(link.node.op, Pool)), None)


def falls(links: Sequence[Link], count: int) -> np.ndarray:
    """For each feature, whether the chain's result falls as its source rises."""
    return np.broadcast_to(math.prod(link.slopes for link in links), count) < 0


class Function:
    """What a chain does to one element of each feature. Call it with an array whose last axis is the features."""

    def __init__(self, links: Sequence[Link]) -> None:
        nodes = (link.node for link in links[::-1] if isinstance(link.node.op, Map) and not link.skips)
        self._steps = [(node, _constants(node)) for node in nodes]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        for node, constants in self._steps:
            (x,) = evaluate(node.op, [x if constant is None else constant for constant in constants], node.outputs)
        return x


def _constants(node: Node) -> list[np.ndarray | None]:
    return [value.constant.array().ravel() if value.constant else None for value in node.inputs]


def _link(node: Node, features: Features) -> Link | None:
    op, result = node.op, node.output
    live = {value for value in node.inputs if not value.constant}
    if len(live) != 1:
        return None
    (source,) = live
    if isinstance(op, Reshape):
        return Link(node, source, features)
    if isinstance(op, Transpose) and (axis := features.axis(result.shape)) is not None:
        return Link(node, source, Features.along(source.shape, op.order[axis]))
    if result.rank == 4 and features == Features.along(result.shape, 1) and picks_maximum(result):
        return Link(node, source, features)
    if not isinstance(op, Map) or source.shape != result.shape:
        return None
    if not all(value is source or _is_per_feature(value, result.shape, features) for value in node.inputs):
        return None
    slopes = _slopes(op.expr, _constants(node))
    return None if slopes is None else Link(node, source, features, slopes)


def _is_per_feature(constant: Value, shape: Shape, features: Features) -> bool:
    axis, sizes = features.axis(shape), (1,) * (len(shape) - constant.rank) + constant.shape
    return constant.size == 1 or (axis is not None and constant.size == sizes[axis])


def _slopes(expr: Expr, constants: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """The direction of an expression of one operand and constants, or None unless it is surely monotone."""
    slopes: dict[int, np.ndarray] = {}
    fixed: dict[int, np.ndarray] = {}
    operands = [np.zeros(1) if constant is None else constant for constant in constants]
    for position, (op, dtype, args, value) in enumerate(expr.instructions):
        if op == "operand" and constants[int(value)] is None:
            slopes[position] = np.ones(1)
            continue
        if all(arg in fixed for arg in args):
            fixed[position] = Expr(expr.instructions[: position + 1]).evaluate(operands).astype(np.float64)
            continue
        numbers = [fixed[arg] for arg in args if arg in fixed]
        factors = _factors(op, expr.instructions[args[0]].dtype, dtype, [fixed.get(arg) for arg in args])
        # An infinite bound is how a one-sided clip is spelled; in arithmetic it could make NaN.
        usable = (~np.isnan(x) if op in ("min", "max", "lt", "le") else np.isfinite(x) for x in numbers)
        if factors is None or not all(mask.all() for mask in usable):
            return None
        parts = np.broadcast_arrays(*(slopes[a] * f for a, f in zip(args, factors, strict=False) if a in slopes))
        if (np.min(parts, 0) * np.max(parts, 0) < 0).any():
            return None
        slopes[position] = np.sign(sum(parts))
    return slopes.get(len(expr.instructions) - 1)


def _factors(
    op: str, source: np.dtype, result: np.dtype, fixed: Sequence[np.ndarray | None]
) -> Sequence[np.ndarray | int] | None:
    """The sign of an instruction's slope in each argument. `fixed` has the arguments that are constants."""
    if op == "cast":
        return (1,) if result.kind == "f" or source == BOOL else None
    if op == "where":
        return None if fixed[1] is None or fixed[2] is None else (np.sign(fixed[1] - fixed[2]),)
    if op == "not":
        return (-1,) if source == BOOL else None
    if source.kind != "f":  # integers wrap around
        return None
    if op == "mul" and fixed[0] is not None:
        return 0, np.sign(fixed[0])
    if op in ("mul", "div"):
        return None if fixed[1] is None or (op == "div" and not fixed[1].all()) else (np.sign(fixed[1]),)
    return (1, 1) if op in _KEEP_ORDER else _SLOPES.get(op)

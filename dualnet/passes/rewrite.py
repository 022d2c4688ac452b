"""Applies rewrite rules, so that no pass needs a graph walk of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from dualnet.errors import UnsupportedError
from dualnet.ir.graph import Graph, Node, Value
from dualnet.ir.sizes import same
from dualnet.limits import Limits
from dualnet.ops.builder import Builder
from dualnet.ops.elementwise import Map, copy_op
from dualnet.ops.movement import ViewOp

COMMUTATIVE = ("add", "mul", "min", "max")
MODERATE = 1e6
"""Constants this close to 1 can be inverted, multiplied and moved. Others may overflow, or vanish."""
_REWRITES_PER_NODE = 200


class Rewriter(Builder):
    """A builder that also knows how the graph reads each value."""

    def __init__(self, graph: Graph, limits: Limits) -> None:
        super().__init__(limits)
        self.uses, self._remarks = graph.uses(), graph.remarks
        self.pending = graph.nodes[::-1]
        self.kept: list[Node] = []
        self.replaced: dict[Value, Value] = {}

    def current(self, value: Value) -> Value:
        while value in self.replaced:
            value = self.replaced[value]
        return value

    def readers(self, value: Value) -> list[Node]:
        """The other nodes that read the value. This searches the whole graph, where `uses` only counts."""
        live = (node for node in self.kept + self.pending[::-1] if any(self.uses[x] for x in node.outputs))
        return [node for node in live if value in map(self.current, node.inputs)]

    def remark(self, node: Node, predicate: str) -> None:
        """Have `explain` say this of the node."""
        self._remarks.append(f"{node.name!r} {predicate}")


Rule = Callable[[Rewriter, Node], Value | list[Value] | None]
"""Returns what replaces the node's outputs, or None to leave it. The nodes before it are already rewritten."""


def rewrite(graph: Graph, rules: Sequence[Rule], limits: Limits) -> None:
    """Offer each node to the rules in turn, and then each node that a rule made."""
    b = Rewriter(graph, limits)
    pending, kept, replaced, current = b.pending, b.kept, b.replaced, b.current
    most_replaced = _REWRITES_PER_NODE * (len(pending) + 100)

    while pending:
        node = pending.pop()
        before = node.inputs
        if replaced:
            node.inputs = tuple([current(value) for value in before])
        b.sources = node.sources
        became_constant = node.inputs != before and all(value.constant for value in node.inputs)
        for rule in [_fold] if became_constant else rules:
            if b.nodes:
                b.nodes = []
            if (result := rule(b, node)) is not None:
                results = _stored_like(b, node, result if isinstance(result, list) else [result])
                replaced.update(zip(node.outputs, results, strict=True))
                if len(replaced) > most_replaced:  # two rules undo each other
                    where = f"{node.op.label} {node.name!r}"
                    raise UnsupportedError(f"optimising does not settle at {where}; optimize=False avoids that")
                pending += reversed(_splice(b, node, results))
                break
        else:
            kept.append(node)
    graph.nodes, graph.outputs = kept, [current(value) for value in graph.outputs]
    if replaced:
        graph.trim()


def _fold(b: Rewriter, node: Node) -> list[Value]:
    """As tracing would have, had it known the inputs."""
    return b.add_many(node.op, *node.inputs)


def _stored_like(b: Rewriter, node: Node, results: list[Value]) -> list[Value]:
    """A rule may give float32 where the node stored halves, or the reverse, but the readers' types are settled."""
    pairs = zip(node.outputs, results, strict=True)
    return [new if new.dtype == old.dtype else b.add(copy_op(old.dtype), new) for old, new in pairs]


def _splice(b: Rewriter, node: Node, results: list[Value]) -> list[Node]:
    """Move the node's readers and names to the results, and return the new nodes that they need."""
    patch = Graph([], b.nodes, results)
    patch.trim()
    for old, new in zip(node.outputs, results, strict=True):
        b.uses[new] += b.uses.pop(old, 0)
        if new.node and not new.name:
            new.name = old.name
    b.uses.update(value for made in patch.nodes for value in made.inputs)

    absorbed, dead = [], [node]
    while dead:
        gone = dead.pop()
        if gone is node or not isinstance(gone.op, ViewOp):
            absorbed.append(gone)
        for value in gone.inputs:
            b.uses[value] -= 1
            if value.node and not any(b.uses[output] for output in value.node.outputs):
                dead.append(value.node)
    if all(made.sources == node.sources for made in patch.nodes):  # else the rule has named each node itself
        sources = sources_of(reversed(absorbed))
        for made in patch.nodes:
            made.sources = sources
    return patch.nodes


def sources_of(nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(source for node in nodes for source in node.sources))


def scalar_op(value: Value) -> str | None:
    """The name of the one scalar op that made the value, if that is what made it."""
    return value.node.op.expr.single_op if value.node and isinstance(value.node.op, Map) else None


def operands(value: Value, op: str) -> tuple[Value, ...] | None:
    """The operands of the value's producer, if that is the scalar op `op`."""
    return value.node.inputs if value.node and scalar_op(value) == op else None


def with_constant(value: Value, op: str) -> tuple[Value, Value] | None:
    """`(x, c)` if the value is `x op c` for a constant `c`, or `c op x` where the order does not matter."""
    pair = operands(value, op)
    if pair and pair[1].constant:
        return pair[0], pair[1]
    return (pair[1], pair[0]) if pair and pair[0].constant and op in COMMUTATIVE else None


def with_factor(value: Value) -> tuple[Value, float] | None:
    """`(x, f)` if the value is `x` times a moderate number `f`, whether spelled as a product or as a quotient."""
    for name in ("mul", "div"):
        if (pair := with_constant(value, name)) and same(pair[0].shape, value.shape) and (amount := number(pair[1])):
            return (pair[0], amount if name == "mul" else 1 / amount) if 1 / MODERATE < abs(amount) < MODERATE else None
    return None


def number(value: Value) -> float | None:
    """The content of a constant of one element."""
    return np.asarray(value.constant.array()).item() if value.constant and value.size == 1 else None

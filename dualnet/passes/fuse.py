"""Merges neighbouring `Map`s into one, and hands that to the op before it as an epilogue."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from dualnet.ir.expr import Tape, Term
from dualnet.ir.graph import Graph, Node, Value
from dualnet.ir.sizes import same
from dualnet.ops.elementwise import Fused, Map
from dualnet.ops.integer import IntegerLayer
from dualnet.passes.integers import requantized_sums
from dualnet.passes.rewrite import number, sources_of

_MAX_INSTRUCTIONS = 96
_MAX_OPERANDS = 8


@dataclass(eq=False)
class _Group:
    """Maps of one shape whose results, but for the last, are read only within the group."""

    result: Value
    maps: list[Node] = field(default_factory=list)  # last first
    operands: set[Value] = field(default_factory=set)
    instructions: int = 0
    core: Node | None = None

    def admit(self, node: Node, op: Map) -> bool:
        operands = self.operands - {node.output} | {x for x in node.inputs if number(x) is None}
        instructions = self.instructions + len(op.expr.instructions)
        if self.maps and (len(operands) > _MAX_OPERANDS or instructions > _MAX_INSTRUCTIONS):
            return False
        self.maps.append(node)
        self.operands, self.instructions = operands, instructions
        return True


def fuse(graph: Graph, takes_epilogue: Callable[[Node], bool]) -> None:
    stored = [*graph.outputs, *requantized_sums(graph)]
    readers: dict[Value, set[_Group | None]] = defaultdict(set, {value: {None} for value in stored})
    groups: dict[Node, _Group] = {}
    for node in reversed(graph.nodes):
        destinations = readers[node.output]
        group = next(iter(destinations)) if len(destinations) == len(node.outputs) == 1 else None
        if group and not same(group.result.shape, node.output.shape):
            group = None
        if isinstance(node.op, Map):
            if not (group and group.admit(node, node.op)):
                group = _Group(node.output)
                group.admit(node, node.op)
            groups[node] = group
        elif group and not group.core and _may_end_in(node, group.result) and takes_epilogue(node):
            group.core, groups[node] = node, group
        for value in node.inputs:
            readers[value].add(group if isinstance(node.op, Map) else None)
    graph.nodes = [
        _merge(groups[node]) if node in groups else node
        for node in graph.nodes
        if node not in groups or node is groups[node].maps[0]
    ]


def _may_end_in(core: Node, result: Value) -> bool:
    return result.dtype.kind == "f" or isinstance(core.op, IntegerLayer)


def _merge(group: _Group) -> Node:
    """One node for the whole group, with scalar constants as literals. It keeps the group's result."""
    tape, core, maps = Tape(), group.core, group.maps[::-1]
    operands = [core.output] if core else []
    terms: dict[Value, Term] = {value: tape.operand(0, value.dtype) for value in operands}

    def term(value: Value) -> Term:
        if value not in terms:
            if value.rank <= live_rank and (literal := number(value)) is not None:
                return tape.literal(literal, value.dtype)
            terms[value] = tape.operand(len(operands), value.dtype)
            operands.append(value)
        return terms[value]

    for node in maps:
        assert isinstance(node.op, Map)
        live_rank = max(value.rank for value in node.inputs if not value.constant)  # a scalar may add axes
        terms[node.output] = tape.inline(node.op.expr, [term(value) for value in node.inputs])
    op = Map(tape.finish(terms[group.result]), group.result.dtype)
    if core:
        fused = Fused(core.op, len(core.inputs), op)
        merged = Node(fused, (*core.inputs, *operands[1:]), (group.result,), sources_of([core, *maps]))
    else:
        merged = Node(op, tuple(operands), (group.result,), sources_of(maps))
    group.result.node = merged
    return merged

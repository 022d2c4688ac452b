"""A graph put away in a form that Python's garbage collector need not walk.

A network keeps many plans, each with the graph that was traced for it, which only a cross-check reads again. Tuples of
numbers and strings are not tracked, whereas nodes and values would lengthen every full collection of the process.
"""

from __future__ import annotations

from collections.abc import Iterable

from dualnet.ir.graph import Graph, Node, Value


class Snapshot:
    def __init__(self, graph: Graph) -> None:
        variables = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
        places = {value: place for place, value in enumerate(variables)}

        def locate(values: Iterable[Value]) -> tuple[int, ...]:
            return tuple([places.setdefault(value, len(places)) for value in values])

        self._variables = [(value.shape, value.dtype, value.name) for value in variables]
        self._ops = [node.op for node in graph.nodes]
        self._links = [(locate(node.inputs), locate(node.outputs), node.sources) for node in graph.nodes]
        self._inputs, self._outputs = locate(graph.inputs), locate(graph.outputs)
        self._constants = list(places)[len(variables) :]

    def restore(self) -> Graph:
        values = [Value(shape, dtype, name=name) for shape, dtype, name in self._variables] + self._constants
        nodes = []
        for op, (inputs, outputs, sources) in zip(self._ops, self._links, strict=True):
            nodes.append(Node(op, tuple(values[i] for i in inputs), tuple(values[i] for i in outputs), sources))
            for value in nodes[-1].outputs:
                value.node = nodes[-1]
        return Graph([values[i] for i in self._inputs], nodes, [values[i] for i in self._outputs])

"""A graph of free sizes, as it is in one request."""

from __future__ import annotations

from dualnet.ir.graph import Graph, Node, Value
from dualnet.ir.sizes import Binding


class Resolver:
    """It gives each node and value one twin, so that graphs which share them go on doing so."""

    def __init__(self, binding: Binding) -> None:
        self._resolve = binding.resolve
        self._values: dict[Value, Value] = {}
        self._nodes: dict[Node, Node] = {}

    def value(self, value: Value) -> Value:
        if value.constant is None and value not in self._values:
            self._values[value] = Value(self._resolve(value.shape), value.dtype, name=value.name)
        return self._values.get(value, value)

    def node(self, node: Node) -> Node:
        if node not in self._nodes:
            inputs, outputs = (tuple(map(self.value, side)) for side in (node.inputs, node.outputs))
            self._nodes[node] = Node(self._resolve(node.op), inputs, outputs, node.sources)
            for value in outputs:
                value.node = self._nodes[node]
        return self._nodes[node]

    def graph(self, graph: Graph) -> Graph:
        inputs, outputs = (list(map(self.value, side)) for side in (graph.inputs, graph.outputs))
        return Graph(inputs, list(map(self.node, graph.nodes)), outputs)

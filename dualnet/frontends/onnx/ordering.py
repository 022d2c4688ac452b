"""Finds the nodes that a graph's outputs need, in an order in which they can run."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from dualnet.errors import ModelError
from dualnet.frontends.onnx import proto


def in_running_order(nodes: Sequence[proto.Node], results: Iterable[str], given: Container[str]) -> list[proto.Node]:
    """Keeps the file's order wherever that can run. `given` are the graph's own inputs and initializers."""
    makers: dict[str, proto.Node] = {}
    for node in nodes:
        for name in filter(None, node.outputs):
            if name in makers or name in given:
                raise ModelError(f"{node.op_type} {node.label!r} defines {name!r}, which is defined already")
            makers[name] = node

    sources: dict[proto.Node, list[proto.Node]] = {}
    pending = [makers[name] for name in results if name in makers]
    while pending:
        if (node := pending.pop()) not in sources:
            sources[node] = [makers[name] for name in node.reads() if name in makers]
            pending += sources[node]

    ordered: dict[proto.Node, None] = {}
    entered: set[proto.Node] = set()
    pending = [node for node in reversed(nodes) if node in sources]
    while pending:
        node = pending[-1]
        waiting = [source for source in sources[node] if source not in ordered]
        if not waiting:
            ordered[pending.pop()] = None
        elif node in entered:
            raise ModelError(f"the graph has a cycle through {node.op_type} {node.label!r}")
        else:
            entered.add(node)
            pending += waiting
    return list(ordered)

"""Cheapens the constant factors in an activation, such as the `/ 6` of a hard swish and a learnt scale after it."""

from __future__ import annotations

from collections.abc import Collection

from dualnet.ir.expr import F32
from dualnet.ir.graph import Graph, Node, Value
from dualnet.ops.convolution import Conv
from dualnet.ops.elementwise import Map
from dualnet.ops.matmul import MatMul
from dualnet.passes.rewrite import Rewriter, with_constant, with_factor
from dualnet.passes.ties import layers_before_jumps


def rounded_anyway(graph: Graph) -> set[Node]:
    """The `Map`s that work on a layer's sums, and whose last bit therefore means nothing."""
    delicate = set(layers_before_jumps(graph))
    found: set[Node] = set()
    for node in graph.nodes:
        layers = (x.node for x in node.inputs if x.node and x.node not in delicate)
        if isinstance(node.op, Map) and any(n in found or isinstance(n.op, Conv | MatMul) for n in layers):
            found.add(node)
    return found


def merge_factors(inexact: Collection[Node], b: Rewriter, node: Node) -> Value | None:
    """A division takes several times as long as a product."""
    if node not in inexact or node.output.dtype != F32 or not (scaled := with_factor(node.output)):
        return None
    x, factor = scaled
    if b.uses[x] == 1 and (earlier := with_factor(x)):
        return b.map("mul", earlier[0], earlier[1] * factor)
    return b.map("mul", x, factor) if with_constant(node.output, "div") else None

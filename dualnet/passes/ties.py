"""Finds the layers whose exact results matter, because a sign, a comparison or a rounding follows."""

from __future__ import annotations

from dataclasses import replace

from dualnet.ir.graph import Graph, Node, Value
from dualnet.ops.attention import Attention
from dualnet.ops.binary import PackBits
from dualnet.ops.blocks import BlockMatMul
from dualnet.ops.convolution import Conv, ConvTranspose
from dualnet.ops.elementwise import Map
from dualnet.ops.matmul import MatMul


def jumps(op: Map) -> bool:
    """Whether the smallest change in a float operand can change the result by a lot."""
    steps = op.expr.instructions
    return any(
        steps[step.args[0]].dtype.kind == "f"
        and (step.dtype.kind != "f" or step.op in ("sign", "floor", "ceil", "rint"))
        for step in steps
        if step.args
    )


def layers_before_jumps(graph: Graph) -> list[Node]:
    delicate: set[Value] = set()
    layers = []
    for node in reversed(graph.nodes):
        reached = not delicate.isdisjoint(node.outputs)
        if isinstance(node.op, Conv | ConvTranspose | MatMul | BlockMatMul | Attention):
            layers += [node] * reached
        elif reached or isinstance(node.op, PackBits) or (isinstance(node.op, Map) and jumps(node.op)):
            delicate.update(node.inputs)
    return layers


def forbid_winograd_before_jumps(graph: Graph) -> None:
    for node in layers_before_jumps(graph):
        if isinstance(node.op, Conv):
            node.op = replace(node.op, direct=True)

"""Lets products and gathers read weights in blocks as the file has them, where the model dequantises them first."""

from __future__ import annotations

from dualnet.ir.graph import Node, Value
from dualnet.ops.blocks import BlockGather, BlockMatMul, DequantizeBlocks
from dualnet.ops.matmul import MatMul
from dualnet.ops.movement import Gather, Transpose
from dualnet.passes.rewrite import Rewriter


def keep_blocks_packed(b: Rewriter, node: Node) -> Value | None:
    """The blocks must lie along the axis that a product sums, or across the one that is gathered."""
    if isinstance(node.op, MatMul) and (found := _in_blocks(b, node.inputs[1], 0)):
        form, matrix = found
        return b.add(BlockMatMul(form.bits, form.block, form.depth), node.inputs[0], *matrix)
    if isinstance(node.op, Gather) and (found := _in_blocks(b, node.inputs[0], 1 - node.op.axis)):
        (form, matrix), indices = found, node.inputs[1]
        rows = b.add(BlockGather(form.bits, form.block, form.depth), indices, *matrix)
        return b.transpose(rows, (indices.rank, *range(indices.rank))) if node.op.axis else rows
    return None


def _in_blocks(b: Rewriter, weights: Value, axis: int) -> tuple[DequantizeBlocks, list[Value]] | None:
    """The op and the operands that gave a constant, if that is a matrix whose blocks lie along the axis."""
    constant = weights.constant
    while constant and constant.origin:
        op, parents = constant.origin
        if isinstance(op, DequantizeBlocks) and axis == 1:
            return op, [b.constant(parent) for parent in parents]
        if op != Transpose((1, 0)):
            break
        constant, axis = parents[0], 1 - axis
    return None

"""Moves reshapes to where they cost nothing. Exporters merge the batch with heads or positions, and part them again."""

from __future__ import annotations

import math

from dualnet.ir.graph import Node, Value
from dualnet.ir.sizes import same
from dualnet.ops.matmul import MatMul
from dualnet.ops.movement import Reshape, Transpose
from dualnet.passes.rewrite import Rewriter, with_constant


def split_before_transpose(b: Rewriter, node: Node) -> Value | None:
    """A reshape that only splits axes moves in front of a transpose, where it cancels a merge that needs a copy."""
    moved = node.inputs[0]
    if not isinstance(node.op, Reshape) or not moved.node or not isinstance(transpose := moved.op, Transpose):
        return None
    (merged,) = moved.node.inputs
    if not isinstance(merged.op, Reshape) or node.output.rank <= moved.rank or not moved.size:
        return None
    pieces: list[list[int]] = []  # the result's axes that each of the transpose's is split into
    axes = list(range(node.output.rank))
    for size in moved.shape:
        pieces.append([])
        while not same(math.prod(node.output.shape[axis] for axis in pieces[-1]), size):
            if not axes:
                return None
            pieces[-1].append(axes.pop(0))
    order = [axis for source in transpose.inverse for axis in pieces[source]] + axes
    split = b.reshape(merged, [node.output.shape[axis] for axis in order])
    return b.transpose(split, Transpose(tuple(order)).inverse)


def keep_rows_apart(b: Rewriter, node: Node) -> Value | None:
    """`reshape(reshape(x) @ weights + bias)` multiplies in the result's shape, so that what follows can fuse."""
    flat = node.inputs[0]
    if not isinstance(node.op, Reshape) or flat.rank != 2 or node.output.rank <= 2 or b.uses[flat] != 1:
        return None
    product, *bias = with_constant(flat, "add") or (flat,)
    if not product.node or product.op != MatMul() or b.uses[product] != 1 or not same(product.shape, flat.shape):
        return None
    x, weights = product.node.inputs
    if (
        not isinstance(x.op, Reshape)
        or not same(node.output.shape[-1], flat.shape[1])
        or any(c.size != c.shape[-1] for c in bias if c.rank)
    ):
        return None
    product = b.add(MatMul(), b.reshape(x, (*node.output.shape[:-1], x.shape[1])), weights)
    return b.map("add", product, *bias) if bias else product

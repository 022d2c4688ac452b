"""Moves a slice up in front of the work that made its input, so that rows which nobody reads are never computed.

A classifier that reads only a transformer's first token is one case, and a generator that reads the last
token's logits another.
"""

from __future__ import annotations

from dualnet.ir.graph import Node, Value
from dualnet.ir.sizes import same, typical
from dualnet.ops.blocks import BlockMatMul
from dualnet.ops.elementwise import Map
from dualnet.ops.matmul import MatMul
from dualnet.ops.movement import Slice
from dualnet.ops.reduction import Normalize, Softmax
from dualnet.passes.rewrite import Rewriter


def slice_early(b: Rewriter, node: Node) -> Value | None:
    cut, whole = node.op, node.inputs[0]
    if not isinstance(cut, Slice) or not whole.node or b.uses[whole] != 1:
        return None
    if 2 * typical(node.output.size) > typical(whole.size):
        return None
    op, inputs = whole.node.op, whole.node.inputs

    def keeps(axis: int) -> bool:
        return same((cut.starts[axis], cut.steps[axis], cut.shape[axis]), (0, 1, whole.shape[axis]))

    def part(x: Value, but: int | None = None) -> Value:
        """The same slice of an operand, which may broadcast. The axis `but`, counted from the end, stays whole."""
        cuts = [
            (0, x.shape[i], 1) if i == but or x.shape[i] == 1 else (cut.starts[i], cut.shape[i], cut.steps[i])
            for i in range(-x.rank, 0)
        ]
        return b.crop(x, *zip(*cuts, strict=True)) if cuts else x

    if isinstance(op, Map) or (isinstance(op, Normalize | Softmax) and keeps(op.axis)):
        return b.add(op, *map(part, inputs))
    if isinstance(op, MatMul | BlockMatMul) and keeps(-1) and inputs[1].rank == 2:
        return b.add(op, part(inputs[0], but=-1), *inputs[1:])
    return None

"""`BlockGather`, from the panels that a product with the same weights reads."""

from __future__ import annotations

from collections.abc import Iterator

from dualnet.backend.blocks import has_constant_matrix
from dualnet.ir.graph import Node
from dualnet.ops.blocks import BlockGather
from dualnet.ops.movement import out_of_range
from dualnet.schedule import Task
from dualnet.support.integers import ceil_div
from dualnet_opencl.codegen.launch import Launch
from dualnet_opencl.device.target import Target
from dualnet_opencl.kernels.blocks import describe_blocks
from dualnet_opencl.kernels.registry import Variant, family


@family(BlockGather)
def offer(node: Node, target: Target) -> Iterator[Variant]:
    assert isinstance(node.op, BlockGather)
    if has_constant_matrix(node):
        yield Variant(name=f"gather_blocks_{node.op.bits}bit", emit=_emit)


def _emit(task: Task, target: Target) -> Iterator[Launch]:
    op, (indices, codes, *_) = task.node.op, task.node.inputs
    assert isinstance(op, BlockGather)
    launch, vectors = Launch("blocks_gather", target, stable_alignment=False), ceil_div(op.depth, 4)
    describe_blocks(launch, task.node, 1)
    launch.read("indices", task.inputs[0], [range(indices.rank)])
    launch.write("output", task.outputs[0], [range(indices.rank), [indices.rank]], 4)
    launch.define(LENIENT=op.lenient)
    launch.sizes(choices=codes.shape[0])
    launch.divisors(vectors=vectors)
    if not op.lenient:
        launch.may_fail(out_of_range(codes.shape[0]))
    yield launch.over(indices.size * vectors)

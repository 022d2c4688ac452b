"""`GatherWeights`, from the packing that the matrix product reads."""

from __future__ import annotations

from collections.abc import Iterator

from dualnet.ir.graph import Node
from dualnet.ops.movement import out_of_range
from dualnet.ops.tied import GatherWeights
from dualnet.schedule import Task
from dualnet_opencl.codegen.launch import Launch
from dualnet_opencl.device.target import Target
from dualnet_opencl.kernels.products import Extent, chunk_of, pack_columns
from dualnet_opencl.kernels.registry import Variant, family


@family(GatherWeights)
def offer(node: Node, target: Target) -> Iterator[Variant]:
    if node.inputs[0].constant:
        yield Variant(name="gather_weights", emit=_emit)


def _emit(task: Task, target: Target) -> Iterator[Launch]:
    op, (weights, indices), output = task.node.op, task.node.inputs, task.node.output
    assert isinstance(op, GatherWeights) and weights.constant is not None
    (depth, columns), chunk = weights.shape, chunk_of(weights, target)
    matrix = pack_columns(weights.constant, "matrix", Extent(1, 1, columns, depth), chunk, lambda array: array.T[None])
    launch = Launch("gather_weights", target, stable_alignment=False)
    launch.define(AXIS=op.axis, CHUNK=chunk)
    launch.read("right", *matrix)
    launch.read("indices", task.inputs[1], [range(indices.rank)])
    launch.write("output", task.outputs[0], [range(indices.rank), [indices.rank]])
    launch.sizes(choices=weights.shape[op.axis])
    launch.divisors(length=output.shape[-1])
    launch.may_fail(out_of_range(weights.shape[op.axis]))
    yield launch.over(output.size)

"""`Tally` and `Positions`, with a work-group for each block of the mask."""

from __future__ import annotations

from collections.abc import Iterator

from dualnet.ir.graph import Node
from dualnet.ops.selection import BLOCK, Positions, Tally
from dualnet.schedule import Task
from dualnet.support.integers import ceil_div
from dualnet_opencl.codegen.launch import Launch
from dualnet_opencl.device.target import Target
from dualnet_opencl.kernels.registry import Variant, family


@family(Tally, Positions)
def offer(node: Node, target: Target) -> Iterator[Variant]:
    yield Variant(name="tally" if isinstance(node.op, Tally) else "positions", emit=_emit)


def _emit(task: Task, target: Target) -> Iterator[Launch]:
    (mask, *ends), (output,), size = task.inputs, task.outputs, task.node.inputs[0].size
    launch = Launch("positions" if ends else "tally", target, stable_alignment=False)
    launch.define(BLOCK=BLOCK)
    launch.read("mask", mask, [range(len(mask.shape))])
    launch.write("output", output, [[axis] for axis in range(len(output.shape))])
    launch.sizes(size=size)
    if ends:
        inner_axes = range(len(mask.shape) - 1, 0, -1)
        launch.read("ends", ends[0], [[0]])
        launch.sizes(count=output.shape[1])
        launch.divisors(**{f"size{axis}": mask.shape[axis] for axis in inner_axes})
        launch.define(EACH_INNER_AXIS=" ".join(f"AXIS({axis}, n.size{axis})" for axis in inner_axes))
    yield launch.over_groups(ceil_div(size, BLOCK), target.group)

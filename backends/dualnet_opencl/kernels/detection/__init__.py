"""Pooling over regions. It may use `codegen` and `windows`."""

from __future__ import annotations

from collections.abc import Iterator

from dualnet.ir.graph import Node
from dualnet.ops.elementwise import unfuse
from dualnet.ops.regions import PoolBins
from dualnet.schedule import Task
from dualnet_opencl.codegen.launch import Launch
from dualnet_opencl.codegen.tensors import PIXELS, Result
from dualnet_opencl.device.target import Target
from dualnet_opencl.kernels.registry import Variant, family
from dualnet_opencl.kernels.windows import over_pixels


@family(PoolBins, fuses=True)
def offer_pool_bins(node: Node, target: Target) -> Iterator[Variant]:
    yield Variant(name="pool_bins", emit=_pool_bins)


def _pool_bins(task: Task, target: Target) -> Iterator[Launch]:
    op, (x, images, rows, columns, *_), shape = unfuse(task.node)[0], task.inputs, task.outputs[0].shape
    assert isinstance(op, PoolBins)
    lanes = 1 if op.position_sensitive else 4  # its features are not neighbours in the input
    launch = Launch("pool_bins", target, stable_alignment=False)
    launch.computes_in(x.dtype, lanes)
    launch.define(POSITION_SENSITIVE=op.position_sensitive)
    launch.read("input", x, PIXELS, lanes)
    launch.read("images", images, [[0]])
    launch.read("rows", rows, [[0], [1], [2]])
    launch.read("columns", columns, [[0], [1], [2]])
    launch.result(Result.of(task), PIXELS, lanes)
    launch.sizes(batch=x.shape[0], height=x.shape[2], width=x.shape[3])
    yield over_pixels(launch, shape, lanes)

"""Any function of one byte."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from dualnet.backend.strides import Arrangement
from dualnet.ir.graph import Node
from dualnet.ops.quantization import U8, Lookup
from dualnet.schedule import Task
from dualnet.support.integers import ceil_div
from dualnet_opencl.codegen.launch import Launch
from dualnet_opencl.codegen.tensors import walking_order
from dualnet_opencl.device.target import Target
from dualnet_opencl.kernels.registry import Variant, family


@family(Lookup)
def offer(node: Node, target: Target) -> Iterator[Variant]:
    yield Variant(name="lookup", reads=[None, Arrangement.dense(1)], emit=_emit)


def _emit(task: Task, target: Target) -> Iterator[Launch]:
    codes, table, output = (replace(view, dtype=U8) for view in (*task.inputs, *task.outputs))
    order = walking_order(output)
    outer, inner = order[:-1], order[-1:]
    vectors = ceil_div(math.prod(output.shape[axis] for axis in inner), 4)
    launch = Launch("lookup", target, stable_alignment=False)
    launch.read("input", codes, [outer, inner], 4)
    launch.pointer("table", table)
    launch.write("output", output, [outer, inner], 4)
    launch.divisors(vectors=vectors)
    yield launch.over(math.prod(output.shape[axis] for axis in outer) * vectors)

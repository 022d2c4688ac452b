"""`Gather`, as copies of whole slices."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from dualnet.backend.strides import Arrangement
from dualnet.ir.graph import Node
from dualnet.ops.movement import Gather, out_of_range
from dualnet.schedule import Task
from dualnet_cpu.codegen.native import outer_loop
from dualnet_cpu.codegen.primitives import copy, load, load_int32, read
from dualnet_cpu.kernels.common.families import family
from dualnet_cpu.kernels.common.launch import CpuKernel, Launch, Machine, job_count


class _Gather(NamedTuple):
    data: Any
    indices: Any
    output: Any
    index_bytes: int
    index_count: int
    size: int
    slice_bytes: int
    slices: int
    jobs: int


@outer_loop
def gather_job(arguments: int, job: int, scratch: int) -> int:
    g = read(_Gather, arguments)
    first = g.slices * job // g.jobs
    outer, position = first // g.index_count, first % g.index_count
    for number in range(first, g.slices * (job + 1) // g.jobs):
        index = load(g.indices + 8 * position) if g.index_bytes == 8 else load_int32(g.indices + 4 * position)
        if not -g.size <= index < g.size:
            return 1
        source = g.data + (outer * g.size + (index + g.size if index < 0 else index)) * g.slice_bytes
        if g.slice_bytes == 4:  # a known size is one move instead of a call
            copy(g.output + 4 * number, source, 4)
        else:
            copy(g.output + number * g.slice_bytes, source, g.slice_bytes)
        position += 1
        if position == g.index_count:
            outer, position = outer + 1, 0
    return 0


@family(Gather)
def gather(node: Node, machine: Machine) -> Iterator[CpuKernel]:
    assert isinstance(node.op, Gather)
    (data, indices), axis = node.inputs, node.op.axis
    size, slice_bytes = data.shape[axis], math.prod(data.shape[axis + 1 :]) * data.dtype.itemsize
    slices = math.prod(data.shape[:axis]) * indices.size

    def launches(task: Task) -> list[Launch]:
        jobs = job_count(machine, slices * (6 + slice_bytes / 8), slices)
        source, picks, target = *task.inputs, *task.outputs
        record = _Gather(source, picks, target, indices.dtype.itemsize, indices.size, size, slice_bytes, slices, jobs)
        return [Launch(gather_job, record, jobs, error=partial(out_of_range, size))]

    if indices.dtype.itemsize >= 4 and data.dtype == node.output.dtype:
        dense = [Arrangement.dense(value.rank) for value in (data, indices, node.output)]
        yield CpuKernel(name="gather", reads=dense[:2], writes=dense[2:], launches=launches)

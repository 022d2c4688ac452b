"""`Extremes`, the range in which a tensor is quantised as the network runs: one pass, on all threads."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from dualnet.backend.strides import order_of
from dualnet.ir.expr import F32
from dualnet.ir.graph import Node
from dualnet.ops.quantization import Extremes
from dualnet.schedule import Task
from dualnet_cpu.codegen.emitter import Emitter
from dualnet_cpu.codegen.expressions import maximum, minimum
from dualnet_cpu.codegen.native import routine
from dualnet_cpu.codegen.vectors import Vec
from dualnet_cpu.host.allocation import CACHE_LINE
from dualnet_cpu.kernels.common.families import family
from dualnet_cpu.kernels.common.launch import CpuKernel, Launch, Machine
from dualnet_cpu.kernels.common.sink import Form, loops, make_sink, runs
from dualnet_cpu.kernels.common.sweep import block_of, sweep

_CHAINS = 2
_PARTS_A_THREAD = 2


class _Parts(NamedTuple):
    sink: Any
    columns: int
    size: int
    total: int
    found: Any
    """A cache line for each part, with its least and its greatest."""
    least: Any
    greatest: Any


@routine
def extremes_of_parts(e: Emitter, form: Form) -> None:
    block, lanes = block_of(e), _CHAINS * e.target.lanes(F32)
    parts = e.read(_Parts, block.arguments)
    for part in e.range(block.first_row, block.stop_row):
        first, stop = parts.size * part // parts.total, parts.size * (part + 1) // parts.total
        low, high, sizes = (e.variable(e.constant(0, F32, lanes)) for _ in range(3))

        first_row, stop_row = first // parts.columns, (stop + parts.columns - 1) // parts.columns
        for top, before, rows in runs(e, form, parts.sink, first_row, stop_row - first_row):
            for row in e.range(0, rows):
                start = (first_row + before + row) * parts.columns
                for column, mask in e.vectors(e.max(first - start, 0), e.min(stop - start, parts.columns), lanes):
                    x = top.down(row).load(0, column, lanes, mask)
                    low.value, high.value = e.min(low.value, x), e.max(high.value, x)
                    sizes.value += x.apply("fabs")  # NaN only if an element is
        total = sizes.value.fold(Vec.__add__)
        for index, (found, combine) in enumerate(((low, e.min), (high, e.max))):
            result = e.select(total.ne(total), total, found.value.fold(combine))
            e.store(parts.found + part * CACHE_LINE + 4 * index, result)


@routine
def join_extremes(e: Emitter) -> None:
    parts = e.read(_Parts, block_of(e).arguments)
    for index, (place, combine) in enumerate(((parts.least, minimum), (parts.greatest, maximum))):
        result = e.variable(e.constant(0, F32))
        for part in e.range(0, parts.total):
            result.value = combine(result.value, e.load(parts.found + part * CACHE_LINE + 4 * index, F32))
        e.store(place, result.value)


@family(Extremes)
def extremes(node: Node, machine: Machine) -> Iterator[CpuKernel]:
    count = _PARTS_A_THREAD * machine.threads

    def launches(task: Task) -> list[Launch]:
        (x,) = task.inputs
        *rows, columns = loops([x], order_of(x.strides)) or [(1, (0,))]
        sink, size = make_sink([x], None, 0, rows, columns), math.prod(x.shape)
        parts = _Parts(sink.words, sink.columns, size, count, task.scratch[0], *task.outputs)
        return [
            sweep(machine, extremes_of_parts.address(sink.form), parts, count, 1, size / machine.target.lanes(F32) * 2),
            sweep(machine, join_extremes.address(), parts, 1, 1, 1),
        ]

    if node.inputs[0].dtype == F32:
        yield CpuKernel(name="extremes", scratch=[count * CACHE_LINE], launches=launches)

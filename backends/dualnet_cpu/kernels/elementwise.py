"""`Map`, which also serves as the copy between layouts."""

from __future__ import annotations

from collections.abc import Iterator

from dualnet.backend.strides import order_of
from dualnet.ir.graph import Node
from dualnet.ir.sizes import deferred, typical
from dualnet.ops.elementwise import Map
from dualnet.schedule import Task
from dualnet.support.integers import ceil_div
from dualnet_cpu.codegen.emitter import Emitter
from dualnet_cpu.codegen.native import routine
from dualnet_cpu.kernels.common.families import family
from dualnet_cpu.kernels.common.launch import CpuKernel, Launch, Machine
from dualnet_cpu.kernels.common.sink import Form, Loop, loops, make_sink, runs
from dualnet_cpu.kernels.common.sweep import block_of, sweep
from dualnet_cpu.kernels.common.transposing import transposition

_STRIDED_BAND = 32  # so many columns at a time, while the cache lines that they stride over last for the next rows


@routine
def map_block(e: Emitter, form: Form) -> None:
    block, lanes = block_of(e), e.target.vector_bytes // 4
    band = _STRIDED_BAND if any(access.columns == "strided" for access in form.tensors) else 1 << 62
    for top, _, rows in runs(e, form, block.arguments, block.first_row, block.stop_row - block.first_row):
        for start in e.range(block.first_column, block.stop_column, band):
            for row in e.range(0, rows):
                cursor = top.down(row)
                for column, mask in e.vectors(start, e.min(start + band, block.stop_column), lanes):
                    cursor.store(column, cursor.finish(column, [], lanes, mask), mask)


@deferred
def _cycles_per_element(loop: Loop, lanes: int) -> float:
    """With this loop along the lanes. A partial vector is slow, and so is a strided store, more than a load."""
    count, strides = loop
    vector = 2 + sum(lanes * (1.5 if index == 0 else 1) for index, step in enumerate(strides) if step not in (0, 1))
    return (4 + ceil_div(count, lanes) * vector + 10 * bool(count % lanes)) / count


@family(Map)
def elementwise(node: Node, machine: Machine) -> Iterator[CpuKernel]:
    def launches(task: Task) -> list[Launch]:
        assert isinstance(node.op, Map)
        (output,), lanes = task.outputs, machine.target.vector_bytes // 4
        tensors = [output, *(view.broadcast(output.shape) for view in task.inputs)]
        rows = loops(tensors, order_of(output.strides)) or [(1, (0,) * len(tensors))]
        is_copy = len(tensors) == 2 and not node.op.expr.ops and not node.op.expr.literals
        if is_copy and (turned := transposition(machine, output, tensors[1], rows)):
            return [turned]
        best = min(reversed(range(len(rows))), key=lambda index: _cycles_per_element(typical(rows[index]), lanes))
        columns = rows.pop(best)
        sink = make_sink(tensors, node.op.expr, len(task.inputs), rows, columns)
        cycles = node.output.size * (sink.form.cost / lanes + _cycles_per_element(columns, lanes)) / 2
        return [sweep(machine, map_block.address(sink.form), sink.words, sink.rows, sink.columns, cycles)]

    yield CpuKernel(name="map", launches=launches)

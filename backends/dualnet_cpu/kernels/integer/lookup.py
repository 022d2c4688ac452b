"""`Lookup`: any function of one byte, through a table in registers where the CPU can shuffle bytes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from dualnet.backend.strides import Arrangement, order_of
from dualnet.ir.expr import I64
from dualnet.ir.graph import Node
from dualnet.ops.quantization import Lookup
from dualnet.schedule import Task
from dualnet_cpu.codegen.dots import U8
from dualnet_cpu.codegen.emitter import Emitter
from dualnet_cpu.codegen.native import routine
from dualnet_cpu.codegen.vectors import Vec
from dualnet_cpu.kernels.common.families import family
from dualnet_cpu.kernels.common.launch import CpuKernel, Launch, Machine
from dualnet_cpu.kernels.common.sink import Form, loops, make_sink, runs
from dualnet_cpu.kernels.common.sweep import block_of, sweep

_SHUFFLES = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}


def _by_sixteens(e: Emitter, table: Vec) -> Callable[[Vec], Vec]:
    """`pshufb` gives 0 for a negative index. Counting down by sixteens, a code meets every row of its half of the table
    up to its own, so each row is held as its difference from the one before."""
    lanes = e.target.vector_bytes
    rows = [e.load(table + 16 * row, U8, 16).shuffle(list(range(16)) * (lanes // 16)) for row in range(16)]
    changes = [row ^ rows[index - 1] if index % 8 else row for index, row in enumerate(rows)]

    def look_up(codes: Vec) -> Vec:
        low = high = e.constant(0, U8, lanes)
        for row in range(8):
            index = (codes & 127) - 16 * row
            found = [e.call(f"llvm.x86.{_SHUFFLES[lanes]}", codes, changes[half + row], index) for half in (0, 8)]
            low, high = low ^ found[0], high ^ found[1]
        return e.select(codes < 128, low, high)

    return look_up


def _by_quarters(e: Emitter, table: Vec) -> Callable[[Vec], Vec]:
    """Arm's `tbl` takes 64 entries, and gives 0 for an index beyond them."""
    rows = [e.load(table + 16 * row, U8, 16) for row in range(16)]

    def look_up(codes: Vec) -> Vec:
        found = [e.call("llvm.aarch64.neon.tbl4.v16i8", codes, *rows[i : i + 4], codes - 16 * i) for i in (0, 4, 8, 12)]
        return (found[0] | found[1]) | (found[2] | found[3])

    return look_up


@routine
def look_up_block(e: Emitter, form: Form) -> None:
    block, target = block_of(e), e.target
    sink, table = e.parameter(block.arguments), e.parameter(block.arguments, 1)
    shuffling = _by_sixteens if target.shuffles_bytes else _by_quarters if target.is_arm else None
    look_up = shuffling(e, table) if shuffling and all(x.columns == "adjacent" for x in form.tensors) else None
    lanes = target.vector_bytes
    for top, _, rows in runs(e, form, sink, block.first_row, block.stop_row - block.first_row):
        for row in e.range(0, rows):
            cursor, done = top.down(row), e.variable(block.first_column)
            if look_up:
                with e.when(block.stop_column - block.first_column >= lanes):
                    for column in e.range(block.first_column, block.stop_column, lanes):
                        start = e.min(column, block.stop_column - lanes)
                        cursor.store(start, look_up(cursor.load(1, start, lanes)))
                    done.value = block.stop_column
            for column in e.range(done.value, block.stop_column):
                cursor.store(column, e.load(table + cursor.load(1, column, 1).cast(I64), U8))


@family(Lookup)
def lookup(node: Node, machine: Machine) -> Iterator[CpuKernel]:
    def launches(task: Task) -> list[Launch]:
        tensors = [replace(view, dtype=U8) for view in (task.outputs[0], task.inputs[0])]
        *rows, columns = loops(tensors, order_of(tensors[0].strides)) or [(1, (0, 0))]
        sink = make_sink(tensors, None, 0, rows, columns)
        cycles = node.output.size * 16 / machine.target.vector_bytes
        record = sink.words, task.inputs[1]
        return [sweep(machine, look_up_block.address(sink.form), record, sink.rows, sink.columns, cycles)]

    yield CpuKernel(name="lookup", reads=[None, Arrangement.dense(1)], launches=launches)

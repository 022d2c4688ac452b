"""`Tally` and `Positions`, which take a mask 64 elements at a time, as the bits of a word."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from dualnet.backend.strides import Arrangement
from dualnet.errors import ModelError
from dualnet.ir.expr import BOOL, I64
from dualnet.ir.graph import Node
from dualnet.ops.selection import BLOCK, Positions, Tally
from dualnet.schedule import Task
from dualnet_cpu.codegen.emitter import Emitter
from dualnet_cpu.codegen.native import routine
from dualnet_cpu.codegen.vectors import Vec
from dualnet_cpu.kernels.common.families import family
from dualnet_cpu.kernels.common.launch import CpuKernel, Launch, Machine
from dualnet_cpu.kernels.common.sweep import block_of, sweep
from dualnet_cpu.kernels.selection.ranking import true_lanes


class _Mask(NamedTuple):
    mask: Any
    size: int
    block: int
    totals: Any
    shape: Any = None
    output: Any = None
    found: int = 0
    axis_stride: int = 0
    place_stride: int = 0


def _words(e: Emitter, m: _Mask, first_block: Vec, stop_block: Vec) -> Iterator[tuple[Vec, Vec]]:
    """Loop over the start of each 64 elements, and their bits."""
    stop = e.min(stop_block * m.block, m.size)
    for start in e.range(first_block * m.block, stop, 64):
        bits = e.variable(0)
        for whole in e.either(start + 64 <= stop):
            if whole:
                bits.value = e.load(m.mask + start, BOOL, 64).view(I64)
                continue
            for bit in e.range(0, stop - start):
                bits.value |= e.load(m.mask + start + bit, BOOL).cast(I64) << bit
        yield start, bits.value


@routine
def tally_blocks(e: Emitter) -> None:
    block = block_of(e)
    m = e.read(_Mask, block.arguments)
    for number in e.range(block.first_row, block.stop_row):
        total = e.variable(0)
        for _, bits in _words(e, m, number, number + 1):
            total.value += bits.apply("ctpop")
        e.store(m.totals + number * 8, total.value)


@routine
def find_positions(e: Emitter, rank: int) -> None:
    """It divides only when it comes to another row."""
    block = block_of(e)
    m, failed = e.read(_Mask, block.arguments), e.variable(0)
    *_, width = shape = [e.parameter(m.shape, axis) for axis in range(rank)]
    place = e.variable(e.select(block.first_row > 0, e.load(m.totals + e.max(block.first_row - 1, 0) * 8), 0))
    row_start, leading = e.variable(-width), [e.variable(0) for _ in shape[1:]]
    for start, bits in _words(e, m, block.first_row, block.stop_row):
        for lane in true_lanes(e, bits.view(BOOL)):
            with e.when(start + lane - row_start.value >= width):
                row = (start + lane) // width
                row_start.value = row * width
                for coordinate, size in zip(leading[::-1], shape[-2::-1], strict=True):
                    coordinate.value, row = row % size, row // size
            for fits in e.either((place.value >= 0) & (place.value < m.found)):
                if not fits:
                    failed.value = e.constant(1)
                    continue
                for axis, value in enumerate([*(x.value for x in leading), start + lane - row_start.value]):
                    e.store(m.output + m.axis_stride * axis + m.place_stride * place.value, value)
            place.value += 1
    e.status = failed.value


@family(Tally)
def tally(node: Node, machine: Machine) -> Iterator[CpuKernel]:
    (mask,) = node.inputs

    def launches(task: Task) -> list[Launch]:
        record = _Mask(task.inputs[0], mask.size, BLOCK, task.outputs[0])
        return [sweep(machine, tally_blocks.address(), record, node.output.size, 1, mask.size // 16)]

    yield CpuKernel(
        name="tally", reads=[Arrangement.dense(mask.rank)], writes=[Arrangement.dense(1)], launches=launches
    )


@family(Positions)
def positions(node: Node, machine: Machine) -> Iterator[CpuKernel]:
    (mask, ends), count = node.inputs, node.output.shape[1]

    def launches(task: Task) -> list[Launch]:
        (flags, totals), (output,) = task.inputs, task.outputs
        record = _Mask(
            flags, mask.size, BLOCK, totals, list(mask.shape), output, count, *(8 * n for n in output.strides)
        )
        launch = sweep(machine, find_positions.address(mask.rank), record, ends.size, 1, mask.size // 8 + 8 * count)
        return [launch._replace(error=lambda: ModelError("the totals are not those of the mask"))]

    yield CpuKernel(name="positions", reads=[Arrangement.dense(mask.rank), Arrangement.dense(1)], launches=launches)

"""`SelectBoxes`: candidates leave a heap best first, and each is tested against a vector of kept boxes at a time."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from operator import or_
from typing import Any, NamedTuple

import numpy as np

from dualnet.backend.strides import Arrangement
from dualnet.ir.expr import F32, I32, I64
from dualnet.ir.graph import Node
from dualnet.ops.proposal import SelectBoxes
from dualnet.schedule import Task
from dualnet_cpu.codegen.emitter import Emitter
from dualnet_cpu.codegen.native import routine
from dualnet_cpu.codegen.vectors import Vec
from dualnet_cpu.kernels.common.families import family
from dualnet_cpu.kernels.common.launch import CpuKernel, Launch, Machine
from dualnet_cpu.kernels.common.sweep import block_of, sweep

_LOW_WORD = 0xFFFFFFFF


class _Selection(NamedTuple):
    scores: Any
    boxes: Any
    rows: Any
    size: int
    candidates: int
    places: int
    threshold: Any


def _key(e: Emitter, score: Vec, index: Vec) -> Vec:
    """An integer that is larger for a better score, and of equal scores for the earlier box."""
    bits = e.select(score.ne(score), -np.inf, score + 0).view(I32)  # adding 0 turns -0 into 0
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).cast(I64) << 32 | (_LOW_WORD - index)


def _sift_down(e: Emitter, heap: Vec, size: Vec, start: Vec, key: Vec) -> None:
    """Put `key` into the gap at `start`, or as far below it as it belongs."""
    gap, child = e.variable(start), e.variable(start * 2 + 1)
    for _ in e.while_(lambda: child.value < size):
        sibling = e.min(child.value + 1, size - 1)
        larger = e.select(e.load(heap + sibling * 8) > e.load(heap + child.value * 8), sibling, child.value)
        best = e.load(heap + larger * 8)
        child.value = size
        with e.when(best > key):
            e.store(heap + gap.value * 8, best)
            gap.value, child.value = larger, larger * 2 + 1
    e.store(heap + gap.value * 8, key)


def _overlaps(e: Emitter, box: list[Vec], kept: list[Vec], threshold: Vec) -> Vec:
    def area(corners: list[Vec]) -> Vec:
        return (corners[2] - corners[0] + 1) * (corners[3] - corners[1] + 1)

    common = [(e.max if corner < 2 else e.min)(kept[corner], box[corner]) for corner in range(4)]
    touching = (common[0] <= common[2]) & (common[1] <= common[3])
    return touching & (area(common) > threshold * (area(kept) + area(box) - area(common)))


@routine
def select_boxes(e: Emitter, score_type: np.dtype, box_type: np.dtype, row_type: np.dtype, lanes: int) -> None:
    """The scratch space holds the heap, and then a run of floats for each corner of the kept boxes."""
    block = block_of(e)
    s = e.read(_Selection, block.arguments)
    threshold = e.parameter(block.arguments, _Selection._fields.index("threshold"), F32)
    heap = block.scratch
    runs = [heap + s.size * 8 + s.places * 4 * corner for corner in range(4)]

    def write_row(row: Vec, values: list[Vec]) -> None:
        for column, value in enumerate(values):
            e.store(s.rows + (row * 5 + column) * row_type.itemsize, value, row_type)

    for image in e.range(block.first_row, block.stop_row):
        for step in e.range(0, s.size):
            index = s.size - 1 - step
            score = e.load(s.scores + (image * s.size + index) * score_type.itemsize, score_type)
            _sift_down(e, heap, s.size, index, _key(e, score, index))
        left, kept = e.variable(s.size), e.variable(0)
        for _ in e.while_(lambda: (s.size - left.value < s.candidates) & (kept.value < s.places)):  # noqa: B023
            first = s.boxes + (image * s.size + (~e.load(heap) & _LOW_WORD)) * 4 * box_type.itemsize
            box = [e.load(first + corner * box_type.itemsize, box_type) for corner in range(4)]
            left.value -= 1
            _sift_down(e, heap, left.value, e.constant(0), e.load(heap + left.value * 8))
            clashes = e.variable(e.constant(0, I32, lanes))
            for at, mask in e.vectors(0, kept.value, lanes):
                found = _overlaps(e, box, [e.load(run + at * 4, F32, lanes, mask) for run in runs], threshold)
                clashes.value |= (found if mask is None else found & mask).cast(I32)
            with e.when(clashes.value.fold(or_).eq(0)):
                for run, corner in zip(runs, box, strict=True):
                    e.store(run + kept.value * 4, corner)
                write_row(image * s.places + kept.value, [image.cast(F32), *box])
                kept.value += 1
        for unused in e.range(kept.value, s.places):
            write_row(image * s.places + unused, [e.constant(value, F32) for value in (-1, 0, 0, 0, 0)])


@family(SelectBoxes)
def selection(node: Node, machine: Machine) -> Iterator[CpuKernel]:
    dense = [Arrangement.dense(rank) for rank in (2, 3, 3)]
    yield CpuKernel(name="select_boxes", reads=dense[:2], writes=dense[2:], launches=partial(_launches, machine))


def _launches(machine: Machine, task: Task) -> list[Launch]:
    op, (scores, boxes), (rows,) = task.node.op, task.inputs, task.outputs
    assert isinstance(op, SelectBoxes)
    (batch, size), lanes = scores.shape, machine.target.lanes(F32)
    record = _Selection(scores, boxes, rows, size, min(op.candidates, size), op.count, np.float32(op.threshold))
    cycles = batch * (20 * size + record.candidates * (100 + 4 * op.count / lanes))
    address = select_boxes.address(scores.dtype, boxes.dtype, rows.dtype, lanes)
    return [sweep(machine, address, record, batch, 1, cycles, scratch=8 * size + 16 * op.count)]

"""`Suppress`: candidates are sorted only as far as they are needed, and each meets a vector of kept boxes at a time."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dualnet.backend.strides import Arrangement
from dualnet.ir.expr import F32, I32, I64
from dualnet.ir.graph import Node
from dualnet.ops.suppression import Suppress
from dualnet.schedule import Task
from dualnet_cpu.codegen.emitter import Emitter
from dualnet_cpu.codegen.native import routine
from dualnet_cpu.codegen.vectors import Vec
from dualnet_cpu.kernels.common.families import family
from dualnet_cpu.kernels.common.launch import CpuKernel, Launch, Machine
from dualnet_cpu.kernels.common.sweep import block_of, sweep
from dualnet_cpu.kernels.selection.ranking import Entries, entry_of, position_of, true_lanes


class _Boxes(NamedTuple):
    """Strides are bytes."""

    overlap: Any
    least: Any
    takes_all: int
    boxes: Any
    image_stride: int
    box_stride: int
    corner_stride: int
    scores: Any
    batch_stride: int
    class_stride: int
    chosen: Any
    classes: int
    size: int
    candidates: int
    most: int


def _area(corners: list[Vec], inclusive: bool) -> Vec:
    height, width = corners[2] - corners[0], corners[3] - corners[1]
    return (height + 1) * (width + 1) if inclusive else height * width


def _with_area(e: Emitter, corners: list[Vec], inclusive: bool) -> list[Vec]:
    if not inclusive:  # in this order, a NaN at either corner reaches the area
        pairs = [(corners[axis], corners[axis + 2]) for axis in (0, 1)]
        corners = [*(e.min(a, b) for a, b in pairs), *(e.max(b, a) for a, b in pairs)]
    return [*corners, _area(corners, inclusive)]


def _clash(e: Emitter, box: list[Vec], kept: list[Vec], overlap: Vec, inclusive: bool) -> Vec:
    common = [(e.max if corner < 2 else e.min)(kept[corner], box[corner]) for corner in range(4)]
    if inclusive:
        shared, touching = _area(common, True), (common[0] <= common[2]) & (common[1] <= common[3])
        return touching & (shared > overlap * (kept[4] + box[4] - shared))
    shared = e.max(common[2] - common[0], 0) * e.max(common[3] - common[1], 0)
    return e.select((kept[4] > 0) & (box[4] > 0), shared / (kept[4] + box[4] - shared), 0) > overlap


@routine
def suppress_lines(e: Emitter, box_type: np.dtype, score_type: np.dtype, inclusive: bool) -> None:
    """The scratch space holds the entries, their stack, and a run for each corner and the area of the kept boxes."""
    block, lanes = block_of(e), max(e.target.lanes(F32), 8)
    s = e.read(_Boxes, block.arguments)
    overlap, least = (e.parameter(block.arguments, index, F32) for index in (0, 1))
    entries, stack = Entries(e, block.scratch, 1), block.scratch + (s.size + 1) * 8
    runs = [stack + (s.size + 1) * 8 + (s.most + lanes) * 4 * index for index in range(5)]

    def collect(scores: Vec) -> Vec:
        count = e.variable(0)
        for start, mask in e.vectors(0, s.size, 2 * lanes):
            vector = e.load(scores + start * score_type.itemsize, score_type, 2 * lanes, mask)
            passing = (vector > least) | s.takes_all.ne(0)
            for lane in true_lanes(e, passing if mask is None else passing & mask):
                score = e.load(scores + (start + lane) * score_type.itemsize, score_type)
                entries[count.value] = entry_of(e.select(score.ne(score), -np.inf, score), start + lane, largest=True)
                count.value += 1
        return count.value

    def is_clear(box: list[Vec], count: Vec) -> Vec:
        at, clear = e.variable(0), e.variable(e.constant(0).eq(0))
        for _ in e.while_(lambda: (at.value < count) & clear.value):
            others = [e.load(run + at.value * 4, F32, lanes) for run in runs]
            clashes = _clash(e, box, others, overlap, inclusive) & e.first_lanes(count - at.value, lanes)
            clear.value = clashes.view(np.dtype(f"u{lanes // 8}")).eq(0)
            at.value += lanes
        return clear.value

    kept = e.variable(0)
    for line in e.range(block.first_row, block.stop_row):
        image, chosen, kept.value = line // s.classes, s.chosen + line * s.most * 4, e.constant(0)
        count = collect(s.scores + image * s.batch_stride + line % s.classes * s.class_stride)
        for _, entry in entries.best_first(count, stack, lambda place: (place < s.candidates) & (kept.value < s.most)):
            first = s.boxes + image * s.image_stride + position_of(entry) * s.box_stride
            box = _with_area(e, [e.load(first + s.corner_stride * corner, box_type) for corner in range(4)], inclusive)
            clear = is_clear(box, kept.value)
            for run, value in zip(runs, box, strict=True):  # the next box overwrites one that is not kept
                e.store(run + kept.value * 4, value)
            e.store(chosen + kept.value * 4, position_of(entry), I32)
            kept.value += clear.cast(I64)
        for unused, mask in e.vectors(kept.value, s.most, lanes):
            e.store(chosen + unused * 4, e.constant(-1, I32, lanes), mask=mask)


@family(Suppress)
def suppression(node: Node, machine: Machine) -> Iterator[CpuKernel]:
    reads, writes = [None, Arrangement(((0,), (1,), (2,)))], [Arrangement.dense(3)]
    yield CpuKernel(name="suppress", reads=reads, writes=writes, launches=partial(_launches, machine))


def _launches(machine: Machine, task: Task) -> list[Launch]:
    op, (boxes, scores), (chosen,) = task.node.op, task.inputs, task.outputs
    assert isinstance(op, Suppress)
    batch, classes, size = scores.shape
    box_strides, score_strides = ([stride * view.dtype.itemsize for stride in view.strides] for view in task.inputs)
    with np.errstate(over="ignore"):
        thresholds = np.float32(op.overlap), np.float32(op.least or 0), int(op.least is None)
    sizes = classes, size, size if op.candidates is None else op.candidates, op.most
    record = (*thresholds, boxes, *box_strides, scores, *score_strides[:2], chosen, *sizes)
    scratch = 2 * Entries.nbytes(size, 1) + 20 * (op.most + machine.target.vector_bytes)
    address = suppress_lines.address(boxes.dtype, scores.dtype, op.inclusive)
    return [sweep(machine, address, record, batch * classes, 1, batch * classes * (size + 200 * op.most), scratch)]

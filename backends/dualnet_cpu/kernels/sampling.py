"""`Sample`. The taps of a chunk of points are worked out once, as vectors, and then serve every channel."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dualnet.backend.strides import Arrangement
from dualnet.ir.expr import I32, I64, compute_dtype
from dualnet.ir.graph import Node
from dualnet.ir.sizes import typical
from dualnet.ops.elementwise import unfuse
from dualnet.ops.sampling import CUBIC_A, Sample, cubic_weight
from dualnet.schedule import Task
from dualnet_cpu.codegen.emitter import Emitter
from dualnet_cpu.codegen.native import routine
from dualnet_cpu.codegen.vectors import Vec
from dualnet_cpu.kernels.common.families import family
from dualnet_cpu.kernels.common.launch import CpuKernel, Launch, Machine, fitting_lanes
from dualnet_cpu.kernels.common.sink import Form, locate, sink_of
from dualnet_cpu.kernels.common.sweep import block_of, sweep

_CHUNK = 256
_PITCH = 16 * _CHUNK + 64  # a tap's offsets and weights, and a line so that taps fall into different sets of the cache
_MOST_TAPS, _MOST_UNROLLED = 64, 8
_CHANNELS_WORTH_A_COPY = 8


class _Sample(NamedTuple):
    """Strides are bytes."""

    sink: Any
    x: Any
    sizes: Any
    strides: Any
    points: Any
    point_strides: Any
    length: int


def _reflect(e: Emitter, op: Sample, at: Vec, size: Vec) -> Vec:
    if op.padding != "reflection":
        return at
    low, period = (0, (size - 1) * 2) if op.align_corners else (-0.5, size * 2)
    distance = (at - low).apply("fabs")
    phase = (distance - (distance / period).apply("floor") * period).apply("fabs")
    return e.select(period > 0, e.min(phase, period - phase) + low, at)


def _taps(e: Emitter, op: Sample, at: Vec, cells: Vec, stride: Vec) -> list[tuple[Vec, Vec]]:
    """Along one axis, the byte offset and the weight of each cell that the points read."""
    size, taps = cells.cast(at.dtype), []
    if op.normalised:
        at = (at + 1) / 2 * (size - 1) if op.align_corners else ((at + 1) * size - 1) / 2
    for step in op.steps:
        if op.mode == "nearest":
            cell, weight = _reflect(e, op, at, size).apply("rint"), e.constant(1, at.dtype, at.lanes)
        else:
            cell, distance = (
                _reflect(e, op, at.apply("floor") + step, size),
                (at - at.apply("floor") - step).apply("fabs"),
            )
            weight = 1 - distance if op.mode == "linear" else cubic_weight(distance, CUBIC_A)[step in (-1, 2)]
        if op.padding == "zeros":
            weight = e.select((cell >= 0) & (cell <= size - 1), weight, 0)
        inside = e.min(e.max(0, cell), 1 << 30)  # no NaN is left, so the plain conversion is safe
        index = Vec(e, e.builder.fptosi(inside.ir, e.constant(0, I32, at.lanes).ir.type), I32, at.lanes)
        taps.append((e.min(index, (cells - 1).cast(I32)).cast(I64) * stride, weight))
    return taps


@routine
def sample_points(
    e: Emitter, op: Sample, rank: int, types: tuple[np.dtype, np.dtype], channel_lanes: int, form: Form
) -> None:
    """Without `channel_lanes`, the lanes run along the points, and each is loaded by itself."""
    block, (dtype, point_type), lanes = block_of(e), types, e.target.vector_bytes // 4
    s, computed, count = e.read(_Sample, block.arguments), compute_dtype(dtype), len(op.steps) ** rank
    weight_type = computed if computed.kind == "f" else compute_dtype(point_type)
    channels, *sizes = (e.parameter(s.sizes, axis) for axis in range(1, rank + 2))
    image_stride, channel_stride, *strides = (e.parameter(s.strides, axis) for axis in range(rank + 2))
    batch_stride, point_stride, axis_stride = (e.parameter(s.point_strides, axis) for axis in range(3))

    def tables(tap: Vec | int, point: Vec) -> tuple[Vec, Vec]:
        start = block.scratch + tap * _PITCH
        return start + point * 8, start + 8 * _CHUNK + point * weight_type.itemsize

    def tabulate(points: Vec, length: Vec) -> None:
        for point in e.range(0, length, lanes):
            start, mask = points + point * point_stride, e.first_lanes(length - point, lanes)
            at = [e.load(start + axis_stride * axis, point_type, lanes, mask, point_stride) for axis in range(rank)]
            for tap, parts in enumerate(itertools.product(*map(partial(_taps, e, op), at, sizes, strides))):
                offsets, weights = zip(*parts, strict=True)
                offset_at, weight_at = tables(tap, point)
                e.store(offset_at, sum(offsets[1:], offsets[0]))
                e.store(weight_at, math.prod(weights[1:], start=weights[0]), weight_type)

    def interpolate(plane: Vec, point: Vec) -> Vec:
        total = e.variable(e.constant(0, computed, channel_lanes or lanes))
        for tap in range(count) if count <= _MOST_UNROLLED else e.range(0, count):
            offset_at, weight_at = tables(tap, point)
            weight = e.load(weight_at, weight_type, 1 if channel_lanes else lanes)
            if channel_lanes:
                value, weight = e.load(plane + e.load(offset_at), dtype, channel_lanes), weight.splat(channel_lanes)
            else:
                value = total.value
                for lane in range(lanes):
                    value = value.with_lane(lane, e.load(plane + e.load(offset_at + 8 * lane), dtype))
            value = e.select(weight.eq(0), 0, value)
            total.value = value if op.mode == "nearest" else e.fma(value, weight, total.value)
        return total.value

    for image in e.range(block.first_row, block.stop_row):
        x = s.x + image * image_stride
        for first in e.range(block.first_column, block.stop_column, _CHUNK):
            length = e.min(block.stop_column - first, _CHUNK)
            tabulate(s.points + image * batch_stride + first * point_stride, length)
            if channel_lanes:
                cursor = locate(e, form, s.sink, image * s.length + first)[0]
                for point in e.range(0, length):
                    for unclamped in e.range(0, channels, channel_lanes):
                        channel = e.min(unclamped, channels - channel_lanes)  # the last vector repeats a few
                        cursor.down(point).put(channel, interpolate(x + channel * dtype.itemsize, point))
                continue
            cursor = locate(e, form, s.sink, image * channels)[0].right(first)
            for channel in e.range(0, channels):
                for point, mask in e.vectors(0, length, lanes):
                    cursor.down(channel).put(point, interpolate(x + channel * channel_stride, point), mask)


@family(Sample, fuses=True)
def sample(node: Node, machine: Machine) -> Iterator[CpuKernel]:
    op, (x, points), _, _ = unfuse(node)
    assert isinstance(op, Sample)
    (_, channels, *image), taps = x.shape, op.terms(x)
    worth_a_copy = channels >= _CHANNELS_WORTH_A_COPY and typical(points.shape[1]) * taps >= typical(math.prod(image))
    reads = [Arrangement(((0,), *((axis,) for axis in range(2, x.rank)), (1,)))] if worth_a_copy else []
    if taps <= _MOST_TAPS and all(size <= 1 << 30 for size in image):
        yield CpuKernel(name="sample", reads=reads, launches=partial(_launches, machine, op, taps))


def _launches(machine: Machine, op: Sample, taps: int, task: Task) -> list[Launch]:
    (x, points, *_), (batch, channels, length) = task.inputs, task.outputs[0].shape
    by_channel = x.strides[1] == 1 and channels >= 4
    channel_lanes = fitting_lanes(channels, machine.target.vector_bytes // 4) if by_channel else 0
    sink = sink_of(task, (0, 2), 1) if by_channel else sink_of(task, (0, 1), 2)
    strides, point_strides = ([stride * view.dtype.itemsize for stride in view.strides] for view in (x, points))
    record = _Sample(sink.words, x, list(x.shape), strides, points, point_strides, length)
    address = sample_points.address(op, len(x.shape) - 2, (x.dtype, points.dtype), channel_lanes, sink.form)
    cycles = batch * length * taps * (4 + channels // (channel_lanes or 1))
    return [sweep(machine, address, record, batch, length, cycles, taps * _PITCH)]

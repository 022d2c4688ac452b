"""`RoiAlign`, with features along the lanes. A region's taps are worked out once for each side."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dualnet.backend.strides import CHANNELS_LAST, Arrangement
from dualnet.ir.expr import F32, F64, I64, compute_dtype
from dualnet.ir.graph import Node
from dualnet.ops.elementwise import unfuse
from dualnet.ops.roi_align import MAX_SAMPLES, RoiAlign, unknown_image, unusable_region
from dualnet.schedule import Task
from dualnet_cpu.codegen.emitter import Emitter
from dualnet_cpu.codegen.expressions import maximum
from dualnet_cpu.codegen.native import routine
from dualnet_cpu.codegen.vectors import Vec
from dualnet_cpu.kernels.common.families import family
from dualnet_cpu.kernels.common.launch import CpuKernel, Launch, Machine, fitting_lanes
from dualnet_cpu.kernels.common.sink import Form, locate, sink_of
from dualnet_cpu.kernels.common.sweep import block_of, sweep

_TAP_BYTES = 16  # an offset and a weight
_CHAINS = 4  # vectors that share each tap, and hide each other's latency


class _Side(NamedTuple):
    bins: Any
    size: Any
    stride: Any


class _Regions(NamedTuple):
    scale: Any
    sink: Any
    x: Any
    image_stride: int
    features: int
    regions: Any
    images: Any
    down: Any
    across: Any
    samples: int
    most_samples: int


@routine
def check_images(e: Emitter, dtype: np.dtype) -> None:
    block, failed = block_of(e), e.variable(0)
    images, batch = (e.parameter(block.arguments, index) for index in (0, 1))
    for region in e.range(block.first_row, block.stop_row):
        image = e.load(images + region * dtype.itemsize, dtype).cast(I64)
        failed.value |= ((image < 0) | (image >= batch)).cast(I64)
    e.status = failed.value


@routine
def align_regions(e: Emitter, mode: str, half_pixel: bool, types: tuple[np.dtype, ...], lanes: int, form: Form) -> None:
    block, failed, (dtype, corner_type, image_type) = block_of(e), e.variable(0), types
    r, scale, computed = e.read(_Regions, block.arguments), e.parameter(block.arguments, 0, F32), compute_dtype(dtype)
    down, across = e.read(_Side, r.down), e.read(_Side, r.across)
    rows, columns = block.scratch, block.scratch + (r.most_samples + down.bins) * (2 * _TAP_BYTES)

    def tabulate(side: _Side, table: Vec, first: Vec, last: Vec) -> Vec:
        """Two taps for each sample. Returns the bytes of one bin's."""
        step = (last - first if half_pixel else e.max(last - first, 1)) / side.bins.cast(F32)
        wanted = e.select(r.samples > 0, r.samples.cast(F32), step)
        usable = (step.apply("fabs") < np.inf) & (wanted * side.bins.cast(F32) <= r.most_samples.cast(F32))
        failed.value |= (~usable).cast(I64)
        count, size = e.select(usable, e.max(wanted.apply("ceil"), 0), 0).cast(I64), side.size.cast(F64)
        for number in e.range(0, side.bins):
            for sample in e.range(0, count):
                at = first.cast(F64) + (number.cast(F64) + (sample.cast(F64) + 0.5) / count.cast(F64)) * step.cast(F64)
                inside, at = ((at >= -1) & (at <= size)).cast(F64), e.min(e.max(at, 0), size - 1)
                low, tap = at.cast(I64), table + (number * count + sample) * (2 * _TAP_BYTES)
                share = at - low.cast(F64)
                for index, weight in enumerate((1 - share, share)):
                    e.store(tap + index * _TAP_BYTES, e.min(low + index, side.size - 1) * side.stride)
                    e.store(tap + index * _TAP_BYTES + 8, weight * inside, computed)
        return count * (2 * _TAP_BYTES)

    def pool(start: Vec, row_taps: Vec, row_bytes: Vec, column_taps: Vec, column_bytes: Vec) -> Vec:
        total = e.variable(e.constant(0 if mode == "avg" else -np.inf, computed, lanes))
        for row in e.range(row_taps, row_taps + row_bytes, _TAP_BYTES):
            for pair in e.range(column_taps, column_taps + column_bytes, 2 * _TAP_BYTES):
                for column in (pair, pair + _TAP_BYTES):
                    value = e.load(start + e.load(row) + e.load(column), dtype, lanes)
                    weight = e.load(row + 8, computed) * e.load(column + 8, computed)
                    total.value = (
                        e.fma(value, weight, total.value) if mode == "avg" else maximum(total.value, value * weight)
                    )
        return total.value

    for region in e.range(block.first_row, block.stop_row):
        corners = (e.load(r.regions + (region * 4 + i) * corner_type.itemsize, corner_type) for i in range(4))
        x1, y1, x2, y2 = (corner.cast(F32) * scale - half_pixel / 2 for corner in corners)
        row_bytes, column_bytes = tabulate(down, rows, y1, y2), tabulate(across, columns, x1, x2)
        samples = row_bytes * column_bytes // (2 * _TAP_BYTES) ** 2
        share = 1 / samples.cast(computed) if mode == "avg" else 1
        image = r.x + e.load(r.images + region * image_type.itemsize, image_type).cast(I64) * r.image_stride
        for y in e.range(0, down.bins):
            cursor = locate(e, form, r.sink, (region * down.bins + y) * across.bins)[0]
            for x in e.range(0, across.bins):
                for unclamped in e.range(block.first_column, block.stop_column, lanes):
                    feature = e.min(unclamped, r.features - lanes)  # the last vector repeats a few features
                    taps = rows + y * row_bytes, row_bytes, columns + x * column_bytes, column_bytes
                    pooled = pool(image + feature * dtype.itemsize, *taps) * share
                    cursor.down(x).put(feature, e.select(samples > 0, pooled, 0))
    e.status = failed.value


@family(RoiAlign, fuses=True)
def roi_align(node: Node, machine: Machine) -> Iterator[CpuKernel]:
    reads = [CHANNELS_LAST, Arrangement.dense(2), Arrangement.dense(1)]
    yield CpuKernel(name="roi_align", reads=reads, launches=partial(_launches, machine))


def _launches(machine: Machine, task: Task) -> list[Launch]:
    op, (x, regions, images, *_), (output,) = unfuse(task.node)[0], task.inputs, task.outputs
    assert isinstance(op, RoiAlign)
    (count, features, height, width), strides = output.shape, [stride * x.dtype.itemsize for stride in x.strides]
    down, across = _Side(height, x.shape[2], strides[2]), _Side(width, x.shape[3], strides[3])
    lanes = fitting_lanes(features, _CHAINS * machine.target.lanes(compute_dtype(x.dtype)))
    sink, room = sink_of(task, (0, 2, 3), 1), MAX_SAMPLES + max(op.size)  # a bin's samples are rounded up
    record = _Regions(
        np.float32(op.scale),
        sink.words,
        x,
        strides[0],
        features,
        regions,
        images,
        down,
        across,
        op.samples,
        MAX_SAMPLES,
    )
    address = align_regions.address(op.mode, op.half_pixel, (x.dtype, regions.dtype, images.dtype), lanes, sink.form)
    check = sweep(machine, check_images.address(images.dtype), (images, x.shape[0]), count, 1, count)
    launch = sweep(
        machine, address, record, count, features, count * features * height * width * 4, 4 * room * _TAP_BYTES
    )
    return [check._replace(error=partial(unknown_image, x.shape[0])), launch._replace(error=unusable_region)]

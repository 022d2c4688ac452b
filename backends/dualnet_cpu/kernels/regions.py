"""`PoolBins`, with features along the lanes."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dualnet.backend.strides import CHANNELS_LAST, Arrangement
from dualnet.ir.expr import F64, I32, I64, compute_dtype
from dualnet.ir.graph import Node
from dualnet.ops.elementwise import unfuse
from dualnet.ops.regions import PoolBins
from dualnet.schedule import Task
from dualnet_cpu.codegen.emitter import Emitter
from dualnet_cpu.codegen.expressions import maximum
from dualnet_cpu.codegen.native import routine
from dualnet_cpu.codegen.vectors import Vec
from dualnet_cpu.kernels.common.families import family
from dualnet_cpu.kernels.common.launch import CpuKernel, Launch, Machine, fitting_lanes
from dualnet_cpu.kernels.common.sink import Form, locate, sink_of
from dualnet_cpu.kernels.common.sweep import block_of, sweep


class _Side(NamedTuple):
    """One axis of the image. Strides are bytes."""

    edges: Any
    bins: Any
    size: Any
    stride: Any


class _Regions(NamedTuple):
    sink: Any
    x: Any
    images: Any
    batch: int
    image_stride: int
    features: int
    feature_stride: int
    down: Any
    across: Any


@routine
def pool_bin_rows(e: Emitter, position_sensitive: bool, dtype: np.dtype, lanes: int, form: Form) -> None:
    """A line is one row of bins of one region."""
    block, computed = block_of(e), compute_dtype(dtype)
    running = F64 if position_sensitive else computed  # a bin may sum thousands of cells
    r = e.read(_Regions, block.arguments)
    down, across = e.read(_Side, r.down), e.read(_Side, r.across)
    feature_step = r.feature_stride * down.bins * across.bins if position_sensitive else r.feature_stride

    def entry(table: Vec, index: Vec, most: Vec) -> Vec:
        return e.min(e.max(e.load(table + index * 4, I32).cast(I64), 0), most)

    for line in e.range(block.first_row, block.stop_row):
        region, cursor = line // down.bins, locate(e, form, r.sink, line * across.bins)[0]
        image = r.x + entry(r.images, region, r.batch - 1) * r.image_stride
        top, bottom = (entry(down.edges, line * 2 + end, down.size) for end in (0, 1))
        for column in e.range(0, across.bins):
            left, right = (
                entry(across.edges, (region * across.bins + column) * 2 + end, across.size) for end in (0, 1)
            )
            cells = e.max(bottom - top, 0) * e.max(right - left, 0)
            own = image + (line % down.bins * across.bins + column) * r.feature_stride if position_sensitive else image
            for unclamped in e.range(block.first_column, block.stop_column, lanes):
                feature = e.min(unclamped, r.features - lanes)  # the last vector repeats a few features
                total = e.variable(e.constant(0 if position_sensitive else -np.inf, running, lanes))
                for y in e.range(top, bottom):
                    for x in e.range(left, right):
                        address = own + y * down.stride + x * across.stride + feature * feature_step
                        if position_sensitive:
                            total.value += e.load(address, dtype, lanes, stride=feature_step).cast(F64)
                        else:
                            total.value = maximum(total.value, e.load(address, dtype, lanes))
                pooled = (total.value / cells.cast(F64)).cast(computed) if position_sensitive else total.value
                cursor.down(column).put(feature, e.select(cells > 0, pooled, 0))


@family(PoolBins, fuses=True)
def pool_bins(node: Node, machine: Machine) -> Iterator[CpuKernel]:
    op = unfuse(node)[0]
    assert isinstance(op, PoolBins)
    reads = [None if op.position_sensitive else CHANNELS_LAST, *map(Arrangement.dense, (1, 3, 3))]
    yield CpuKernel(name="pool_bins", reads=reads, writes=[CHANNELS_LAST], launches=partial(_launches, op, machine))


def _launches(op: PoolBins, machine: Machine, task: Task) -> list[Launch]:
    (x, images, rows, columns, *_), (output,) = task.inputs, task.outputs
    (count, features, height, width), strides = output.shape, [stride * x.dtype.itemsize for stride in x.strides]
    down, across = _Side(rows, height, x.shape[2], strides[2]), _Side(columns, width, x.shape[3], strides[3])
    lanes, sink = fitting_lanes(features, machine.target.lanes(compute_dtype(x.dtype))), sink_of(task, (0, 2, 3), 1)
    record = _Regions(sink.words, x, images, x.shape[0], strides[0], features, strides[1], down, across)
    cells = x.shape[2] * x.shape[3] / 4  # a guess at a region's area
    cycles = count * features * (cells + height * width * sink.form.cost) / (1 if op.position_sensitive else lanes)
    address = pool_bin_rows.address(op.position_sensitive, x.dtype, lanes, sink.form)
    return [sweep(machine, address, record, count * height, features, cycles)]

"""Resizing, with channels along the lanes."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dualnet.backend.strides import CHANNELS_LAST, Arrangement
from dualnet.ir.expr import F32, I32, I64, compute_dtype
from dualnet.ir.graph import Node
from dualnet.ops.pooling import Resample
from dualnet.schedule import Task
from dualnet_cpu.codegen.emitter import Emitter
from dualnet_cpu.codegen.native import routine
from dualnet_cpu.codegen.vectors import Vec
from dualnet_cpu.kernels.common.families import family
from dualnet_cpu.kernels.common.launch import CpuKernel, Launch, Machine, fitting_lanes
from dualnet_cpu.kernels.common.sink import Form, locate, sink_of
from dualnet_cpu.kernels.common.sweep import block_of, sweep

_MOST_UNROLLED = 2


class _Axis(NamedTuple):
    indices: Any
    weights: Any
    positions: Any
    taps: Any
    stride: Any
    last: Any


class _Resample(NamedTuple):
    sink: Any
    x: Any
    image_stride: int
    channels: int
    down: Any
    across: Any


@routine
def resample_lines(e: Emitter, dtype: np.dtype, lanes: int, known_taps: tuple[int, int], form: Form) -> None:
    """A count of taps that is 0 is read at run time."""
    block, computed = block_of(e), compute_dtype(dtype)
    r = e.read(_Resample, block.arguments)
    down, across = e.read(_Axis, r.down), e.read(_Axis, r.across)

    def tap(axis: _Axis, position: Vec, number: Vec | int) -> tuple[Vec, Vec]:
        at = (position * axis.taps + number) * 4
        index = e.min(e.max(e.load(axis.indices + at, I32).cast(I64), 0), axis.last)
        return index * axis.stride, e.load(axis.weights + at, F32).cast(computed)

    def taps(axis: _Axis, position: Vec, known: int) -> Any:
        """Known taps are read now, outside the loop over channels."""
        listed = [tap(axis, position, number) for number in range(known)]
        return lambda: listed or (tap(axis, position, number) for number in e.range(0, axis.taps))

    for line in e.range(block.first_row, block.stop_row):
        image, rows = r.x + line // down.positions * r.image_stride, taps(down, line % down.positions, known_taps[0])
        cursor = locate(e, form, r.sink, line * across.positions)[0]
        for x in e.range(0, across.positions):
            columns = taps(across, x, known_taps[1])
            for unclamped in e.range(block.first_column, block.stop_column, lanes):
                channel = e.min(unclamped, r.channels - lanes)  # the last vector repeats a few channels
                total = e.variable(e.constant(-0.0, computed, lanes))
                for row, row_weight in rows():
                    for column, column_weight in columns():
                        value = e.load(image + row + column + channel * dtype.itemsize, dtype, lanes)
                        total.value = e.fma(value, row_weight * column_weight, total.value)
                cursor.down(x).put(channel, total.value)


@family(Resample, fuses=True)
def resample(node: Node, machine: Machine) -> Iterator[CpuKernel]:
    reads = [CHANNELS_LAST, *[Arrangement.dense(2)] * 4]
    yield CpuKernel(name="resample", reads=reads, writes=[CHANNELS_LAST], launches=partial(_launches, machine))


def _launches(machine: Machine, task: Task) -> list[Launch]:
    (x, rows, row_weights, columns, column_weights, *_), (output,) = task.inputs, task.outputs
    (batch, channels, height, width), size = output.shape, x.dtype.itemsize
    down = _Axis(rows, row_weights, height, rows.shape[1], x.strides[2] * size, x.shape[2] - 1)
    across = _Axis(columns, column_weights, width, columns.shape[1], x.strides[3] * size, x.shape[3] - 1)
    lanes, sink = fitting_lanes(channels, machine.target.lanes(compute_dtype(x.dtype))), sink_of(task, (0, 2, 3), 1)
    known_taps = tuple(axis.taps * (axis.taps <= _MOST_UNROLLED) for axis in (down, across))
    record = _Resample(sink.words, x, x.strides[0] * size, channels, down, across)
    cycles = batch * height * width * channels / lanes * (down.taps * across.taps + sink.form.cost)
    address = resample_lines.address(x.dtype, lanes, known_taps, sink.form)
    return [sweep(machine, address, record, batch * height, channels, cycles)]

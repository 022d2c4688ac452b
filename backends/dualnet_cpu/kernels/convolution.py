"""Direct convolution, as a matrix product whose rows are read straight from the image."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

from dualnet.backend.strides import CHANNELS_LAST, Arrangement, View
from dualnet.ir.expr import F16, compute_dtype
from dualnet.ir.graph import Node
from dualnet.ir.layout import DTYPE_NAMES
from dualnet.ir.sizes import same
from dualnet.ops.convolution import Conv
from dualnet.ops.elementwise import unfuse
from dualnet.ops.window import Window, is_planar
from dualnet.schedule import Task
from dualnet_cpu.kernels.common.families import family
from dualnet_cpu.kernels.common.launch import CpuKernel, Launch, Lines, Machine, grid_offsets
from dualnet_cpu.kernels.common.products import (
    Band,
    Left,
    Right,
    Rows,
    Spans,
    group_spans,
    multiply,
    multiply_lines,
    packed,
)
from dualnet_cpu.kernels.common.sink import Sink, sink_of
from dualnet_cpu.kernels.common.strips import Tile, ranked_tiles

_FEW_CHANNELS = 4  # an image of so few, as a network's input is, is read in whatever order it lies


@family(Conv, accepts=is_planar, fuses=True)
def direct(node: Node, machine: Machine) -> Iterator[CpuKernel]:
    op, (x, weights), _, _ = unfuse(node)
    assert isinstance(op, Conv)
    reads = [CHANNELS_LAST if x.shape[1] > _FEW_CHANNELS else None, Arrangement(((0,), (2, 3, 1)))]
    for tile in ranked_tiles(machine, x.dtype, weights.shape[0] // op.groups):
        name = f"conv_{DTYPE_NAMES[x.dtype]}_{tile}"
        launches = partial(_launches, machine, op, tile)
        lines = partial(_lines, machine, op, tile) if weights.constant and op.groups == 1 else None
        yield CpuKernel(name=name, reads=reads, writes=[CHANNELS_LAST], launches=launches, lines=lines)


def _launches(machine: Machine, op: Conv, tile: Tile, task: Task) -> list[Launch]:
    return [multiply(machine, tile, *_operands(machine, op, tile, task, _is_signal(task.inputs[0], op.window)))]


def _is_signal(x: View, window: Window) -> bool:
    """Whether the image is one line. A job pads whole lines, so it is better taken as a column of many."""
    is_line = same((x.shape[2], window.size[0], window.before[0], window.after[0]), (1, 1, 0, 0))
    return is_line and same(x.strides[1], 1) and not same(window.before[1] + window.after[1], 0)


def _lines(machine: Machine, op: Conv, tile: Tile, task: Task, most: int) -> Lines:
    return multiply_lines(machine, tile, *_operands(machine, op, tile, task), most)


def _operands(
    machine: Machine, op: Conv, tile: Tile, task: Task, as_column: bool = False
) -> tuple[Left, Right, Spans, Sink]:
    (x, weights, *_), (output,), groups = task.inputs, task.outputs, op.groups
    features, depth = weights.shape[0] // groups, math.prod(weights.shape[1:])
    window, positions = op.window, output.shape[2:]
    if as_column:
        x, window, positions = x.transposed((0, 1, 3, 2)), window.along(1, 0), positions[::-1]
    left, channel_stride = _image_rows(x, window, positions, weights.shape[1])
    if constant := weights.buffer.constant:
        right = packed(machine, constant, tile, groups, features, lambda w: w.reshape(groups, features, depth).mT)
    else:
        size, step = weights.dtype.itemsize, weights.strides[0] * weights.dtype.itemsize
        right = Right(weights, features, features * step, size, step)
    spans = group_spans(groups, weights.shape[1] * channel_stride, right.matrix_stride, features)
    return left, right, spans, sink_of(task, (0, 2, 3), 1)


def _image_rows(x: View, window: Window, positions: tuple[int, ...], group_channels: int) -> tuple[Left, int]:
    """The windows as rows of a matrix, and the bytes between channels."""
    size, (batch, channels, height, width) = x.dtype.itemsize, x.shape
    image, channel, line, pixel = (stride * size for stride in x.strides)
    band, adjacent = None, window.size == (1, 1) and channel == size
    if not same(window.before + window.after, (0,) * 4) or (x.dtype == F16 and not adjacent):
        (top, left), (bottom, right) = window.before, window.after
        interleaved, size = channel == size, compute_dtype(x.dtype).itemsize
        planes, pixel_bytes = (1, channels * size) if interleaved else (channels, size)
        plane_bytes = (left + width + right) * pixel_bytes
        band = Band(
            padded_height=top + height + bottom,
            top=top,
            height=height,
            step=window.stride[0],
            span=window.span[0],
            image_stride=image,
            line_stride=line,
            planes=planes,
            plane_stride=channel,
            width=width,
            pixel_stride=pixel,
            pixel_bytes=pixel_bytes,
            left_bytes=left * pixel_bytes,
            plane_bytes=plane_bytes,
        )
        channel, line, pixel = size if planes == 1 else plane_bytes, planes * plane_bytes, pixel_bytes
        image = band.padded_height * line
    rows = Rows(batch, image, positions[0], line * window.stride[0], positions[1], pixel * window.stride[1])
    terms = (*window.size, group_channels)
    offsets = (
        None if adjacent else grid_offsets(terms, (window.dilation[0] * line, window.dilation[1] * pixel, channel))
    )
    return Left(x, rows, math.prod(terms), offsets, band), channel

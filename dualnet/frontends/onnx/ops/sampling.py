"""Interpolation at computed positions."""

from __future__ import annotations

import math
from typing import Literal

from dualnet.errors import require
from dualnet.frontends.onnx.ops.common import read_ints, require_rank
from dualnet.frontends.onnx.ops.windows import kernel_window, with_bias
from dualnet.frontends.onnx.registry import Ints, op
from dualnet.frontends.ops.indexing import iota
from dualnet.ir.expr import F64, compute_dtype
from dualnet.ir.graph import Value
from dualnet.ops.builder import Builder
from dualnet.ops.convolution import Conv
from dualnet.ops.sampling import Sample
from dualnet.ops.window import Window


@op("GridSample")
def grid_sample(
    b: Builder,
    x: Value,
    grid: Value,
    *,
    align_corners: bool = False,
    mode: Literal["linear", "nearest", "cubic", "bilinear", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Value:
    require_rank(x, 3)
    fits = grid.rank == x.rank and (grid.shape[0], grid.shape[-1]) == (x.shape[0], x.rank - 2)
    require(fits and grid.dtype.kind == "f", f"the grid {grid} does not suit the input {x}")
    axes = x.rank - 2
    points = b.reshape(grid, (grid.shape[0], math.prod(grid.shape[1:-1]), axes))
    sample = Sample(mode.removeprefix("bi"), padding_mode, align_corners, normalised=True)
    image = x if x.dtype.kind == "f" or mode == "nearest" else b.cast(x, compute_dtype(grid.dtype))
    samples = b.add(sample, image, b.narrow(points, 2, axes - 1, axes, -1))  # a grid names the last axis first
    return b.reshape(b.cast(samples, x.dtype), (*x.shape[:2], *grid.shape[1:-1]))


def _regular_points(b: Builder, window: Window, counts: Ints) -> Value:
    """(*counts, *window.size, axes): the cell that each tap of each window would read without an offset."""
    columns, rank = [], window.rank
    for axis in range(rank):
        starts = b.map("sub", b.map("mul", iota(b, counts[axis]), window.stride[axis]), window.before[axis])
        taps = b.map("mul", iota(b, window.size[axis]), window.dilation[axis])
        starts, taps = (b.reshape(x, (x.size, *[1] * (n - axis))) for x, n in ((starts, 2 * rank), (taps, rank)))
        columns.append(b.broadcast(b.map("add", starts, taps), (*counts, *window.size, 1)))
    return b.concat(columns, -1)


@op("DeformConv")
def deformable_conv(
    b: Builder,
    x: Value,
    weights: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = kernel_window(x, weights, kernel_shape=kernel_shape, strides=strides, dilations=dilations, pads=pads)
    (batch, channels, *image), counts = x.shape, window.positions(x.shape[2:])
    taps, points, planes = math.prod(window.size), math.prod(counts), batch * offset_group
    require(offset_group > 0 and channels % offset_group == 0, f"{x} does not divide into {offset_group} groups")
    require(weights.shape[1] * group == channels, f"the weights {weights} do not suit {x} in {group} groups")
    require(offsets.shape == (batch, offset_group * taps * window.rank, *counts), f"the offsets cannot be {offsets}")
    shifts = b.transpose(b.reshape(b.widen(offsets), (planes, taps, window.rank, points)), (0, 3, 1, 2))
    places = b.map("add", shifts, b.reshape(b.cast(_regular_points(b, window, counts), shifts.dtype), shifts.shape[1:]))
    image_planes = b.reshape(x, (planes, channels // offset_group, *image))
    samples = b.add(Sample("linear"), image_planes, b.reshape(places, (planes, points * taps, window.rank)))
    if mask:
        factors = b.transpose(b.reshape(mask, (planes, taps, points)), (0, 2, 1))
        samples = b.map("mul", samples, b.reshape(factors, (planes, 1, points * taps)))
    # Each window's samples lie side by side, so an ordinary convolution steps from one window's to the next's.
    conv = Conv(Window((taps,), (taps,), (1,), (0,), (0,)), group)
    y = b.add(
        conv, b.reshape(samples, (batch, channels, points * taps)), b.reshape(weights, (*weights.shape[:2], taps))
    )
    return with_bias(b, b.reshape(y, (batch, weights.shape[0], *counts)), bias)


@op("AffineGrid", since=20)
def affine_grid(b: Builder, theta: Value, size: Value, *, align_corners: bool = False) -> Value:
    sizes = read_ints(b, size)
    image, rank = sizes[2:], len(sizes) - 2
    fits = rank in (2, 3) and theta.shape == (sizes[0], rank, rank + 1) and min(sizes) >= 0
    require(fits, f"the matrices {theta} do not suit the size {list(sizes)}")
    grid = b.widen(b.reshape(b.narrow(theta, 2, rank, 1), (sizes[0], *[1] * rank, rank)))
    for axis, count in enumerate(image):
        step, first = (2 / max(count - 1, 1), -1.0) if align_corners else (2 / max(count, 1), 1 / max(count, 1) - 1)
        places = b.map("add", b.map("mul", b.cast(iota(b, count), F64), step), first)
        places = b.reshape(b.cast(places, grid.dtype), (count, *[1] * (rank - axis)))
        column = b.reshape(b.narrow(theta, 2, rank - 1 - axis, 1), (sizes[0], *[1] * rank, rank))
        grid = b.map(lambda total, place, factor: total + place * factor, grid, places, column)
    return b.cast(grid, theta.dtype)

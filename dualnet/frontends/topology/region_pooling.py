"""roi_pooling and psroi_pooling.

Bin edges are found with whole numbers, so that no backend's rounding can move an edge that lies on a cell border.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from dualnet.frontends.topology.arguments import choice, pair, real, whole
from dualnet.frontends.topology.operand import Operand
from dualnet.ir.expr import F32, I32, I64, Term, call, where
from dualnet.ir.graph import Shape, Value
from dualnet.ops.activations import clamp, round_away
from dualnet.ops.builder import Builder
from dualnet.ops.regions import PoolBins

_FAR = float(1 << 30)
"""Corners are limited to this, so that an infinite one cannot overflow."""
_SMALLEST_SIDE = 0.1


def roi_pooling(b: Builder, x: Operand, regions: Operand, size: Any, spatial_scale: float, mode: str) -> Value:
    grid, scale = pair("size", size, 1), real("spatial_scale", spatial_scale, positive=True)
    if choice("mode", mode, ("max", "bilinear")) == "bilinear":
        return _sample(b, x.image().floats(), _columns(b, regions), grid)

    def edge(bins: int, low: Term, high: Term, number: Term, _: Term) -> Term:
        first, last = (clamp(round_away(corner * scale), -_FAR, _FAR).cast(I64) for corner in (low, high))
        return first * bins + number * call("max", last - first + 1, 1)

    return _pool(b, PoolBins(), x.image().floats(), _columns(b, regions), grid, edge)


def psroi_pooling(b: Builder, x: Operand, regions: Operand, group_size: int, spatial_scale: float) -> Value:
    side, scale = whole("group_size", group_size, 1), real("spatial_scale", spatial_scale, positive=True)

    def edge(bins: int, low: Term, high: Term, number: Term, is_end: Term) -> Term:
        first, last = (clamp(round_away(corner), -_FAR, _FAR).cast(I64) for corner in (low, high))
        extent = last + 1 - first
        usual = (first * bins + number * extent).cast(F32) * scale
        tiny = (first * bins).cast(F32) * scale + number.cast(F32) * _SMALLEST_SIDE
        position = clamp(where(extent.cast(F32) * scale < _SMALLEST_SIDE, tiny, usual), -_FAR, _FAR)
        return where(is_end, call("ceil", position), call("floor", position)).cast(I64)

    return _pool(b, PoolBins(position_sensitive=True), x.image().floats(), _columns(b, regions), (side, side), edge)


def _columns(b: Builder, regions: Operand) -> list[Value]:
    """The image, x1, y1, x2 and y2 of the regions, each of shape (R, 1, 1)."""
    if regions.shape[1:] not in ((5, 1, 1), (5,)):
        raise regions.misfit("of shape (R, 5, 1, 1), with rows of (batch, x1, y1, x2, y2)")
    table = regions.numbers()
    table = b.reshape(table if table.dtype == np.float16 else b.cast(table, F32), (regions.shape[0], 5, 1))
    return [b.narrow(table, 1, column, 1) for column in range(5)]


def _images(b: Builder, batch: Value, count: int) -> Value:
    """Each region's image as int32, with 0 for an unused region. The gather turns any other index into an error."""

    def index(image: Term) -> Term:
        return where(call("eq", image, -1), 0, where(image >= 0, image, count)).cast(I32)

    return b.gather(b.constant(np.arange(count, dtype=I32)), b.map(index, batch), 0)


def _pool(b: Builder, op: PoolBins, x: Value, regions: list[Value], grid: Shape, edge: Callable[..., Term]) -> Value:
    """`edge(bins, low, high, number, is_end)` is the position of a numbered edge between two corners, times `bins`."""
    batch, x1, y1, x2, y2 = regions
    b.limits.check_tensor((batch.size, *grid), I64)

    def cell(bins: int, size: int, image: Term, low: Term, high: Term, number: Term, is_end: Term) -> Term:
        position = clamp(edge(bins, low, high, number, is_end), 0, size * bins)
        return where(call("eq", image, -1), 0, where(is_end, position + (bins - 1), position) / bins).cast(I32)

    is_end = b.constant([False, True])
    tables = [
        b.map(partial(cell, bins, size), batch, *corners, b.constant(np.arange(bins)[:, None] + [0, 1], I64), is_end)
        for bins, size, corners in zip(grid, x.shape[2:], [(y1, y2), (x1, x2)], strict=True)
    ]
    return b.add(op, x, b.reshape(_images(b, batch, x.shape[0]), (batch.size,)), *tables)


def _sample(b: Builder, x: Value, regions: list[Value], grid: Shape) -> Value:
    """Bilinear samples, as a gather of four neighbours and two rounds of blending. Features stay last throughout."""
    (count, features, height, width), rois = x.shape, regions[0].shape[0]
    b.limits.check_tensor((rois, *grid, 4, features), x.dtype)
    batch, x1, y1, x2, y2 = (b.reshape(column, (rois, 1, 1, 1)) for column in regions)
    rows = _Samples(b, y1, y2, height, (grid[0], 1, 1))
    columns = _Samples(b, x1, x2, width, (grid[1], 1))

    def pixel(image: Term, row: Term, column: Term, down: Term, right: Term) -> Term:
        row, column = call("min", row + down, height - 1), call("min", column + right, width - 1)
        return (image.cast(I64) * height + row) * width + column

    steps = b.constant([0, 0, 1, 1], I64), b.constant([0, 1, 0, 1], I64)
    indices = b.map(pixel, _images(b, batch, count), rows.cell, columns.cell, *steps)
    neighbours = b.gather(b.reshape(b.transpose(x, (0, 2, 3, 1)), (count * height * width, features)), indices, 0)

    def blend(image: Term, down: Term, right: Term, *cells: Term) -> Term:
        down, right = down.cast(cells[0].dtype), right.cast(cells[0].dtype)
        upper, lower = (left + (other - left) * right for left, other in (cells[:2], cells[2:]))
        return where(call("ne", image, -1) & (down >= 0) & (right >= 0), upper + (lower - upper) * down, 0)

    cells = [b.squeeze(b.narrow(neighbours, 3, corner, 1), 3) for corner in range(4)]
    return b.transpose(b.cast(b.map(blend, batch, rows.share, columns.share, *cells), x.dtype), (0, 3, 1, 2))


class _Samples:
    """Where the samples of one axis fall: the cell before each, and the next cell's share, or -1 outside the image."""

    def __init__(self, b: Builder, low: Value, high: Value, size: int, shape: Shape) -> None:
        along = b.constant(np.linspace(0, 1, shape[0]).reshape(shape) if shape[0] > 1 else 0.5, F32)

        def position(first: Term, last: Term, t: Term) -> Term:  # exact at both corners, and never beyond them
            return clamp(first * (1 - t) + last * t, call("min", first, last), call("max", first, last)) * (size - 1)

        def share(first: Term, last: Term, t: Term, cell: Term) -> Term:
            at = position(first, last, t)
            return where((at >= 0) & (at <= size - 1), call("max", at - cell.cast(F32), 0), -1)

        self.cell = b.map(lambda *terms: clamp(position(*terms), 0, size - 1).cast(I64), low, high, along)
        self.share = b.map(share, low, high, along, self.cell)

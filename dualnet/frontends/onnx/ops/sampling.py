"""Interpolation at computed positions, as one gather of all neighbours and a weighted sum."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from dualnet.errors import require
from dualnet.frontends.onnx.ops.common import move_axis, read_ints, require_rank
from dualnet.frontends.onnx.ops.resize import cubic_weight
from dualnet.frontends.onnx.ops.windows import kernel_window, with_bias
from dualnet.frontends.onnx.registry import Ints, op
from dualnet.frontends.ops.indexing import iota
from dualnet.frontends.ops.windows import window_cells
from dualnet.ir.expr import F64, I64, Term, call, compute_dtype, where
from dualnet.ir.graph import Value
from dualnet.ops.activations import clamp
from dualnet.ops.builder import Builder

_NEIGHBOURS = {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}


@dataclass(frozen=True)
class _Sampler:
    mode: str
    padding: str = "zeros"
    align_corners: bool = False

    def _reflect(self, at: Term, size: int) -> Term:
        low, width = (0, size - 1) if self.align_corners else (-0.5, size)
        if self.padding != "reflection" or not width:
            return at
        phase = call("mod", call("abs", at - low), 2 * width)
        return call("min", phase, 2 * width - phase) + low

    def _cell(self, size: int, at: Term, step: Term) -> Term:
        if self.mode == "nearest":
            return call("rint", self._reflect(at, size)) + step
        return self._reflect(call("floor", at) + step, size)

    def _index(self, size: int, outer: Term, at: Term, step: Term) -> Term:
        return outer * size + clamp(self._cell(size, at, step).cast(I64), 0, size - 1)

    def _weight(self, size: int, outer: Term, at: Term, step: Term) -> Term:
        distance, cell = call("abs", at - call("floor", at) - step), self._cell(size, at, step)
        if self.mode == "cubic":
            outer = outer * where(distance <= 1, *cubic_weight(distance, -0.75))
        elif self.mode == "linear":
            outer = outer * (1 - distance)
        return where((cell >= 0) & (cell <= size - 1), outer, 0) if self.padding == "zeros" else outer

    def sample(self, b: Builder, x: Value, positions: Sequence[Value]) -> Value:
        """(batch, points, channels), from (batch, channels, *image) and a (batch, points) position for each axis."""
        (batch, channels, *image), points = x.shape, positions[0].shape[1]
        dtype, steps = positions[0].dtype, _NEIGHBOURS[self.mode]
        rows, weights = b.reshape(iota(b, batch), (batch, 1, 1)), b.broadcast(b.constant(1, dtype), (1, 1, 1))
        for size, position in zip(image, positions, strict=True):
            operands = b.reshape(position, (batch, points, 1, 1)), b.constant(steps, dtype)
            shape = (batch, points, rows.shape[2] * len(steps))
            rows, weights = (
                b.reshape(b.map(partial(function, size), b.unsqueeze(outer, 3), *operands), shape)
                for function, outer in ((self._index, rows), (self._weight, weights))
            )
        cells = b.gather(b.reshape(move_axis(b, x, 1, -1), (batch * math.prod(image), channels)), rows, 0)
        cells = cells if x.dtype.kind == "f" or self.mode == "nearest" else b.cast(cells, dtype)
        terms = b.map(lambda v, w: where(call("eq", w, 0), 0, v * w.cast(v.dtype)), cells, b.unsqueeze(weights, 3))
        return b.cast(b.squeeze(terms if self.mode == "nearest" else b.reduce(terms, "sum", [2]), 2), x.dtype)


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
    points = b.reshape(b.widen(grid), (grid.shape[0], math.prod(grid.shape[1:-1]), x.rank - 2))

    def position(size: int, at: Term) -> Term:
        return (at + 1) / 2 * (size - 1) if align_corners else ((at + 1) * size - 1) / 2

    columns = [b.squeeze(b.narrow(points, 2, column, 1), 2) for column in reversed(range(x.rank - 2))]
    positions = [b.map(partial(position, size), at) for size, at in zip(x.shape[2:], columns, strict=True)]
    samples = _Sampler(mode.removeprefix("bi"), padding_mode, align_corners).sample(b, x, positions)
    return move_axis(b, b.reshape(samples, (*grid.shape[:-1], x.shape[1])), -1, 1)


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
    shifts = b.transpose(b.reshape(b.widen(offsets), (planes, taps, window.rank, points)), (2, 0, 3, 1))
    positions = []
    for axis, cells in enumerate(window_cells(window, counts)):
        regular = b.constant(np.broadcast_to(cells, (*counts, *window.size)).ravel(), compute_dtype(offsets.dtype))
        positions.append(b.map("add", b.reshape(b.narrow(shifts, 0, axis, 1), (planes, points * taps)), regular))
    samples = _Sampler("linear").sample(b, b.reshape(x, (planes, channels // offset_group, *image)), positions)
    columns = b.transpose(b.reshape(samples, (planes, points, taps, channels // offset_group)), (0, 3, 2, 1))
    if mask:
        columns = b.map("mul", columns, b.reshape(mask, (planes, 1, taps, points)))
    depth = weights.shape[1] * taps
    y = b.matmul(b.reshape(weights, (group, -1, depth)), b.reshape(columns, (batch, group, depth, points)))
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

"""Convolution and its transpose, over any number of axes. Kernels need only serve 2-D convolution."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dualnet.errors import ModelError, describe_shape
from dualnet.ir.expr import F64, compute_dtype
from dualnet.ir.graph import Op, Shape, Type, Value
from dualnet.ops.movement import last_axes
from dualnet.ops.window import Window
from dualnet.support.integers import ceil_div

if TYPE_CHECKING:
    from dualnet.ops.builder import Builder


def _check_operands(x: Value, weights: Value, window: Window, groups: int) -> None:
    window.validate(x.shape)
    if weights.shape[2:] != window.size or weights.rank != x.rank:
        raise ModelError(f"the weights {weights} do not suit a window of {describe_shape(window.size)}")
    if compute_dtype(x.dtype) != compute_dtype(weights.dtype):
        raise ModelError(f"the input is {x.dtype}, but the weights are {weights.dtype}")
    if groups < 1 or weights.shape[0] % groups:
        raise ModelError(f"{weights.shape[0]} output channels do not divide into {groups} groups")
    expected = weights.shape[1] * groups
    if x.shape[1] != expected:
        hint = " Is the input channels-last?" if x.shape[-1] == expected else ""
        raise ModelError(
            f"the weights expect {expected} input channels, but the input has {x.shape[1]} "
            f"(shape {describe_shape(x.shape)}).{hint}"
        )


def _mix_channels(pixels: np.ndarray, weights: np.ndarray, groups: int) -> np.ndarray:
    """One tap of a grouped convolution: (batch, in, ...) and (out, in / groups) give (batch, out, ...)."""
    (batch, _, *image), (features, depth) = pixels.shape, weights.shape
    grouped = weights.reshape(groups, features // groups, depth)
    columns = pixels.reshape(batch, groups, depth, math.prod(image))
    return (grouped * columns if depth == 1 else grouped @ columns).reshape(batch, features, *image)


@dataclass(frozen=True)
class Conv(Op):
    """Cross-correlation of (batch, in, ...) with weights (out, in / groups, ...). A bias is a `Map` that follows."""

    window: Window
    groups: int = 1
    direct: bool = False
    """Exact zeros and ties matter downstream, so a kernel must sum the plain products: no Winograd."""

    def infer(self, *inputs: Value) -> Type:
        x, weights = inputs
        _check_operands(x, weights, self.window, self.groups)
        return Type((x.shape[0], weights.shape[0], *self.window.positions(x.shape[2:])), x.dtype)

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        x, weights = (array.astype(F64) for array in arrays)
        counts = self.window.positions(x.shape[2:])
        total = np.zeros((len(x), len(weights), *counts))
        for tap, pixels in self.window.taps(x, counts, 0):
            total += _mix_channels(pixels, np.ascontiguousarray(last_axes(weights, tap)), self.groups)
        return total

    def decompose(self, b: Builder, *inputs: Value) -> Value | None:
        x, weights = inputs
        if self.window.rank == 1:
            flat = b.add(Conv(self.window.along(None, 0), self.groups), b.unsqueeze(x, 2), b.unsqueeze(weights, 2))
            return b.squeeze(flat, 2)
        return self._plane_by_plane(b, x, weights) if self.window.rank > 2 else None

    def _plane_by_plane(self, b: Builder, x: Value, weights: Value) -> Value:
        """The first sliding axis joins the batch, and its taps join the channels."""
        window, rest = self.window, range(3, x.rank)
        batch, depth = x.shape[0], window.positions(x.shape[2:])[0]
        before, after = ([0, 0, side[0]] + [0] * len(rest) for side in (window.before, window.after))
        x = b.pad(x, before, after)
        starts = range(0, window.span[0], window.dilation[0])
        planes = [b.unsqueeze(b.narrow(x, 2, start, depth, window.stride[0]), 2) for start in starts]
        stacked = b.transpose(b.concat(planes, 2), (0, 3, 1, 2, *(axis + 1 for axis in rest)))
        result = b.add(
            Conv(window.along(*range(1, window.rank)), self.groups),
            b.reshape(stacked, (batch * depth, -1, *x.shape[3:])),
            b.reshape(weights, (weights.shape[0], -1, *weights.shape[3:])),
        )
        return b.transpose(b.reshape(result, (batch, depth, *result.shape[1:])), (0, 2, 1, *rest))

    def terms(self, *inputs: Value) -> int:
        return math.prod(inputs[1].shape[1:])

    def flops(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> int:
        return 2 * self.terms(*inputs) * outputs[0].size


@dataclass(frozen=True)
class ConvTranspose(Op):
    """Adds `x[i] * weights[j]` into `out[i * stride + j * dilation - before]`, for an output image of `size`.

    Weights are (out, in / groups, ...), as for `Conv`. The window's `after` plays no part.
    """

    window: Window
    size: Shape
    groups: int = 1

    def infer(self, *inputs: Value) -> Type:
        x, weights = inputs
        _check_operands(x, weights, self.window, self.groups)
        if len(self.size) != self.window.rank or min(self.size) < 1:
            raise ModelError(f"the output size must be {self.window.rank} positive numbers, but is {self.size}")
        return Type((x.shape[0], weights.shape[0], *self.size), x.dtype)

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        x, weights = (array.astype(F64) for array in arrays)
        window = self.window
        reach = [max((count - 1) * step + 1, 0) for count, step in zip(x.shape[2:], window.stride, strict=True)]
        extents = zip(reach, window.span, window.before, self.size, strict=True)
        total = np.zeros((len(x), len(weights), *(max(far + span - 1, cut + n) for far, span, cut, n in extents)))
        for tap in itertools.product(*map(range, window.size)):
            cuts = zip(tap, window.dilation, reach, window.stride, strict=True)
            target = last_axes(total, (slice(i * gap, i * gap + far, step) for i, gap, far, step in cuts))
            target += _mix_channels(x, last_axes(weights, tap), self.groups)
        return last_axes(total, (slice(cut, cut + n) for cut, n in zip(window.before, self.size, strict=True)))

    def decompose(self, b: Builder, *inputs: Value) -> Value:
        """One ordinary convolution computes every phase of the stride as channels, which are then interleaved."""
        x, weights = inputs
        window, features, rank = self.window, weights.shape[0], self.window.rank
        taps = tuple(map(ceil_div, window.span, window.stride))
        for axis in range(rank):
            weights = self._split_phases(b, weights, axis, taps[axis])
        # Phases go outside the features of a group, so that interleaving moves whole pixels.
        phases = math.prod(window.stride)
        grouped = b.reshape(weights, (self.groups, features // self.groups, phases, -1))
        weights = b.reshape(b.transpose(grouped, (0, 2, 1, 3)), (features * phases, -1, *taps))
        halo, ones = tuple(count - 1 for count in taps), (1,) * rank
        y = b.add(Conv(Window(taps, ones, ones, halo, halo), self.groups), x, weights)

        image = y.shape[2:]
        y = b.reshape(y, (y.shape[0], self.groups, *window.stride, features // self.groups, *image))
        pairs = [axis for i in range(rank) for axis in (3 + rank + i, 2 + i)]
        full = [count * step for count, step in zip(image, window.stride, strict=True)]
        y = b.reshape(b.transpose(y, (0, *pairs, 1, 2 + rank)), (y.shape[0], *full, features))
        y = b.transpose(y, (0, rank + 1, *range(1, rank + 1)))
        missing = [max(0, cut + n - have) for cut, n, have in zip(window.before, self.size, full, strict=True)]
        return b.crop(b.pad(y, [0] * y.rank, [0, 0, *missing]), (0, 0, *window.before), (*y.shape[:2], *self.size))

    def _split_phases(self, b: Builder, weights: Value, axis: int, taps: int) -> Value:
        """Along one axis, turn (out, in, size) into (out * stride, in, taps), flipped and filled with zeros."""
        size, step, gap = self.window.size[axis], self.window.stride[axis], self.window.dilation[axis]
        offset = np.arange(step)[:, None] + step * np.arange(taps)[::-1]
        source = np.where((offset % gap == 0) & (offset // gap < size), offset // gap, size)
        one_zero = [int(other == 2 + axis) for other in range(weights.rank)]
        split = b.gather(b.pad(weights, [0] * weights.rank, one_zero), b.constant(source), 2 + axis)
        moved = b.transpose(split, (0, 2 + axis, *(other for other in range(1, split.rank) if other != 2 + axis)))
        return b.reshape(moved, (-1, *moved.shape[2:]))

    def terms(self, *inputs: Value) -> int:
        return math.prod(inputs[1].shape[1:])

    def flops(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> int:
        x, weights = inputs
        return 2 * weights.size * x.size // x.shape[1]

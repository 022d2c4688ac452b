"""Convolution and its transpose, over any number of axes. Kernels need only serve 2-D convolution."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dualnet.errors import ModelError, describe_shape
from dualnet.ir.expr import F64, compute_dtype
from dualnet.ir.graph import Op, Shape, Type, Value
from dualnet.ops.movement import last_axes
from dualnet.ops.window import Window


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

    def infer(self, x: Value, weights: Value) -> Type:
        _check_operands(x, weights, self.window, self.groups)
        return Type((x.shape[0], weights.shape[0], *self.window.positions(x.shape[2:])), x.dtype)

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        x, weights = (array.astype(F64) for array in arrays)
        counts = self.window.positions(x.shape[2:])
        total = np.zeros((len(x), len(weights), *counts))
        for tap, pixels in self.window.taps(x, counts, 0):
            total += _mix_channels(pixels, np.ascontiguousarray(last_axes(weights, tap)), self.groups)
        return total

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

    def infer(self, x: Value, weights: Value) -> Type:
        _check_operands(x, weights, self.window, self.groups)
        if len(self.size) != self.window.rank or any(size < 1 for size in self.size):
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

    def terms(self, *inputs: Value) -> int:
        return math.prod(inputs[1].shape[1:])

    def flops(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> int:
        x, weights = inputs
        return 2 * weights.size * x.size // x.shape[1]

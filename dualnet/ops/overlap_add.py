"""Adds up overlapping blocks by moves and sums alone, so that a NaN or an infinity stays where its block puts it."""

from __future__ import annotations

import math

from dualnet.ir.graph import Shape, Value
from dualnet.ops.builder import Builder
from dualnet.ops.window import Window
from dualnet.support.integers import ceil_div


def overlap_add(b: Builder, blocks: Value, window: Window, size: Shape) -> Value:
    """Adds `blocks[batch, feature, *j, *i]` into `out[i * stride + j * dilation - before]`, an image of `size`."""
    y = blocks
    for done, (stride, dilation) in enumerate(zip(window.stride, window.dilation, strict=True)):
        pair = 2, 2 + window.rank - done  # finished axes gather at the end
        y = b.transpose(y, (*(axis for axis in range(y.rank) if axis not in pair), *pair))
        lines = _along_lines(b, b.reshape(y, (math.prod(y.shape[:-2]), *y.shape[-2:])), stride, dilation)
        y = b.reshape(lines, (*y.shape[:-2], lines.shape[1]))
    return framed(b, y, window.before, size)


def _along_lines(b: Builder, x: Value, stride: int, dilation: int) -> Value:
    """From (lines, taps, blocks) to (lines, cells)."""
    (lines, taps, count), span = x.shape, (x.shape[1] - 1) * dilation + 1
    x = b.reshape(b.pad(b.unsqueeze(x, 2), [0] * 4, (0, 0, dilation - 1, 0)), (lines, taps * dilation, count))
    layers = ceil_div(span, stride)  # each holds one stride of every block, so its own cells do not overlap
    x = b.pad(b.narrow(x, 1, 0, span), [0] * 3, (0, layers * stride - span, layers))
    x = b.transpose(b.reshape(x, (lines, layers, stride, count + layers)), (0, 1, 3, 2))
    length = (count + layers - 1) * stride  # read in rows one stride shorter, each layer starts one stride later
    skewed = b.narrow(b.reshape(x, (lines, layers * (length + stride))), 1, 0, layers * length)
    return b.reduce(b.reshape(skewed, (lines, layers, length)), "sum", [1], keep_axes=False)


def framed(b: Builder, image: Value, starts: Shape, size: Shape) -> Value:
    """A part of an image, which has zeros beyond its end."""
    missing = [max(0, start + n - have) for start, n, have in zip(starts, size, image.shape[2:], strict=True)]
    return b.crop(b.pad(image, [0] * image.rank, [0, 0, *missing]), (0, 0, *starts), (*image.shape[:2], *size))

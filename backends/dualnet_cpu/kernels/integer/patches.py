"""Winograd's transforms in integers, where they lose nothing.

With the weights' transform scaled to whole numbers, both factors fit int16, and the sums come out times 4 for F(2x2)
and times 576 for F(4x4). They may wrap on the way. 576 is 64 * 9, and 9 has an inverse modulo 2**32, so the top 26 bits
of the result are the true sum wherever that fits into them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dualnet.ir.expr import F32, I32
from dualnet_cpu.codegen.dots import I16
from dualnet_cpu.codegen.emitter import Emitter
from dualnet_cpu.codegen.native import routine
from dualnet_cpu.codegen.vectors import Vec, Word
from dualnet_cpu.host.allocation import CACHE_LINE
from dualnet_cpu.kernels.common.patches import PatchAxis, list_pixels
from dualnet_cpu.kernels.integer.staging import Axis, Image
from dualnet_cpu.kernels.integer.sums import SUM_STRIDE

_FILTERS = {
    2: [[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]],
    4: [
        [6, 0, 0],
        [-4, -4, -4],
        [-4, 4, -4],
        [1, 2, 4],
        [1, -2, 4],
        [0, 0, 6],
    ],  # `_outputs` has the last row's other 4
}
_SHIFTS = {2: 2, 4: 6}
_NINTH = pow(9, -1, 1 << 32)


def sums_fit(size: int, weights: np.ndarray) -> bool:
    """For any codes and zero point. The weights are int8 by (feature, channel, y, x)."""
    one_sided = max(int(np.abs(side(weights, 0).sum((1, 2, 3), np.int64)).max()) for side in (np.maximum, np.minimum))
    return 255 * one_sided < 1 << 31 - _SHIFTS[size]


def transform_weights(size: int, weights: np.ndarray) -> np.ndarray:
    """As int16 by (point, channel, feature). float32 holds all that occurs exactly."""
    features, channels = weights.shape[:2]
    both_ways = np.kron(_FILTERS[size], _FILTERS[size]).astype(F32)
    return (
        (both_ways @ weights.transpose(2, 3, 1, 0).reshape(9, -1).astype(F32))
        .astype(I16)
        .reshape(-1, channels, features)
    )


def _points(d: Sequence[Vec]) -> list[Vec]:
    if len(d) == 4:
        return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]
    even, odd, near, far = d[4] - d[2] * 4, d[3] - d[1] * 4, d[4] - d[2], (d[3] - d[1]) * 2
    return [(d[0] - d[2]) * 4 + near, even + odd, even - odd, near + far, near - far, d[5] - d[3] - far * 2]


def _outputs(m: Sequence[Vec]) -> list[Vec]:
    total, difference = m[1] + m[2], m[1] - m[2]
    if len(m) == 4:
        return [m[0] + total, difference - m[3]]
    outer, across = m[3] + m[4], m[3] - m[4]
    return [m[0] + total + outer, difference + across * 2, total + outer * 4, difference + across * 8 + m[5] * 4]


def _both_ways(
    transform: Callable[[Sequence[Vec]], list[Vec]], cell: Callable[[int, int], Vec], side: int
) -> Iterator[tuple[int, int, Vec]]:
    columns = [transform([cell(y, x) for y in range(side)]) for x in range(side)]
    for y, row in enumerate(zip(*columns, strict=True)):
        for x, value in enumerate(transform(row)):
            yield y, x, value


class Patches(NamedTuple):
    """Consecutive patches of the batch, whose points lie in a buffer for each point."""

    image: Word
    first: Word
    total: Word
    points: Word
    point_stride: Word


def _each_patch(e: Emitter, size: int, patches: Patches) -> Iterator[tuple[Vec, Vec, Vec, Vec]]:
    """Its place in the block, its image, and the first line and pixel of its results."""
    image = e.read(Image, patches.image)
    down, across = ((e.read(Axis, axis).positions + size - 1) // size for axis in (image.down, image.across))
    for index in e.range(0, patches.total):
        line, pixel = (patches.first + index) // across, (patches.first + index) % across
        yield index, line // down, line % down * size, pixel * size


@routine
def spread_patches(e: Emitter, size: int, dtype: np.dtype) -> None:
    """The image has at least a vector of channels. `margin` is room for a pixel and a cache line."""
    *fields, row_stride, margin = e.arguments(len(Patches._fields) + 2)
    patches, side, lanes = Patches(*fields), size + 2, e.target.lanes(I16)
    image = e.read(Image, patches.image)
    down, across, zero = e.read(Axis, image.down), e.read(Axis, image.across), e.load(image.zero, dtype)
    for channel in e.range(0, image.channels, CACHE_LINE):
        e.store(margin + channel, zero.splat(CACHE_LINE))
    table = e.stack(8 * side * side)
    for index, number, top, left in _each_patch(e, size, patches):
        rows, columns = (
            PatchAxis(at - axis.before, axis.size, axis.stride) for at, axis in ((top, down), (left, across))
        )
        list_pixels(e, table, side, image.address + number * image.image_stride, rows, columns, margin)
        for unclamped in e.range(0, image.channels, lanes):
            channel = e.min(unclamped, image.channels - lanes)

            def pixel(y: int, x: int, channel: Vec = channel) -> Vec:
                return e.load(e.load(table + 8 * (y * side + x)) + channel, dtype, lanes).cast(I16) - zero.cast(I16)

            place = patches.points + index * row_stride + 2 * channel
            for _, _, value in _both_ways(_points, pixel, side):
                e.store(place, value)
                place = e.opaque(place + patches.point_stride)


@routine
def collect_patches(e: Emitter, size: int) -> None:
    """Turns the sums of some columns at each point into those of each pixel, and has them finished."""
    *fields, finish, sink, first_column, columns = e.arguments(len(Patches._fields) + 4)
    patches, side, lanes = Patches(*fields), size + 2, e.target.lanes(I32)
    image = e.read(Image, patches.image)
    height, width = (e.read(Axis, axis).positions for axis in (image.down, image.across))
    sums = e.stack(size * size * SUM_STRIDE)
    for index, number, top, left in _each_patch(e, size, patches):
        for offset in e.range(0, 4 * columns, 4 * lanes):
            place, cells = patches.points + index * SUM_STRIDE + offset, []
            for _ in range(side * side):
                cells.append(e.load(place, I32, lanes))
                place = e.opaque(place + patches.point_stride)
            # Along x first, which is the order in which the points were loaded.
            for x, y, value in _both_ways(_outputs, lambda x, y, cells=cells: cells[y * side + x], side):  # type: ignore[misc]
                e.store(
                    sums + (y * size + x) * SUM_STRIDE + offset,
                    (value * _NINTH if size == 4 else value) >> _SHIFTS[size],
                )
        for line in e.range(0, e.min(height - top, size)):
            row, pixels = (number * height + top + line) * width + left, e.min(width - left, size)
            e.call_routine(finish, sums + line * (size * SUM_STRIDE), sink, row, pixels, first_column, columns)

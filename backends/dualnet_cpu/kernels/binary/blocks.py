"""The routines that begin and end a block of a binary convolution, whichever way its bits are counted.

`gather` copies each pixel's window into a row of bits. A counting routine turns rows into *scores*, of which a sum is
`2 * score + bias`. It hands them to `deliver`, which writes bits or leaves the scores for a routine that writes floats.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dualnet.backend.strides import View
from dualnet.ir.expr import F32, I32
from dualnet.ir.layout import WORD_BITS
from dualnet.ops.binary import U32
from dualnet.ops.window import Window
from dualnet_cpu.codegen.emitter import U8, Emitter
from dualnet_cpu.codegen.native import routine
from dualnet_cpu.codegen.vectors import Vec, Word
from dualnet_cpu.kernels.common.launch import fitting_lanes
from dualnet_cpu.kernels.common.sink import Form, locate, runs

BLOCK_PIXELS = 128
SPARE_PIXELS = 16
"""Tiles and vectors may run so far past the end of a block."""
_UNROLLED = 4


class Geometry(NamedTuple):
    height: int
    width: int
    out_height: int
    out_width: int
    window_y: int
    window_x: int
    stride_y: int
    stride_x: int
    dilation_y: int
    dilation_x: int
    before_y: int
    before_x: int


def geometry(window: Window, x: View, output: View) -> Geometry:
    return Geometry._make(
        x.shape[2:] + output.shape[2:] + window.size + window.stride + window.dilation + window.before
    )


class Layer(NamedTuple):
    """The launch's record. Strides and offsets are bytes, and those that end in `_at` are into scratch space."""

    input: Any
    geometry: Geometry
    pixel_stride: int
    group_stride: int
    first_y: int
    last_y: int
    first_x: int
    last_x: int
    filter_bytes: int
    row_stride: int
    filters: Any
    features: int
    padded_features: int
    biases: Any
    row_kind_stride: int
    column_kind_stride: int
    output: Any
    """The words, or for floats a sink."""
    out_stride: int
    """From one pixel's words to the next, or for floats the number of all features."""
    score_stride: int
    tables: Any
    rows_at: int
    scores_at: int
    codes_at: int


class Block(NamedTuple):
    """The arguments of every routine here: some pixels, features of one group, and bytes of their rows."""

    layer: Word
    scratch: Word
    """It begins with a word for each pixel: where its biases start."""
    first: Word
    pixels: Word
    group: Word
    feature: Word
    features: Word
    column: Word
    """The place of `feature` in a row of scores."""
    start: Word
    length: Word


def begin(e: Emitter) -> tuple[Block, Any]:
    block = Block(*e.arguments(len(Block._fields)))
    return block, e.read(Layer, block.layer)


@routine
def gather(e: Emitter, window: tuple[int, int], tap_bytes: int, has_gaps: bool) -> None:
    """`has_gaps` says that the taps of a window's line are not adjacent in the input."""
    block, p = begin(e)
    g = e.read(Geometry, p.geometry)
    line = block.first // g.out_width
    x, y = e.variable(block.first % g.out_width), e.variable(line % g.out_height)
    line_stride, line_bytes = g.width * p.pixel_stride, window[1] * tap_bytes
    image = e.variable(p.input + line // g.out_height * g.height * line_stride + block.group * p.group_stride)
    done = e.variable(0)
    for _ in e.while_(lambda: done.value < block.pixels):
        top, stop = y.value * g.stride_y - g.before_y, e.min(g.out_width, x.value + block.pixels - done.value)
        rows_inside = (top >= 0) & (top + (g.window_y - 1) * g.dilation_y < g.height)
        row_biases = _kind(e, y.value, p.first_y, p.last_y) * p.row_kind_stride
        for column in e.range(x.value, stop):
            left, row = column * g.stride_x - g.before_x, block.scratch + p.rows_at + done.value * p.row_stride
            corner = image.value + top * line_stride + left * p.pixel_stride
            biases = row_biases + _kind(e, column, p.first_x, p.last_x) * p.column_kind_stride
            e.store(block.scratch + 8 * done.value, biases)
            done.value += 1
            for inside in e.either(rows_inside & (left >= 0) & (left + (g.window_x - 1) * g.dilation_x < g.width)):
                if inside and not has_gaps:
                    for i in _loop(e, window[0]):
                        _copy(e, row + i * line_bytes, corner + g.dilation_y * line_stride * i, line_bytes)
                    continue
                for i in e.range(0, window[0]):
                    for j in e.range(0, window[1]):
                        target = row + i * line_bytes + j * tap_bytes
                        source = corner + i * g.dilation_y * line_stride + j * g.dilation_x * p.pixel_stride
                        at_y, at_x = top + i * g.dilation_y, left + j * g.dilation_x
                        is_there = (at_y >= 0) & (at_y < g.height) & (at_x >= 0) & (at_x < g.width)
                        for there in [True] if inside else e.either(is_there):
                            _copy(e, target, source if there else None, tap_bytes)
        wraps = (y.value + 1).eq(g.out_height)
        x.value, y.value = e.constant(0), e.select(wraps, 0, y.value + 1)
        image.value += e.select(wraps, g.height * line_stride, 0)
    e.store(block.scratch + 8 * block.pixels, e.constant(0, lanes=SPARE_PIXELS))


def _kind(e: Emitter, position: Vec, first: Vec, last: Vec) -> Vec:
    return e.min(position, first) + e.max(position - last, 0)


def _loop(e: Emitter, count: int) -> Iterable[Vec | int]:
    return range(count) if count <= _UNROLLED else e.range(0, count)


def _copy(e: Emitter, target: Vec, source: Vec | None, nbytes: int) -> None:
    """Copy or clear. The last move overlaps the one before, so that nothing past the end is touched."""
    unit = fitting_lanes(nbytes, e.target.vector_bytes)

    def move(offset: Vec | int) -> None:
        e.store(target + offset, e.constant(0, U8, unit) if source is None else e.load(source + offset, U8, unit))

    for index in _loop(e, nbytes // unit):
        move(index * unit)
    if nbytes % unit:
        move(nbytes - unit)


def deliver(e: Emitter, block: Block, p: Any, pixel: Vec, scores: Sequence[Vec], planes: int, in_parts: bool) -> None:
    """Take one pixel's scores for the block's bytes. If rows come `in_parts`, they add up until the last."""
    dtype, lanes = scores[0].dtype, scores[0].lanes
    kept = block.scratch + p.scores_at + pixel * p.score_stride + block.column * dtype.itemsize
    places = [kept + index * lanes * dtype.itemsize for index in range(len(scores))]
    totals = [e.variable(score) for score in scores]

    def keep() -> None:
        for place, total in zip(places, totals, strict=True):
            e.store(place, total.value)

    if in_parts:
        with e.when(block.start > 0):
            for place, total in zip(places, totals, strict=True):
                total.value += e.load(place, dtype, lanes)
    if not planes:
        keep()
    elif not in_parts:
        _write_bits(e, block, p, pixel, scores, planes)
    else:
        for last in e.either((block.start + block.length).eq(p.filter_bytes)):
            if last:
                _write_bits(e, block, p, pixel, [total.value for total in totals], planes)
            else:
                keep()


def bit_limits(biases: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """What a score must exceed for `2 * score + bias >= 0`."""
    return (~(biases >> 1)).clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def _write_bits(e: Emitter, block: Block, p: Any, pixel: Vec, scores: Sequence[Vec], planes: int) -> None:
    dtype, per_word = scores[0].dtype, WORD_BITS // scores[0].lanes
    words = (p.features + WORD_BITS - 1) >> 5
    first_limit = block.group * planes * p.padded_features + block.feature
    limits = p.biases + e.load(block.scratch + 8 * pixel) + first_limit * dtype.itemsize
    output = p.output + (block.first + pixel) * p.out_stride + (block.group * words + (block.feature >> 5)) * 4 * planes
    for word in range(len(scores) // per_word):
        joined = _joined(scores[word * per_word : (word + 1) * per_word])
        # Only vectors of 64 features can overshoot by a whole word.
        exists = block.features > word * WORD_BITS if e.target.vector_bytes == 64 and word % 2 else None
        for plane in range(planes):
            limit = e.load(limits + (plane * p.padded_features + word * WORD_BITS) * dtype.itemsize, dtype, WORD_BITS)
            e.store(output + 4 * (word * planes + plane), (joined > limit).view(U32), mask=exists)


def _joined(parts: Sequence[Vec]) -> Vec:
    if len(parts) == 1:
        return parts[0]
    low, high = _joined(parts[: len(parts) // 2]), _joined(parts[len(parts) // 2 :])
    return low.shuffle(range(2 * low.lanes), high)


def _sums(e: Emitter, block: Block, p: Any, dtype: np.dtype, pixel: Vec, column: Vec) -> Vec:
    lanes = e.target.lanes(F32)
    scores = e.load(block.scratch + p.scores_at + pixel * p.score_stride + column * dtype.itemsize, dtype, lanes)
    biases = p.biases + e.load(block.scratch + 8 * pixel) + (block.group * p.padded_features + block.feature) * 4
    return (scores.cast(I32) * 2 + e.load(biases + column * 4, I32, lanes)).cast(F32)


@routine
def write_pixels(e: Emitter, dtype: np.dtype, form: Form) -> None:
    """Floats through a sink whose rows are pixels and whose columns are features."""
    block, p = begin(e)
    for top, before, count in runs(e, form, p.output, block.first, block.pixels):
        for row in e.range(0, count):
            cursor = top.down(row).right(block.group * p.features + block.feature)
            for column, mask in e.vectors(0, block.features, e.target.lanes(F32)):
                cursor.put(column, _sums(e, block, p, dtype, before + row, column), mask)


@routine
def write_planes(e: Emitter, dtype: np.dtype, form: Form) -> None:
    """Floats through a sink whose rows are images and features, and whose columns are an image's pixels."""
    block, p = begin(e)
    g = e.read(Geometry, p.geometry)
    lanes, area = e.target.lanes(F32), g.out_height * g.out_width
    done = e.variable(0)
    for _ in e.while_(lambda: done.value < block.pixels):
        image, start = (block.first + done.value) // area, (block.first + done.value) % area
        count = e.min(block.pixels - done.value, area - start)
        top, _ = locate(e, form, p.output, image * p.out_stride + block.group * p.features + block.feature)
        for column in e.range(0, block.features, lanes):
            for at, mask in e.vectors(0, count, lanes):
                corner = top.down(column).right(start + at)
                for row in range(lanes):  # lines this short are over before the CPU notices a pattern
                    corner.down(row).prefetch(count)
                square = [_sums(e, block, p, dtype, done.value + at + row, column) for row in range(lanes)]
                corner.put_tile([[vector] for vector in _transposed(square)], block.features - column, [mask])
        done.value += count


def _transposed(square: list[Vec]) -> list[Vec]:
    """In steps that are one instruction each: two unpacks within 128 bits, then swaps of whole such quarters."""
    lanes, square = len(square), list(square)
    for distance in (1 << power for power in range(lanes.bit_length() - 1)):
        if distance < 4:
            low = [
                (i & ~3) + (i % 4 // 2 if distance == 1 else i % 2) + lanes * bool(i & distance) for i in range(lanes)
            ]
            high = [index + 2 for index in low]
        else:
            low = [i - distance + lanes if i & distance else i for i in range(lanes)]
            high = [index + distance for index in low]
        for i in (i for i in range(lanes) if not i & distance):
            a, b = square[i], square[i + distance]
            square[i], square[i + distance] = a.shuffle(low, b), a.shuffle(high, b)
    return [square[i & ~3 | (0, 2, 1, 3)[i % 4]] for i in range(lanes)]

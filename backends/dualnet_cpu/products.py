"""The driver that convolutions and matrix products share, and how their work is cut into jobs."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from dualnet.constant import Constant
from dualnet.expr import compute_dtype
from dualnet.strides import View
from dualnet_cpu.codegen.native import driver
from dualnet_cpu.codegen.primitives import call, clear, copy, inlined, load, read, store
from dualnet_cpu.launch import CACHE_LINE, MAX_JOBS, Launch, Machine, ceil_div, job_count, round_up
from dualnet_cpu.sink import Sink
from dualnet_cpu.strips import Tile, pack_panel, pack_panels, strip, tile_of

_LARGEST_BLOCK_BYTES = 3 << 20


class Rows(NamedTuple):
    """Where the rows of the left matrix start, as three nested loops: images, lines and pixels. Strides are bytes."""

    images: int
    image_stride: int
    lines: int
    line_stride: int
    pixels: int
    pixel_stride: int


class Band(NamedTuple):
    """How to copy the lines that a block of rows reads into scratch space, with a border of zeros.

    The padded images are stacked into one tall image. Each line of it is `planes` stretches of pixels.
    """

    padded_height: int
    top: int
    height: int
    step: int
    span: int
    image_stride: int
    line_stride: int
    planes: int
    plane_stride: int
    width: int
    pixel_stride: int
    pixel_bytes: int
    left_bytes: int
    plane_bytes: int


class Left(NamedTuple):
    view: View
    rows: Rows
    depth: int
    term_offsets: np.ndarray | None = None
    """None where the terms of a row are adjacent."""
    band: Band | None = None
    """If given, `rows` and `term_offsets` describe the band."""


class Right(NamedTuple):
    """Matrices that are packed ahead, or that lie with these strides in bytes."""

    data: Any
    columns: int
    matrix_stride: int
    row_stride: int = 0
    column_stride: int = 0


class Split(NamedTuple):
    """A job is a block of rows times a group of panels. With `rows_outside`, consecutive jobs share their rows."""

    row_blocks: int
    groups: int
    rows_outside: bool


class _Product(NamedTuple):
    strip: int
    tail_strip: int
    pack: int
    sink: Any
    a: Any
    rows: Any
    band: Any
    term_offsets: Any
    depth: int
    b: Any
    b_row_stride: int
    b_column_stride: int
    spans: Any
    span_count: int
    row_count: int
    columns: int
    tile_rows: int
    width: int
    panel_bytes: int
    row_blocks: int
    groups: int
    rows_outside: int
    panel_at: int
    band_at: int


class _Span(NamedTuple):
    """One of the independent products: a convolution's group, or a matrix of a batch."""

    a_offset: int
    b_offset: int
    first_row: int
    first_column: int


@inlined
def _list_rows(rows: Rows, first: int, count: int, table: int) -> None:
    pixel, line, image = first % rows.pixels, first // rows.pixels % rows.lines, first // rows.pixels // rows.lines
    while count:
        start, length = image * rows.image_stride + line * rows.line_stride, min(count, rows.pixels - pixel)
        for index in range(length):
            store(table + 8 * index, start + (pixel + index) * rows.pixel_stride)
        table, count, pixel, line = table + 8 * length, count - length, 0, line + 1
        if line == rows.lines:
            line, image = 0, image + 1


@inlined
def _first_line(band: Band, rows: Rows, row: int) -> int:
    line = row // rows.pixels
    return line // rows.lines * band.padded_height + line % rows.lines * band.step


@inlined
def _copy_band(band: Band, source: int, target: int, first_line: int, stop_line: int) -> None:
    filled = band.width * band.pixel_bytes
    for line in range(first_line, stop_line):
        y = line % band.padded_height - band.top
        start = source + line // band.padded_height * band.image_stride + y * band.line_stride
        for _ in range(band.planes):
            if not 0 <= y < band.height:
                clear(target, band.plane_bytes)
            else:
                clear(target, band.left_bytes)
                inside = target + band.left_bytes
                if band.pixel_stride == band.pixel_bytes:
                    copy(inside, start, filled)
                else:
                    for x in range(band.width):
                        copy(inside + x * band.pixel_bytes, start + x * band.pixel_stride, band.pixel_bytes)
                clear(inside + filled, band.plane_bytes - band.left_bytes - filled)
            start, target = start + band.plane_stride, target + band.plane_bytes


@driver
def product_job(arguments: int, job: int, scratch: int) -> int:
    p = read(_Product, arguments)
    rows, units = read(Rows, p.rows), p.span_count * p.groups
    block, unit = (job // units, job % units) if p.rows_outside else (job % p.row_blocks, job // p.row_blocks)
    tiles, panels = (p.row_count + p.tile_rows - 1) // p.tile_rows, (p.columns + p.width - 1) // p.width
    first = tiles * block // p.row_blocks * p.tile_rows
    count = min(tiles * (block + 1) // p.row_blocks * p.tile_rows, p.row_count) - first
    table, a, is_new = scratch + CACHE_LINE, p.a, load(scratch) != block + 1
    store(scratch, block + 1)
    if is_new:
        _list_rows(rows, first, count, table)
    if p.band:
        band = read(Band, p.band)
        line = _first_line(band, rows, first)
        if is_new:
            _copy_band(band, a, scratch + p.band_at, line, _first_line(band, rows, first + count - 1) + band.span)
        a = scratch + p.band_at - line * band.planes * band.plane_bytes
    span, group = read(_Span, p.spans + 32 * (unit // p.groups)), unit % p.groups
    for index in range(panels * group // p.groups, panels * (group + 1) // p.groups):
        column = index * p.width
        columns, panel, ahead = min(p.width, p.columns - column), p.b + span.b_offset, p.panel_bytes
        if p.pack:
            source, panel, ahead = panel + column * p.b_column_stride, scratch + p.panel_at, 0
            call(p.pack, panel, source, p.depth, columns, p.b_row_stride, p.b_column_stride)
        else:
            panel += index * p.panel_bytes
        routine = p.strip if columns == p.width else p.tail_strip
        left, row, column = a + span.a_offset, span.first_row + first, span.first_column + column
        call(routine, left, table, p.term_offsets, p.depth, panel, ahead, p.sink, 0, row, count, column, columns)
    return 0


def split_product(
    machine: Machine, tile: Tile, rows: int, row_bytes: int, depth: int, columns: int, spans: int
) -> Split:
    """Threads share out whichever matrix is larger, so that each reads only its part of that one."""
    tiles, panels = ceil_div(rows, tile.rows), ceil_div(columns, tile.width)
    cycles = spans * rows * panels * tile.vectors * (depth + 8) / 2
    jobs = ceil_div(job_count(machine, cycles, spans * tiles * panels), spans)
    weight_bytes = depth * columns * 4
    by_panels = weight_bytes > rows * row_bytes
    block_bytes = _LARGEST_BLOCK_BYTES if weight_bytes > machine.l2_bytes else machine.l2_bytes // 4
    row_blocks = ceil_div(rows * (row_bytes + (0 if weight_bytes > machine.l2_bytes else 4 * columns)), block_bytes)
    if not by_panels:  # each block reads all weights, which a few tiles must pay for
        row_blocks = max(row_blocks, min(jobs, tiles // 4))
    row_blocks = max(row_blocks, ceil_div(jobs, panels) if panels < 2 * machine.threads else 1)
    if row_blocks > 1 and spans == 1 and not by_panels:
        row_blocks = round_up(row_blocks, machine.threads)
    row_blocks = max(1, min(row_blocks, tiles, MAX_JOBS // spans))
    groups = min(ceil_div(jobs, row_blocks), panels, MAX_JOBS // (spans * row_blocks))
    return Split(row_blocks, groups, rows_outside=True)


def packed(
    machine: Machine, constant: Constant, tile: Tile, how: Hashable, columns: int, matrices: Callable[..., np.ndarray]
) -> Right:
    """`matrices(array)` turns the constant into (count, depth, columns). `how` must identify that function."""
    tail = round_up(columns % tile.width, tile.lanes)
    data = machine.weights.get(constant, (how, tile.width), lambda array: pack_panels(matrices(array), tile, tail))
    return Right(data, columns, data.strides[0])


def multiply(machine: Machine, tile: Tile, left: Left, right: Right, spans: np.ndarray, sink: Sink) -> Launch:
    """`spans` has a `_Span` in each row."""
    dtype, rows, band = left.view.dtype, left.rows, left.band
    row_count, size = rows.images * rows.lines * rows.pixels, compute_dtype(dtype).itemsize
    live, adjacent, rest = isinstance(right.data, View), left.term_offsets is None, right.columns % tile.width
    if live:  # its width may change with the input's shape, which must not change the code
        tail, masked = tile, tile.vectors
    else:
        tail = tile_of(machine.target, dtype, ceil_div(rest, tile.lanes) or tile.vectors)
        masked = int(rest % tile.lanes > 0)
    row_bytes = min(
        left.depth * dtype.itemsize, abs(rows.pixel_stride) * (band.planes * band.step if band else 1) or 1 << 40
    )
    split = split_product(machine, tile, row_count, row_bytes, left.depth, right.columns, len(spans))
    block_rows = ceil_div(ceil_div(row_count, tile.rows), split.row_blocks) * tile.rows
    panel_bytes = left.depth * tile.width * size
    panel_at = round_up(CACHE_LINE + 8 * block_rows, CACHE_LINE)
    band_at = panel_at + round_up(panel_bytes, CACHE_LINE) * live
    record = _Product(
        strip=strip.address(dtype, tile, adjacent, 0, sink.form) if live or right.columns >= tile.width else 0,
        tail_strip=strip.address(dtype, tail, adjacent, masked, sink.form) if live or rest else 0,
        pack=pack_panel.address(right.data.dtype, tile) if live else 0,
        sink=sink.words,
        a=left.view,
        rows=rows,
        band=band,
        term_offsets=left.term_offsets,
        depth=left.depth,
        b=right.data,
        b_row_stride=right.row_stride,
        b_column_stride=right.column_stride,
        spans=np.ascontiguousarray(spans, np.int64),
        span_count=len(spans),
        row_count=row_count,
        columns=right.columns,
        tile_rows=tile.rows,
        width=tile.width,
        panel_bytes=panel_bytes,
        row_blocks=split.row_blocks,
        groups=split.groups,
        rows_outside=split.rows_outside,
        panel_at=panel_at,
        band_at=band_at,
    )
    scratch = band_at + (_band_bytes(band, rows, block_rows) if band else 0)
    return Launch(product_job, record, len(spans) * split.row_blocks * split.groups, scratch)


def _band_bytes(band: Band, rows: Rows, block_rows: int) -> int:
    line_ends = ceil_div(block_rows - 1, rows.pixels)
    image_ends = min(ceil_div(line_ends, rows.lines), rows.images - 1)
    lines = line_ends * band.step + image_ends * max(band.padded_height - rows.lines * band.step, 0) + band.span
    return min(lines, rows.images * band.padded_height) * band.planes * band.plane_bytes

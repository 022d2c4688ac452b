"""The outer loop that convolutions and matrix products share, and how their work is cut into jobs."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from dualnet.backend.strides import View
from dualnet.ir.constant import Constant
from dualnet.ir.expr import F16, compute_dtype
from dualnet.ir.sizes import deferred, largest, smallest
from dualnet.support.integers import ceil_div, round_up
from dualnet_cpu.codegen.native import outer_loop
from dualnet_cpu.codegen.primitives import call, clear, copy, inlined, load, read, store
from dualnet_cpu.host.allocation import CACHE_LINE
from dualnet_cpu.kernels.common.launch import MAX_JOBS, Launch, Lines, Machine, job_count, whichever
from dualnet_cpu.kernels.common.sink import Sink
from dualnet_cpu.kernels.common.storage import narrowest
from dualnet_cpu.kernels.common.strips import Factors, Panel, Place, Tile, pack_panel, pack_panels, strip, tile_of
from dualnet_cpu.kernels.common.sweep import Block
from dualnet_cpu.kernels.common.widening import widen_rows, widen_run

_LARGEST_BLOCK_BYTES, _BANDED_BLOCK_BYTES = 3 << 20, 64 << 10
_STREAMED_WEIGHTS = 1 << 16  # a matrix of so many comes from memory, since a network's other layers displace it
_ROWS_OF_LOADING = 4  # fewer rows take as long as so many, since they wait for their weights
_FEW_ROWS = 16  # up to so many rows wait for memory, and more for their multiplications


class Rows(NamedTuple):
    """Where the rows of the left matrix start, as three nested loops: images, lines and pixels. Strides are bytes."""

    images: int
    image_stride: int
    lines: int
    line_stride: int
    pixels: int
    pixel_stride: int

    @property
    def total(self) -> int:
        return self.images * self.lines * self.pixels


class Band(NamedTuple):
    """How to copy the lines that a block of rows reads into scratch space, with a border of zeros.

    The padded images are stacked into one tall image. Each line of it is `planes` runs of pixels. Halves become
    float32 on the way: strides describe the image, and counts of bytes the copy.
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
    stays_cached: bool = False


class Spans(NamedTuple):
    table: np.ndarray
    """A `_Span` in each row."""
    total: int


class Split(NamedTuple):
    """A job is a block of rows times a group of panels."""

    row_blocks: int
    groups: int
    panels_outside: bool = False
    """Whether consecutive jobs share their panels, and not their rows."""


class _Product(NamedTuple):
    multiply_rows: int
    strip: int
    tail_strip: int
    pack: int
    widen_panel: int
    widen_left: int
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
    block_rows: int
    columns: int
    tile_rows: int
    width: int
    tail_width: int
    panel_bytes: int
    row_blocks: int
    groups: int
    panels_outside: bool
    fetches_rows: bool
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
def _copy_run(widen: int, target: int, source: int, nbytes: int) -> None:
    if widen:
        call(widen, target, source, nbytes // 4)
    else:
        copy(target, source, nbytes)


@inlined
def _copy_band(band: Band, widen: int, source: int, target: int, first_line: int, stop_line: int) -> None:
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
                if band.pixel_stride * (2 if widen else 1) == band.pixel_bytes:
                    _copy_run(widen, inside, start, filled)
                else:
                    for x in range(band.width):
                        _copy_run(widen, inside + x * band.pixel_bytes, start + x * band.pixel_stride, band.pixel_bytes)
                clear(inside + filled, band.plane_bytes - band.left_bytes - filled)
            start, target = start + band.plane_stride, target + band.plane_bytes


@outer_loop
def multiply_rows(
    arguments: int, first: int, count: int, unit: int, is_new: int, scratch: int, source_shift: int, shift: int
) -> int:
    """Some rows times one group of panels. Unless they are new, the scratch space already describes them."""
    p = read(_Product, arguments)
    rows, table, a = read(Rows, p.rows), scratch + CACHE_LINE, p.a + source_shift
    span, group = read(_Span, p.spans + 32 * (unit // p.groups)), unit % p.groups
    widens_rows = p.widen_left and not p.band
    if is_new or (widens_rows and p.span_count > 1):
        _list_rows(rows, first, count, table)
        if widens_rows:
            call(p.widen_left, scratch + p.band_at, a + span.a_offset, table, count, p.depth)
    if p.band:
        band = read(Band, p.band)
        line = _first_line(band, rows, first)
        if is_new:
            stop = _first_line(band, rows, first + count - 1) + band.span
            _copy_band(band, p.widen_left, a, scratch + p.band_at, line, stop)
        a = scratch + p.band_at - line * band.planes * band.plane_bytes
    start = scratch + p.band_at if widens_rows else a + span.a_offset
    panels = (p.columns + p.width - 1) // p.width
    for index in range(panels * group // p.groups, panels * (group + 1) // p.groups):
        column = index * p.width
        columns, panel = min(p.width, p.columns - column), p.b + span.b_offset
        ahead, nbytes = panel + (index + 1) * p.panel_bytes, 0 if p.pack else p.panel_bytes
        if p.fetches_rows:  # the weights stay in cache, so each panel fetches its share of the next block instead
            nbytes = count * rows.pixel_stride // panels
            ahead = a + load(table + 8 * count - 8) + rows.pixel_stride + index * nbytes
        if p.pack:
            source, panel = panel + column * p.b_column_stride, scratch + p.panel_at
            call(p.pack, panel, source, p.depth, columns, p.b_row_stride, p.b_column_stride)
        else:
            panel += index * p.panel_bytes
        if p.widen_panel:
            width = p.width if columns == p.width else p.tail_width
            call(p.widen_panel, scratch + p.panel_at, panel, p.depth * width)
            panel = scratch + p.panel_at
        routine = p.strip if columns == p.width else p.tail_strip
        left = Factors(start, next=start, row_offsets=table, term_offsets=p.term_offsets, depth=p.depth)
        place = Place(p.sink, shift, span.first_row + first, count, span.first_column + column, columns)
        call(routine, left, Panel(panel, ahead, nbytes), place)
    return 0


@outer_loop
def product_job(arguments: int, job: int, scratch: int) -> int:
    p = read(_Product, arguments)
    units = p.span_count * p.groups
    block, unit = (job % p.row_blocks, job // p.row_blocks) if p.panels_outside else (job // units, job % units)
    tiles = (p.row_count + p.tile_rows - 1) // p.tile_rows
    first = tiles * block // p.row_blocks * p.tile_rows
    count = min(tiles * (block + 1) // p.row_blocks * p.tile_rows, p.row_count) - first
    call(p.multiply_rows, arguments, first, count, unit, load(scratch) != block + 1, scratch, 0, 0)
    store(scratch, block + 1)
    return 0


@outer_loop
def product_lines(block: Block) -> int:
    """The block's rows are lines of the image. It always computes all columns."""
    p = read(_Product, block.arguments)
    pixels, most = read(Rows, p.rows).pixels, p.block_rows
    for first in range(block.first_row * pixels, block.stop_row * pixels, most):
        count, shifts = min(most, block.stop_row * pixels - first), (block.source_shift, block.target_shift)
        call(p.multiply_rows, block.arguments, first, count, 0, 1, block.scratch, shifts)
    return 0


@deferred
def split_product(
    machine: Machine, tile: Tile, rows: int, row_bytes: int, depth: int, columns: int, spans: int, ending: int = 8
) -> Split:
    """Threads share out whichever matrix is larger, so that each reads only its part of that one.

    Finishing a sum costs as much as `ending` more terms.
    """
    tiles, panels = ceil_div(rows, tile.rows), ceil_div(columns, tile.width)
    cycles = spans * max(rows, _ROWS_OF_LOADING) * panels * tile.vectors * (depth + ending) / 2
    jobs = job_count(machine, cycles, spans * tiles * panels)
    if rows <= _ROWS_OF_LOADING:  # each core keeps its own weights and little else crosses, so shorter jobs pay
        jobs = max(jobs, min(job_count(machine, 2 * cycles, spans * tiles * panels), machine.threads))
    jobs = ceil_div(jobs, spans)
    weight_bytes = depth * columns * 4
    most_blocks = min(tiles, MAX_JOBS // spans)
    if weight_bytes > machine.l2_bytes // 2:  # each block streams all the weights, so blocks must be long
        row_blocks = ceil_div(rows * row_bytes, _LARGEST_BLOCK_BYTES)
    else:
        row_blocks = ceil_div(rows * (row_bytes + 4 * columns), machine.l2_bytes // 4)
    panels_outside = weight_bytes > rows * row_bytes and (row_blocks == 1 or weight_bytes > machine.l2_bytes // 8)
    if panels_outside and rows * row_bytes <= _LARGEST_BLOCK_BYTES:
        units = panels * spans  # where they are few, cut the rows too, so that all threads get equal shares
        uneven = jobs > 1 and units < 4 * machine.threads
        row_blocks = machine.threads // math.gcd(units, machine.threads) if uneven else 1
        is_tall = tiles >= 16 and weight_bytes <= machine.l2_bytes // 2
        if machine.target.is_xeon and is_tall and jobs > 1 and units >= 2 * machine.threads >= 8:
            row_blocks, panels_outside = 2, False  # weights are fetched ahead, but rows come late from other cores
    else:
        panels_outside = False
        if weight_bytes <= machine.l2_bytes // 2 or panels < machine.threads:
            row_blocks = max(row_blocks, min(jobs, tiles // 4))
        if jobs > 1 and spans == 1:
            row_blocks = round_up(row_blocks, machine.threads)
    row_blocks = min(row_blocks, most_blocks)
    return Split(row_blocks, min(ceil_div(jobs, row_blocks), panels, MAX_JOBS // (spans * row_blocks)), panels_outside)


def packed(
    machine: Machine,
    constant: Constant,
    tile: Tile,
    how: Hashable,
    columns: int,
    matrices: Callable[..., np.ndarray],
    may_narrow: bool = False,
) -> Right:
    """`matrices(array)` turns the constant into (count, depth, columns). `how` must identify that function."""

    def pack(array: np.ndarray) -> np.ndarray:
        narrows = may_narrow and math.prod(array.shape[-2:]) >= _STREAMED_WEIGHTS
        stored = narrowest(array, machine.target) if narrows else compute_dtype(array.dtype)
        return pack_panels(machine.slabs, matrices(array), tile, round_up(columns % tile.width, tile.lanes), stored)

    data = machine.weights.get(constant, (how, tile.width), pack)
    return Right(data, columns, data.strides[0])


def group_spans(groups: int, a_stride: int, b_stride: int, features: int) -> Spans:
    """Of a convolution, whose groups read the same rows."""
    return Spans(_group_table(groups, (a_stride * (groups > 1), b_stride, 0, features)), groups)


@deferred
def _group_table(groups: int, steps: tuple[int, ...]) -> np.ndarray:
    return np.outer(np.arange(groups, dtype=np.int64), steps)


def multiply(machine: Machine, tile: Tile, left: Left, right: Right, spans: Spans, sink: Sink) -> Launch:
    rows, band = left.rows, left.band
    fresh_bytes = abs(rows.pixel_stride) * (band.planes * band.step if band else 1)  # what each next row adds
    row_bytes = left.depth * compute_dtype(left.view.dtype).itemsize
    if band or left.view.dtype != F16:  # else each row gets a copy of its own
        row_bytes = smallest(row_bytes, fresh_bytes or 1 << 40)
    split = split_product(machine, tile, rows.total, row_bytes, left.depth, right.columns, spans.total)
    block_rows = ceil_div(ceil_div(rows.total, tile.rows), split.row_blocks) * tile.rows
    record, scratch = _describe(machine, tile, left, right, spans, sink, split, block_rows)
    return Launch(product_job, record, spans.total * split.row_blocks * split.groups, scratch)


def multiply_lines(
    machine: Machine, tile: Tile, left: Left, right: Right, spans: Spans, sink: Sink, most: int
) -> Lines:
    row_bytes = 4 * (left.depth + right.columns)
    block_rows = smallest(
        most * left.rows.pixels, largest(_BANDED_BLOCK_BYTES // row_bytes // tile.rows, 8) * tile.rows
    )
    record, scratch = _describe(machine, tile, left, right, spans, sink, Split(1, 1), block_rows)
    return Lines(product_lines.address(), record, scratch)


def _describe(
    machine: Machine, tile: Tile, left: Left, right: Right, spans: Spans, sink: Sink, split: Split, block_rows: int
) -> tuple[_Product, int]:
    """The record, and the bytes of scratch space for blocks of so many rows."""
    dtype, halves, rows, band = compute_dtype(left.view.dtype), left.view.dtype == F16, left.rows, left.band
    live, adjacent, rest = isinstance(right.data, View), left.term_offsets is None, right.columns % tile.width
    if live:  # its width may change with the input's shape, which must not change the code
        tail, masked = tile, tile.vectors
    else:
        tail = tile_of(machine.target, dtype, ceil_div(rest, tile.lanes) or tile.vectors)
        masked = int(rest % tile.lanes > 0)
    if rows.total == 1:
        tile, tail = tile._replace(rows=1), tail._replace(rows=1)
    stored = dtype if live else right.data.dtype
    is_far = (
        not live and left.depth * right.columns >= _STREAMED_WEIGHTS and (stored != dtype or not right.stays_cached)
    )
    streams = is_far and _are_few(rows.total)
    widens_panels = (stored != dtype) * (1 - streams)

    def strip_of(size: Tile, masked: int) -> int:
        return whichever(
            streams, lambda few: strip.address(dtype, size, adjacent, masked, sink.form, stored if few else None)
        )

    assert adjacent or band or not halves
    panel_at = round_up(CACHE_LINE + 8 * block_rows, CACHE_LINE)
    band_at = panel_at + round_up(left.depth * tile.width * dtype.itemsize, CACHE_LINE) * (live or widens_panels)
    record = _Product(
        multiply_rows=multiply_rows.address(),
        strip=strip_of(tile, 0) if live or right.columns >= tile.width else 0,
        tail_strip=strip_of(tail, masked) if live or rest else 0,
        pack=pack_panel.address(right.data.dtype, tile) if live else 0,
        widen_panel=whichever(widens_panels, lambda widens: widen_run.address(stored) if widens else 0),
        widen_left=0 if not halves else widen_run.address(F16) if band else widen_rows.address(),
        sink=sink.words,
        a=left.view,
        rows=rows,
        band=band,
        term_offsets=left.term_offsets,
        depth=left.depth,
        b=right.data,
        b_row_stride=right.row_stride,
        b_column_stride=right.column_stride,
        spans=spans.table,
        span_count=spans.total,
        row_count=rows.total,
        block_rows=block_rows,
        columns=right.columns,
        tile_rows=tile.rows,
        width=tile.width,
        tail_width=tail.width,
        panel_bytes=left.depth * tile.width * stored.itemsize,
        row_blocks=split.row_blocks,
        groups=split.groups,
        panels_outside=split.panels_outside,
        fetches_rows=adjacent and not (band or halves) and _reads_rows_once(machine, split),
        panel_at=panel_at,
        band_at=band_at,
    )
    return record, band_at + (_band_bytes(band, rows, block_rows) if band else halves * block_rows * left.depth * 4)


@deferred
def _band_bytes(band: Band, rows: Rows, block_rows: int) -> int:
    line_ends = ceil_div(block_rows - 1, rows.pixels)
    image_ends = min(ceil_div(line_ends, rows.lines), rows.images - 1)
    lines = line_ends * band.step + image_ends * max(band.padded_height - rows.lines * band.step, 0) + band.span
    return min(lines, rows.images * band.padded_height) * band.planes * band.plane_bytes


@deferred
def _are_few(rows: int) -> bool:
    return rows <= _FEW_ROWS


@deferred
def _reads_rows_once(machine: Machine, split: Split) -> bool:
    return split.groups == 1 and split.row_blocks > 2 * machine.threads

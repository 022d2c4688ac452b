"""The inner loop of every matrix product: a strip of rows times one packed panel of columns, tile by tile.

A panel holds `depth` rows of a tile's width, one after the other. The left matrix is never packed: a table gives each
row's offset and, unless they are adjacent, another gives each term's offset within a row. That covers convolution too.

A long sum is taken in parts. That keeps each part of the panel in L1 while the tiles pass it, and it rounds less.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import chain, product
from typing import NamedTuple

import numpy as np

from dualnet.ir.expr import F32, compute_dtype
from dualnet.support.integers import ceil_div
from dualnet_cpu.codegen.emitter import Emitter, Variable
from dualnet_cpu.codegen.native import routine
from dualnet_cpu.codegen.vectors import Vec, Word
from dualnet_cpu.host.allocation import CACHE_LINE, Slabs
from dualnet_cpu.host.target import Target
from dualnet_cpu.kernels.common.launch import Machine
from dualnet_cpu.kernels.common.sink import Cursor, Form, runs
from dualnet_cpu.kernels.common.storage import load_stored, stored_as
from dualnet_cpu.kernels.common.transposing import turned

# For each count of vector registers: a tile's width in vectors, its rows, and the share of the peak that it reaches.
_TILES = {16: {1: (8, 0.7), 2: (6, 1.0), 3: (4, 0.97)}, 32: {1: (8, 0.55), 2: (8, 0.9), 3: (8, 0.99), 4: (6, 1.0)}}
_UNROLL = 4
_GROUP_TILES = 42  # whose unfinished sums wait on the stack; the last two may be the low tiles of a ragged end
_LONE_PART_TERMS = 128  # a lone row reads its panel once, so its parts serve accuracy alone
STREAM_AHEAD = 1536
"""The bytes by which a stream of weights is fetched ahead. A core gets far more from memory in several streams."""


class Tile(NamedTuple):
    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def __str__(self) -> str:
        return f"{self.rows}x{self.width}"


class Factors(NamedTuple):
    """The rows of the left matrix. With a private sink, `strip` fetches those that lie alike at `next`."""

    address: Word
    next: Word
    row_offsets: Word
    term_offsets: Word
    depth: Word


class Panel(NamedTuple):
    """While it multiplies by this one, `strip` fetches the bytes at `ahead`, evenly over its time."""

    address: Word
    ahead: Word
    ahead_bytes: Word


class Place(NamedTuple):
    """The part of a sink that the product fills."""

    sink: Word
    shift: Word
    first_row: Word
    rows: Word
    column: Word
    columns: Word


def tile_of(target: Target, dtype: np.dtype, vectors: int) -> Tile:
    return Tile(_TILES[target.registers][vectors][0], vectors, target.lanes(compute_dtype(dtype)))


def ranked_tiles(machine: Machine, dtype: np.dtype, columns: int, narrow_tail: bool = True) -> list[Tile]:
    """The best first. The count of rows plays no part, so that one packing serves every input shape."""
    target, choices = machine.target, _TILES[machine.target.registers]
    needed = ceil_div(columns, target.lanes(compute_dtype(dtype)))

    def time(vectors: int) -> float:
        panels, rest = divmod(needed, vectors)
        tail = rest if narrow_tail or not rest else vectors
        return panels * vectors / choices[vectors][1] + (tail and tail / choices[tail][1])

    return [tile_of(target, dtype, vectors) for vectors in sorted(choices, key=time) if vectors <= needed]


def pack_panels(slabs: Slabs, matrices: np.ndarray, tile: Tile, tail_width: int, stored: np.dtype) -> np.ndarray:
    """Each (depth, columns) matrix as whole panels, and then one of `tail_width` for any columns left."""
    count, depth, columns = matrices.shape
    whole = columns - columns % tile.width
    packed = slabs.zeros((count, depth * (whole + (tail_width if whole < columns else 0))), stored)
    matrices = stored_as(matrices, stored)
    panels = packed[:, : depth * whole].reshape(count, -1, depth, tile.width)
    source = matrices[:, :, :whole].reshape(count, depth, -1, tile.width).transpose(0, 2, 1, 3)
    slabs.fill(panels.shape[1], panels.nbytes, lambda part: np.copyto(panels[:, part], source[:, part], "unsafe"))
    if whole < columns:
        packed[:, depth * whole :].reshape(count, depth, tail_width)[:, :, : columns - whole] = matrices[:, :, whole:]
    return packed


@routine
def pack_panel(e: Emitter, dtype: np.dtype, tile: Tile) -> None:
    """The same for one panel of a matrix that is known only at run time."""
    panel, source, depth, columns, row_stride, column_stride = e.arguments(6)
    size = compute_dtype(dtype).itemsize
    first_row = e.variable(0)
    if compute_dtype(dtype) == F32:  # the columns of a transposed matrix, as of keys, are turned in registers
        with e.when(row_stride.eq(dtype.itemsize) & column_stride.ne(dtype.itemsize)):
            first_row.value = depth & -4
            for start in e.range(0, tile.width, tile.lanes):
                lines = [source + e.min(start + lane, columns - 1) * column_stride for lane in range(tile.lanes)]
                for row in e.range(0, first_row.value, 4):
                    pieces = [[e.load(line + row * dtype.itemsize, dtype, 4) for line in lines[i::4]] for i in range(4)]
                    for index, values in enumerate(turned(pieces)):
                        e.store(panel + ((row + index) * tile.width + start) * size, values)
    for adjacent in e.either(column_stride.eq(dtype.itemsize)):
        for start in e.range(0, tile.width, tile.lanes):
            first = source + e.select(start < columns, start, 0) * column_stride
            for whole in e.either(start + tile.lanes <= columns):
                mask, stride = None if whole else e.first_lanes(columns - start, tile.lanes), column_stride
                for row in e.range(first_row.value, depth):
                    values = e.load(first + row * row_stride, dtype, tile.lanes, mask, None if adjacent else stride)
                    e.store(panel + (row * tile.width + start) * size, values)


@routine
def strip(
    e: Emitter, dtype: np.dtype, tile: Tile, adjacent: bool, masked: int, form: Form, streamed: np.dtype | None = None
) -> None:
    """`dtype` is the left matrix's. The last `masked` vectors of a row may reach past the place's columns.

    `streamed` is the type of a panel that comes straight from memory to a few rows, which use it as fast as it arrives.
    """
    (a, next_a, row_offsets, term_offsets, depth), panel, output = e.records(Factors, Panel, Place)
    sink, shift, first_row, rows, column, columns = output
    computed = compute_dtype(dtype)
    stored = computed if streamed is None else streamed
    vector_bytes, row_bytes = tile.lanes * computed.itemsize, tile.width * stored.itemsize
    zero = e.constant(0, computed, tile.lanes)
    lone = tile.rows == 1  # a lone row would wait for each sum in turn, so it keeps several
    is_long_enough = e.target.registers > 16 and not lone and not e.target.is_xeon  # to hide its own counting
    unroll = 1 if is_long_enough else _UNROLL
    sums = [[e.variable(zero) for _ in range(tile.vectors)] for _ in range(unroll if lone else tile.rows)]
    fetches = max(2, tile.vectors * vector_bytes // CACHE_LINE) if unroll > 1 else 1
    fetches = fetches if streamed is None else ceil_div(unroll * row_bytes, CACHE_LINE)
    chances = (rows + tile.rows - 1) // tile.rows * (depth // unroll) * fetches
    group_rows = (_GROUP_TILES - 2) * tile.rows
    most_terms = _LONE_PART_TERMS if lone else e.target.l1_bytes * 2 // 3 // row_bytes & -unroll
    parts = e.max((depth + most_terms * 3 // 4) // most_terms, 1)
    part_terms = (depth + parts * unroll - 1) // (parts * unroll) * unroll
    # Where one group of tiles passes over the panel, the next parts of this panel come before the next panel.
    if_near = e.min(panel.ahead, panel.address + part_terms * row_bytes * 2)
    ahead = e.select(panel.ahead.eq(panel.address + depth * row_bytes) & (rows <= group_rows), if_near, panel.ahead)
    fetched, fetch_step = e.variable(ahead), e.min(panel.ahead_bytes // e.max(chances, 1) + 1, CACHE_LINE)

    def add_term(starts: list[Vec], term: Vec, index: Vec, totals: list[list[Variable]]) -> None:
        """`index` is the term once more, as an opaque value."""
        offset = index * dtype.itemsize if adjacent else e.load(term_offsets + term * 8)
        first, step = panel.address + term * row_bytes, row_bytes // tile.vectors
        weights = [load_stored(e, first + index * step, stored, tile.lanes) for index in range(tile.vectors)]
        for start, row in zip(starts, totals, strict=False):
            factor = e.load(start + offset, dtype).splat(tile.lanes)
            for weight, total in zip(weights, row, strict=True):
                total.value = e.settled(e.fma(factor, weight, total.value))

    def add_quarters(starts: list[Vec], first: Vec, stop: Vec) -> None:
        """Each of a lone row's sums takes a quarter of the panel, as a stream that goes on in the next panel."""
        quarter = depth // unroll
        near = e.min(quarter * row_bytes, STREAM_AHEAD)
        for term in e.range(first, stop):
            onward = e.select(term * row_bytes + near < quarter * row_bytes, 0, (depth - quarter) * row_bytes)
            for index in range(unroll):
                own = e.opaque(term) + index * quarter
                for line in range(0, row_bytes, CACHE_LINE):
                    e.prefetch(panel.address + own * row_bytes + (near + onward) + line)
                add_term(starts, own, own, sums[index : index + 1])

    def multiply(table: Vec, start: Vec, stop: Vec, height: int) -> None:
        starts = [a + e.load(table + 8 * row) for row in range(height)]
        step = 1 if e.target.is_xeon and height < tile.rows else unroll  # a ragged end is not worth the compile time
        whole = stop - ((stop - start) & (step - 1))
        own_fetches = 0 if lone else ceil_div(fetches * step, unroll)  # a lone row's own loads keep the cache busy
        chains = [sums[index : index + 1] for index in range(unroll)] if lone else [sums] * step
        in_quarters = lone and streamed is not None
        if in_quarters:
            add_quarters(starts, start // unroll, whole // unroll)
        for term in () if in_quarters else e.range(start, whole, step):
            for index in range(own_fetches):
                e.prefetch(fetched.value + fetch_step * index)
            fetched.value += fetch_step * own_fetches
            hidden = e.opaque(term)
            for line in range(0, step * height * dtype.itemsize * form.private, CACHE_LINE):
                e.prefetch(starts[0] + (next_a - a) + hidden * (height * dtype.itemsize) + line)
            for index, totals in enumerate(chains):
                add_term(starts, term + index, hidden + index, totals)
        for term in e.range(whole, stop) if step > 1 else ():
            add_term(starts, term, e.opaque(term), sums)
        for first, second, third, fourth in zip(*sums, strict=True) if lone else ():
            first.value = (first.value + second.value) + (third.value + fourth.value)

    heights = sorted({tile.rows, *(height for height in (6, 4, 3, 2, 1) if height < tile.rows)}, reverse=True)
    results, tile_bytes = sums[: tile.rows], tile.rows * tile.vectors * vector_bytes
    unfinished = e.stack(_GROUP_TILES * tile_bytes)

    def add_part(corner: Cursor, table: Vec, left: Vec, start: Vec, parked: Vec) -> Vec:
        """One tile's share of the terms from `start`. Returns how many rows it took of those that are left."""
        stop = e.min(start + part_terms, depth)
        places = [(total, parked + i * vector_bytes) for i, total in enumerate(chain.from_iterable(results))]
        with e.when(stop.eq(depth)):
            for row, line in product(range(tile.rows * (not form.private)), line_starts):
                corner.down(row).prefetch(line)
        for total in chain.from_iterable(sums):
            total.value = zero
        height = _tallest(e, heights, left, partial(multiply, table, start, stop))
        with e.when(start > 0):
            for total, place in places:
                total.value += e.load(place, computed, tile.lanes)
        for is_last in e.either(stop.eq(depth)):
            if is_last:
                counts = [columns - index * tile.lanes for index in range(tile.vectors - masked, tile.vectors)]
                masks = [None] * (tile.vectors - masked) + [e.first_lanes(count, tile.lanes) for count in counts]
                corner.put_tile([[total.value for total in row] for row in results], height, masks)
            else:
                for total, place in places:
                    e.store(place, total.value)
        return height

    line_starts = range(0, tile.width, CACHE_LINE // computed.itemsize)
    for top, before, count in runs(e, form, sink, first_row, rows, shift):
        for group in e.range(0, count, group_rows):
            for start in e.range(0, depth, part_terms):
                done, stop, parked = e.variable(group), e.min(group + group_rows, count), e.variable(unfinished)
                for _ in e.while_(lambda: done.value < stop):  # noqa: B023
                    corner, table = top.right(column).down(done.value), row_offsets + (before + done.value) * 8
                    done.value += add_part(corner, table, stop - done.value, start, parked.value)
                    parked.value += tile_bytes


def _tallest(e: Emitter, heights: list[int], rows: Vec, emit: Callable[[int], None]) -> Vec:
    """Branch to `emit(height)` for the first height that `rows` reach, and return it."""
    if len(heights) == 1:
        emit(heights[0])
        return e.constant(heights[0])
    chosen = e.variable(heights[0])
    for reached in e.either(rows >= heights[0]):
        if reached:
            emit(heights[0])
        else:
            chosen.value = _tallest(e, heights[1:], rows, emit)
    return chosen.value

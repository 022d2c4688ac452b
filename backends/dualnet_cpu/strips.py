"""The inner loop of every matrix product: a strip of rows times one packed panel of columns, tile by tile.

A panel holds `depth` rows of a tile's width, one after the other. The left matrix is never packed: a table gives each
row's offset and, unless they are adjacent, another gives each term's offset within a row. That covers convolution too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dualnet.expr import compute_dtype
from dualnet_cpu.codegen.emitter import Emitter, Variable
from dualnet_cpu.codegen.native import routine
from dualnet_cpu.codegen.vectors import Vec
from dualnet_cpu.launch import CACHE_LINE, Machine, aligned_zeros, ceil_div
from dualnet_cpu.machine import Target
from dualnet_cpu.sink import Form, runs

# For each count of vector registers: a tile's width in vectors, its rows, and the share of the peak that it reaches.
_TILES = {16: {1: (8, 0.7), 2: (6, 1.0), 3: (4, 0.97)}, 32: {1: (8, 0.55), 2: (8, 0.9), 3: (8, 0.99), 4: (6, 1.0)}}
_UNROLL = 4
_LONE_ROW_BLOCK = 128  # terms that are summed by themselves, so that a long fully connected layer rounds little


class Tile(NamedTuple):
    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def __str__(self) -> str:
        return f"{self.rows}x{self.width}"


def tile_of(target: Target, dtype: np.dtype, vectors: int) -> Tile:
    return Tile(_TILES[target.registers][vectors][0], vectors, target.lanes(compute_dtype(dtype)))


def ranked_tiles(machine: Machine, dtype: np.dtype, columns: int, depth: int, narrow_tail: bool = True) -> list[Tile]:
    """The best first. The count of rows plays no part, so that one packing serves every input shape."""
    target, choices = machine.target, _TILES[machine.target.registers]
    needed = ceil_div(columns, target.lanes(compute_dtype(dtype)))

    def time(vectors: int) -> float:
        panels, rest = divmod(needed, vectors)
        tail = rest if narrow_tail or not rest else vectors
        spills = depth * vectors * target.vector_bytes > machine.l2_bytes // 2  # then a panel does not stay in L2
        return (panels * vectors / choices[vectors][1] + (tail and tail / choices[tail][1])) * (1.15 if spills else 1)

    return [tile_of(target, dtype, vectors) for vectors in sorted(choices, key=time) if vectors <= needed]


def pack_panels(matrices: np.ndarray, tile: Tile, tail_width: int) -> np.ndarray:
    """Each (depth, columns) matrix as whole panels, and then one of `tail_width` for any columns left."""
    count, depth, columns = matrices.shape
    whole = columns - columns % tile.width
    packed = aligned_zeros(
        (count, depth * (whole + (tail_width if whole < columns else 0))), compute_dtype(matrices.dtype)
    )
    panels = packed[:, : depth * whole].reshape(count, -1, depth, tile.width)
    panels[...] = matrices[:, :, :whole].reshape(count, depth, -1, tile.width).transpose(0, 2, 1, 3)
    if whole < columns:
        packed[:, depth * whole :].reshape(count, depth, tail_width)[:, :, : columns - whole] = matrices[:, :, whole:]
    return packed


@routine
def pack_panel(e: Emitter, dtype: np.dtype, tile: Tile) -> None:
    """The same for one panel of a matrix that is known only at run time."""
    panel, source, depth, columns, row_stride, column_stride = e.arguments(6)
    size = compute_dtype(dtype).itemsize
    for adjacent in e.either(column_stride.eq(dtype.itemsize)):
        for start in e.range(0, tile.width, tile.lanes):
            first = source + e.select(start < columns, start, 0) * column_stride
            for whole in e.either(start + tile.lanes <= columns):
                mask = None if whole else e.first_lanes(columns - start, tile.lanes)
                for row in e.range(0, depth):
                    values = e.load(
                        first + row * row_stride, dtype, tile.lanes, mask, None if adjacent else column_stride
                    )
                    e.store(panel + (row * tile.width + start) * size, values)


@routine
def strip(e: Emitter, dtype: np.dtype, tile: Tile, adjacent: bool, masked: int, form: Form) -> None:
    """`dtype` is the left matrix's. The last `masked` vectors of a row may reach past `columns`.

    Meanwhile it fetches the `ahead` bytes that follow the panel, where the next one lies.
    """
    a, row_offsets, term_offsets, depth, panel, ahead, sink, shift, first_row, rows, column, columns = e.arguments(12)
    computed = compute_dtype(dtype)
    vector_bytes = tile.lanes * computed.itemsize
    zero = e.constant(0, computed, tile.lanes)
    sums = [[e.variable(zero) for _ in range(tile.vectors)] for _ in range(tile.rows)]
    unrolled = depth & -_UNROLL
    fetches = max(1, tile.vectors * vector_bytes // CACHE_LINE)
    fetch_step = e.min(
        ahead // e.max((rows + tile.rows - 1) // tile.rows * (depth // _UNROLL) * fetches, 1) + 1, CACHE_LINE
    )
    fetched = e.variable(panel + depth * (tile.vectors * vector_bytes))

    def add_term(starts: list[Vec], term: Vec, index: Vec, totals: list[list[Variable]]) -> None:
        """`index` is the term once more, as an opaque value."""
        offset = index * dtype.itemsize if adjacent else e.load(term_offsets + term * 8)
        first = panel + term * (tile.vectors * vector_bytes)
        weights = [e.load(first + index * vector_bytes, computed, tile.lanes) for index in range(tile.vectors)]
        for start, row in zip(starts, totals, strict=False):
            factor = e.load(start + offset, dtype).splat(tile.lanes)
            for weight, total in zip(weights, row, strict=True):
                total.value = e.fma(factor, weight, total.value)

    def multiply(table: Vec, height: int) -> None:
        starts = [a + e.load(table + 8 * row) for row in range(height)]
        # A lone row would wait for each sum in turn, so it keeps several, which also rounds less.
        chains = [sums[index : index + 1] for index in range(_UNROLL)] if height == 1 else [sums] * _UNROLL

        def add_terms(start: Vec | int, stop: Vec) -> None:
            for term in e.range(start, stop, _UNROLL):
                for index in range(fetches):
                    e.prefetch(fetched.value + fetch_step * index)
                fetched.value += fetch_step * fetches
                hidden = e.opaque(term)
                for index, chain in enumerate(chains):
                    add_term(starts, term + index, hidden + index, chain)

        if height == 1:
            blocks = [e.variable(zero) for _ in range(tile.vectors)]
            for start in e.range(0, unrolled, _LONE_ROW_BLOCK):
                add_terms(start, e.min(unrolled, start + _LONE_ROW_BLOCK))
                for total, first, second, third, fourth in zip(blocks, *sums[:_UNROLL], strict=True):
                    total.value += (first.value + second.value) + (third.value + fourth.value)
                    first.value = second.value = third.value = fourth.value = zero
            for total, first in zip(blocks, sums[0], strict=True):
                first.value = total.value
        else:
            add_terms(0, unrolled)
        for term in e.range(unrolled, depth):
            add_term(starts, term, e.opaque(term), sums)

    heights = sorted({tile.rows, *(height for height in (6, 4, 3, 2, 1) if height < tile.rows)}, reverse=True)
    for top, before, count in runs(e, form, sink, first_row, rows, shift):
        done, corner = e.variable(0), top.right(column)
        for _ in e.while_(lambda: done.value < count):  # noqa: B023
            for total in (total for row in sums for total in row):
                total.value = zero
            table = row_offsets + (before + done.value) * 8
            height = _tallest(e, heights, count - done.value, lambda height: multiply(table, height))  # noqa: B023
            masks = [
                e.first_lanes(columns - index * tile.lanes, tile.lanes) if index >= tile.vectors - masked else None
                for index in range(tile.vectors)
            ]
            corner.down(done.value).put_tile([[total.value for total in row] for row in sums], height, masks)
            done.value += height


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

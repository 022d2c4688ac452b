"""A job's outer loop and routines. After a patch's last point comes a word that says whether to sum it directly."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dualnet.ir.expr import F32, I32, I64
from dualnet_cpu.codegen.emitter import Emitter
from dualnet_cpu.codegen.native import outer_loop, routine
from dualnet_cpu.codegen.primitives import call, inlined, load, read, store
from dualnet_cpu.codegen.vectors import Vec
from dualnet_cpu.host.allocation import CACHE_LINE
from dualnet_cpu.kernels.common.patches import PatchAxis, list_pixels
from dualnet_cpu.kernels.common.sink import Form, locate
from dualnet_cpu.kernels.common.strips import Factors, Panel, Place, Tile
from dualnet_cpu.kernels.common.sweep import Block, block_of
from dualnet_cpu.kernels.winograd.transforms import collect, spread

_NO_ENERGY = float(np.finfo(F32).tiny)  # sums start here, so that none is subnormal, which is slow on some CPUs


class Winograd(NamedTuple):
    spread: int
    strip: int
    tap_strip: int
    collect: int
    sink: Any
    product_sink: Any
    x: Any
    image_stride: int
    line_stride: int
    pixel_stride: int
    height: int
    width: int
    top: int
    left: int
    border: Any
    channels: int
    features: int
    output_height: int
    output_width: int
    patches_down: int
    patches_across: int
    patches: int
    points: int
    weights: Any
    panel_width: int
    row_offsets: Any
    row_stride: int
    point_stride: int
    product_stride: int
    is_shared: bool
    shared: Any
    """The transformed input, if an earlier phase has made it."""
    blocks: int
    groups: int
    spread_at: int
    gains: Any
    most_energy_ratio: Any
    size: int
    tap_offsets: Any
    taps_at: int
    """Where in scratch space a patch that is summed directly has the products of each tap, and then its table."""


def _corner(w: Winograd, patch: Vec, size: int) -> tuple[Vec, Vec, Vec]:
    """A patch's image, and its first line and pixel in the output."""
    line = patch // w.patches_across
    return line // w.patches_down, line % w.patches_down * size, patch % w.patches_across * size


class _Energies:
    """Of a patch's rim and its four quarters, lane by lane."""

    def __init__(self, e: Emitter, size: int) -> None:
        self._e, self._size, self._none = e, size, e.constant(_NO_ENERGY, F32, e.target.lanes(F32))
        self._quarters = {(row, column): e.variable(self._none) for row in (0, 1) for column in (0, 1)}
        self._rim = e.variable(self._none)
        self._squares: dict[Any, Vec] = {}

    def add_column(self, column: int, values: Sequence[Vec], gains: Vec) -> None:
        """One vector of channels of the patch's columns, from left to right. `gains` is the address of theirs."""
        e, size, half = self._e, self._size, self._size // 2
        for row, value in enumerate(values):
            part = self._quarters.get(((row - 1) // half, (column - 1) // half), self._rim)
            self._squares[part] = e.fma(value, value, self._squares.pop(part, self._none))
            if (row, column) == (size + 1, size + 1) or (part is not self._rim and row % half == column % half == 0):
                part.value = e.fma(self._squares.pop(part), e.load(gains, F32, value.lanes), part.value)

    def are_even(self, w: Winograd, top: Vec, left: Vec) -> Vec:
        e, half = self._e, self._size // 2
        total, weakest = self._rim.value.fold(Vec.__add__), e.constant(np.inf, F32)
        for (row, column), quarter in self._quarters.items():
            energy = quarter.value.fold(Vec.__add__)
            has_outputs = (top + row * half < w.output_height) & (left + column * half < w.output_width)
            total, weakest = total + energy, e.min(weakest, e.select(has_outputs, energy, np.inf))
        return total < weakest * Vec.cast(w.most_energy_ratio, I32).view(F32)


@routine
def spread_patches(e: Emitter, size: int, dtype: np.dtype) -> None:
    """Swept over patches. Patch 0 would go to `shared`, or else to the address given as scratch."""
    block, side, lanes = block_of(e), size + 2, e.target.lanes(F32)
    w, table = e.read(Winograd, block.arguments), e.stack(8 * side * side)
    origin = e.select(w.is_shared.ne(0), w.shared, block.scratch)
    for patch in e.range(block.first_row, block.stop_row):
        image, top, left = _corner(w, patch, size)
        down, across = (
            PatchAxis(top - w.top, w.height, w.line_stride),
            PatchAxis(left - w.left, w.width, w.pixel_stride),
        )
        list_pixels(e, table, side, w.x + image * w.image_stride, down, across, w.border)
        energies = _Energies(e, size)
        for unclamped in e.range(0, w.channels, lanes):
            channel = e.min(unclamped, w.channels - lanes)  # the last vector repeats a few channels
            source, offset = channel * dtype.itemsize, channel * 4
            columns = []
            for j in range(side):
                values = [e.load(e.load(table + 8 * (i * side + j)) + source, dtype, lanes) for i in range(side)]
                energies.add_column(j, values, w.gains + offset)
                columns.append(spread(values, size))
            target = origin + patch * w.row_stride + offset
            for row_values in zip(*columns, strict=True):
                for value in spread(row_values, size):
                    e.store(target, value)
                    target += w.point_stride
        uneven = ~energies.are_even(w, top, left)
        e.store(origin + patch * w.row_stride + w.point_stride * side**2, uneven.cast(I64))


@routine
def collect_patches(e: Emitter, size: int, tile: Tile, ragged: bool, form: Form) -> None:
    """With `direct`, there is one patch, and its products are those of each tap and output."""
    arguments, products, first, stop, column, direct = e.arguments(6)
    w, side, lanes = e.read(Winograd, arguments), size + 2, tile.lanes
    result_bytes = 4 * size * size * tile.width
    results = e.stack(result_bytes)
    masks = [
        e.first_lanes(w.features - column - index * lanes, lanes) if ragged else None for index in range(tile.vectors)
    ]

    def add_taps() -> None:
        for offset in e.range(0, result_bytes, 4 * lanes):
            taps = [e.load(products + tap * result_bytes + offset, F32, lanes) for tap in range(9)]
            e.store(results + offset, sum(taps[1:], taps[0]))

    def transform(points: Vec) -> None:
        for offset in e.range(0, 4 * tile.width, 4 * lanes):
            source, rows = points + offset, []
            for _ in range(side):
                rows.append(collect([e.load(source + w.product_stride * j, F32, lanes) for j in range(side)], size))
                source += w.product_stride * side
            for j, column_values in enumerate(zip(*rows, strict=True)):
                for i, value in enumerate(collect(column_values, size)):
                    e.store(results + 4 * (i * size + j) * tile.width + offset, value)

    for patch in e.range(first, stop):
        for is_direct in e.either(direct.ne(0)):
            if is_direct:
                add_taps()
            else:
                transform(products + (patch - first) * (4 * tile.width))
        image, top, left = _corner(w, patch, size)
        for y in e.range(0, e.min(size, w.output_height - top)):
            line = locate(e, form, w.sink, (image * w.output_height + top + y) * w.output_width + left)[0].right(column)
            for x in e.range(0, e.min(size, w.output_width - left)):
                start = results + (y * size + x) * (4 * tile.width)
                line.down(x).put_row([e.load(start + 4 * lanes * i, F32, lanes) for i in range(tile.vectors)], masks)


@inlined
def _multiply_taps(w: Winograd, patch: int, panel: int, products: int) -> None:
    line, outputs = patch // w.patches_across, w.size * w.size
    image, tap_bytes = w.x + line // w.patches_down * w.image_stride, 4 * outputs * w.panel_width
    top, left = line % w.patches_down * w.size - w.top, patch % w.patches_across * w.size - w.left
    table = products + 9 * tap_bytes
    for tap in range(9):
        for output in range(outputs):
            y, x = top + output // w.size + tap // 3, left + output % w.size + tap % 3
            inside = 0 <= y < w.height and 0 <= x < w.width
            store(table + 8 * output, image + y * w.line_stride + x * w.pixel_stride if inside else w.border)
        weights = w.weights + load(w.tap_offsets + 8 * (9 * panel + tap))
        place = Place(w.product_sink, products + tap * tap_bytes, 0, rows=outputs, column=0, columns=0)
        call(w.tap_strip, Factors(0, 0, table, 0, w.channels), Panel(weights, ahead=weights, ahead_bytes=0), place)


@outer_loop
def winograd_job(arguments: int, job: int, scratch: int) -> int:
    w = read(Winograd, arguments)
    block, group = (job % w.blocks, job // w.blocks) if w.is_shared else (job // w.groups, job % w.groups)
    first = w.patches * block // w.blocks
    count, inputs = w.patches * (block + 1) // w.blocks - first, scratch + w.spread_at
    if w.is_shared:
        inputs = w.shared + first * w.row_stride
    elif load(scratch) != block + 1:
        origin = inputs - first * w.row_stride
        call(w.spread, Block(arguments, first, first + count, 0, 0, scratch=origin, source_shift=0, target_shift=0))
        store(scratch, block + 1)
    panels, panel_bytes = (w.features + w.panel_width - 1) // w.panel_width, 4 * w.channels * w.panel_width
    products = scratch + CACHE_LINE
    for index in range(panels * group // w.groups, panels * (group + 1) // w.groups):
        for point in range(w.points):
            a, panel = inputs + point * w.point_stride, w.weights + (index * w.points + point) * panel_bytes
            left = Factors(a, next=a + w.point_stride, row_offsets=w.row_offsets, term_offsets=0, depth=w.channels)
            place = Place(w.product_sink, products + point * w.product_stride, 0, rows=count, column=0, columns=0)
            call(w.strip, left, Panel(panel, ahead=panel + panel_bytes, ahead_bytes=panel_bytes), place)
        done, column, row_bytes = 0, index * w.panel_width, 4 * w.panel_width
        for patch in range(count):
            if load(inputs + w.points * w.point_stride + patch * w.row_stride):
                call(w.collect, arguments, products + done * row_bytes, first + done, first + patch, column, 0)
                _multiply_taps(w, first + patch, index, scratch + w.taps_at)
                call(w.collect, arguments, scratch + w.taps_at, first + patch, first + patch + 1, column, 1)
                done = patch + 1
        call(w.collect, arguments, products + done * row_bytes, first + done, first + count, column, 0)
    return 0

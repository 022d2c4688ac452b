"""`multiply_strip` on Intel's matrix unit. Four of its eight tiles hold sums, two rows and two weights."""

from __future__ import annotations

from dualnet_cpu.codegen.dots import U8
from dualnet_cpu.codegen.emitter import Emitter
from dualnet_cpu.codegen.native import routine
from dualnet_cpu.codegen.vectors import Vec
from dualnet_cpu.host.allocation import CACHE_LINE
from dualnet_cpu.kernels.integer.methods import AMX_ROWS, AMX_TERMS, Method
from dualnet_cpu.kernels.integer.panels import header_bytes
from dualnet_cpu.kernels.integer.sums import SUM_STRIDE, Strip, in_tiles, starting_sums

_TILES, _FACTORS, _WEIGHTS = 8, 4, 6
_STEPS = AMX_TERMS // 4
_FETCHES = 8


@routine
def configure_tiles(e: Emitter) -> None:
    """This takes as long as many products, so it is done once for a job."""
    e.arguments(0)
    palette, unused = [1] + [0] * 15, [0] * (16 - _TILES)
    layout = palette + [AMX_TERMS, 0] * _TILES + 2 * unused + [AMX_ROWS] * _TILES + unused
    place = e.stack(len(layout))
    e.store(place, e.constant(layout, U8))
    e.call("llvm.x86.ldtilecfg", None, e.pointer(place))


@routine
def release_tiles(e: Emitter) -> None:
    """Else every switch of threads would save 8 KB of them."""
    e.arguments(0)
    e.call("llvm.x86.tilerelease", None)


@routine
def multiply_tiles(e: Emitter, method: Method, vectors: int) -> None:
    """It reads and writes whole tiles of rows."""
    (strip,) = e.records(Strip)
    start, rows = starting_sums(e, strip, method, vectors), (strip.rows + AMX_ROWS - 1) & -AMX_ROWS
    turns = (rows + AMX_ROWS) // (2 * AMX_ROWS) * strip.steps // _STEPS
    fetched, fetch_step = e.variable(strip.ahead), e.min(strip.ahead_bytes // (turns * _FETCHES) + 1, CACHE_LINE)

    def move(instruction: str, tile: int, address: Vec, stride: Vec | int) -> None:
        e.call(f"llvm.x86.{instruction}64", None, e.constant(tile, U8), e.pointer(address), *e.alike(stride))

    def multiply_block(first: Vec, height: int) -> None:
        grid = [(row, column) for row in range(height // AMX_ROWS) for column in range(vectors)]
        for row, column in grid:
            move("tileloadd", 2 * row + column, start + CACHE_LINE * column, 0)
        for step in e.range(0, strip.steps, _STEPS):
            weights = strip.panel + header_bytes(method) + step * method.step_bytes
            for row, column in grid:
                if column == 0:
                    factors = strip.factors + (first + AMX_ROWS * row) * strip.row_stride + 4 * step
                    move("tileloadd", _FACTORS + row, factors, strip.row_stride)
                if row == 0:
                    move("tileloadd", _WEIGHTS + column, weights + CACHE_LINE * column, method.step_bytes)
                tiles = 2 * row + column, _FACTORS + row, _WEIGHTS + column
                e.call("llvm.x86.tdpbusd", None, *(e.constant(tile, U8) for tile in tiles))
            for _ in range(_FETCHES):
                e.prefetch(fetched.value)
                fetched.value += fetch_step
        for row, column in grid:
            place = strip.sums + (first + AMX_ROWS * row) * SUM_STRIDE + CACHE_LINE * column
            move("tilestored", 2 * row + column, place, SUM_STRIDE)

    in_tiles(e, rows, (2 * AMX_ROWS, AMX_ROWS), multiply_block)

"""Some rows times one panel, as int32 sums in a small buffer. With `a` and `w` the codes, and `z` their zero points:

    sum((a - za) * (w - zw)) = sum(a * w) - za * sum(w - zw) - zw * sum(a)

The sums start from the second term, whose factor the panel holds. The third is 0 for most weights.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from llvmlite import ir

from dualnet.ir.expr import I32
from dualnet_cpu.codegen.dots import dot
from dualnet_cpu.codegen.emitter import Emitter, Variable
from dualnet_cpu.codegen.native import routine
from dualnet_cpu.codegen.vectors import Vec, Word
from dualnet_cpu.host.allocation import CACHE_LINE
from dualnet_cpu.kernels.integer.methods import CHUNK_COLUMNS, Method
from dualnet_cpu.kernels.integer.panels import LARGEST_PAIR, header_bytes

TILE_ROWS = 6
SUM_STRIDE = 4 * CHUNK_COLUMNS
_HEIGHTS = (TILE_ROWS, 4, 2, 1)


class Strip(NamedTuple):
    factors: Word
    row_stride: Word
    rows: Word
    zero: Word
    panel: Word
    steps: Word
    sums: Word
    ahead: Word
    ahead_bytes: Word
    """It fetches these evenly over its time."""


def starting_sums(e: Emitter, strip: Strip, method: Method, vectors: int) -> Vec:
    """The address of a row of them."""
    row, vector_bytes = e.stack(4 * method.width), 4 * method.lanes
    for offset in range(0, vectors * vector_bytes, vector_bytes):
        e.store(row + offset, e.load(strip.panel + offset, I32, method.lanes) * -strip.zero.cast(I32))
    return row


def in_turn(total: Vec) -> Vec:
    """The same vector, computed before any later load. LLVM would else regroup a tile's sums, and spill them."""
    e, kind = total.e, total.ir.type
    if total.lanes < 4:
        return total
    constraint = "=w,0" if not e.target.is_x86 else "=v,0" if e.target.registers == 32 else "=x,0"
    return total.like(e.builder.asm(ir.FunctionType(kind, [kind]), "", constraint, [total.ir], True))


@routine
def multiply_strip(e: Emitter, method: Method, vectors: int) -> None:
    """The panel's first `vectors`."""
    (strip,) = e.records(Strip)
    lanes, unroll, vector_bytes = method.lanes, min(method.grain, 8) // method.terms, 4 * method.lanes
    body, start = strip.panel + header_bytes(method), starting_sums(e, strip, method, vectors)
    turns = (strip.rows + TILE_ROWS - 1) // TILE_ROWS * strip.steps // unroll
    fetched, fetch_step = e.variable(strip.ahead), e.min(strip.ahead_bytes // turns + 1, CACHE_LINE)
    bound = {"largest_pair": 255 * LARGEST_PAIR} if method.instruction == "pairs" else {}

    def add_step(totals: list[list[Variable]], places: list[Vec], weights: Vec) -> None:
        count = lanes * method.terms
        addresses = (weights + index * count * method.weights.itemsize for index in range(vectors))
        columns = [e.load(address, method.weights, count) for address in addresses]
        columns = [column.cast(method.factors) if method.terms == 2 else column for column in columns]
        for row, place in zip(totals, places, strict=True):
            factors = e.load(place, I32).splat(lanes).view(method.factors)
            for total, column in zip(row, columns, strict=True):
                total.value = in_turn(dot(total.value, (factors, column), **bound))

    def multiply_tile(first: Vec, height: int) -> None:
        rows = [e.opaque(strip.factors + (first + row) * strip.row_stride) for row in range(height)]
        totals = [[e.variable(e.load(start + i * vector_bytes, I32, lanes)) for i in range(vectors)] for _ in rows]
        weights = e.variable(body)
        for offset in e.range(0, 4 * strip.steps, 4 * unroll):
            e.prefetch(fetched.value)
            fetched.value += fetch_step
            hidden = e.opaque(offset)
            for step in range(unroll):
                add_step(totals, [row + hidden + 4 * step for row in rows], weights.value + step * method.step_bytes)
            weights.value += unroll * method.step_bytes
        for _ in e.while_(lambda: e.load(weights.value, I32) >= 0) if method.instruction == "pairs" else ():
            offset = e.load(weights.value, I32).cast(first.dtype)
            add_step(totals, [row + offset for row in rows], weights.value + vector_bytes)
            weights.value += vector_bytes + method.step_bytes
        for index, row in enumerate(totals):
            for column, total in enumerate(row):
                e.store(strip.sums + (first + index) * SUM_STRIDE + column * vector_bytes, total.value)

    in_tiles(e, strip.rows, _HEIGHTS, multiply_tile)


def in_tiles(e: Emitter, rows: Vec, heights: Sequence[int], emit: Callable[[Vec, int], None]) -> None:
    """Emit `emit(first row, height)` for as many tiles of each height as the rows that are left fill."""
    done = e.variable(0)
    for height in heights:
        for _ in e.while_(lambda: done.value + height <= rows):  # noqa: B023
            emit(done.value, height)
            done.value += height


@routine
def subtract_row_sums(e: Emitter, method: Method) -> None:
    sums, rows, row_sums, panel = e.arguments(4)
    zeros = e.load(panel + 4 * method.width, I32, method.width)
    for row in e.range(0, rows):
        place = sums + row * SUM_STRIDE
        e.store(place, e.load(place, I32, method.width) - zeros * e.load(row_sums + 4 * row, I32))

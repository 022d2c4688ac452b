"""Weights as `sums` reads them: signed, in panels of a tile's width, with each lane's terms side by side.

| part of a panel | content |
| --- | --- |
| column sums | an int32 for each column: the sum of its weights less their zero points |
| zero points | an int32 for each column |
| steps | for each step and column, the weights of its terms |
| extra steps, for "pairs" | each a vector whose first int32 is the step's offset in a row, then weights; -1 ends them |

`vpmaddubsw` adds two products in 16 bits, which saturates only if their weights add up to more than 128 either way.
A step with such a pair keeps its even terms, and leaves the odd ones to an extra step.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dualnet.ir.expr import I32
from dualnet.ops.quantization import signed
from dualnet.support.integers import ceil_div, round_up
from dualnet_cpu.codegen.dots import I8, I16, U8
from dualnet_cpu.codegen.emitter import Emitter
from dualnet_cpu.codegen.native import routine
from dualnet_cpu.codegen.vectors import Vec, Word
from dualnet_cpu.host.allocation import CACHE_LINE, Slabs
from dualnet_cpu.kernels.integer.methods import Method

LARGEST_PAIR = 128


class Panels(np.ndarray):
    """Bytes by (matrix, panel, offset)."""

    method: Method


def header_bytes(method: Method) -> int:
    return round_up(8 * method.width, CACHE_LINE)


def _by_panels(matrices: np.ndarray, method: Method) -> np.ndarray:
    """(matrix, depth, column) as (matrix, panel, step, column, term), filled up with zeros."""
    count, depth, columns = matrices.shape
    margins = [(0, 0), (0, method.steps(depth) * method.terms - depth), (0, -columns % method.width)]
    whole = np.pad(matrices, margins) if any(after for _, after in margins) else matrices
    return whole.reshape(count, method.steps(depth), method.terms, -1, method.width).transpose(0, 3, 1, 4, 2)


def _saturating(steps: np.ndarray) -> np.ndarray:
    """Which steps of each panel hold a pair that could saturate."""
    return (np.abs(np.add(steps[..., ::2], steps[..., 1::2], dtype=I16)) > LARGEST_PAIR).any((-2, -1))


def share_of_extra_steps(matrices: np.ndarray, method: Method) -> float:
    return float(_saturating(_by_panels(signed(matrices), method)).mean())


def pack(slabs: Slabs, matrices: np.ndarray, zeros: np.ndarray, method: Method) -> Panels:
    """`matrices` is (matrix, depth, column), and `zeros` broadcasts to (matrix, column)."""
    matrices, (count, depth, columns), width = signed(matrices), matrices.shape, method.width
    steps = _by_panels(matrices, method)
    split = _saturating(steps) if method.instruction == "pairs" else None
    start, vector_bytes = header_bytes(method), 4 * method.lanes
    stop = start + method.steps(depth) * method.step_bytes
    extras = 0 if split is None else int(split.sum(-1).max()) * (vector_bytes + method.step_bytes) + vector_bytes
    panels = slabs.zeros((count, ceil_div(columns, width), round_up(stop + extras, CACHE_LINE)), U8)

    zeros = np.broadcast_to(signed(zeros).astype(I32), (count, columns))
    header = np.pad([matrices.sum(1, dtype=I32) - depth * zeros, zeros], [(0, 0), (0, 0), (0, -columns % width)])
    panels[..., : 8 * width].view(I32)[...] = np.concatenate(header.reshape(2, count, -1, width), -1)
    body = panels[..., start:stop].view(method.weights).reshape(steps.shape)
    for term in range(method.terms):  # NumPy is slow where the innermost loop is this short
        body[..., term] = steps[..., term]
    for index in np.ndindex(panels.shape[:2]) if split is not None else ():
        assert split is not None
        _add_extra_steps(body[index], np.flatnonzero(split[index]), panels[index][stop:], method)
    result = panels.view(Panels)
    result.method = method
    return result


def _add_extra_steps(body: np.ndarray, chosen: np.ndarray, room: np.ndarray, method: Method) -> None:
    size = 4 * method.lanes + method.step_bytes
    extras = room[: len(chosen) * size].reshape(len(chosen), size)
    extras.view(I32)[:, 0] = 4 * chosen
    extras[:, 4 * method.lanes :].view(I8).reshape(len(chosen), *body.shape[1:])[..., 1::2] = body[chosen, :, 1::2]
    body[chosen, :, 1::2] = 0
    room[extras.size :].view(I32)[0] = -1


class Columns(NamedTuple):
    """Some columns of a matrix that is known only at run time. Strides are bytes."""

    address: Word
    depth: Word
    count: Word
    row_stride: Word
    column_stride: Word
    zeros: Word
    zero_stride: Word


@routine
def pack_panel(e: Emitter, dtype: np.dtype, method: Method) -> None:
    """`pack` for one panel, at the address that follows the columns. Each lane's weights must fill its four bytes."""
    *fields, panel = e.arguments(len(Columns._fields) + 1)
    source, lanes, bits = Columns(*fields), method.lanes, 32 // method.terms
    steps = (source.depth + method.grain - 1) // method.grain * (method.grain // method.terms)

    def load(address: Vec, mask: Vec | None, stride: Vec | None) -> Vec:
        return e.load(address, dtype, lanes, mask, stride).cast(I32) - 128 * (dtype == U8)

    for start in e.range(0, source.count, lanes):
        first, total = source.address + start * source.column_stride, e.variable(e.constant(0, I32, lanes))
        inside = e.first_lanes(source.count - start, lanes)
        for plain in e.either(source.column_stride.eq(1) & (start + lanes <= source.count)):
            for step in e.range(0, steps):
                word = e.constant(0, I32, lanes)
                for term in range(method.terms):
                    row = step * method.terms + term
                    address = first + e.min(row, source.depth - 1) * source.row_stride
                    value = load(address, None, None) if plain else load(address, inside, source.column_stride)
                    value = e.select(row < source.depth, value, 0)
                    total.value += value
                    word = word | (value & (1 << bits) - 1) << bits * term
                e.store(panel + header_bytes(method) + step * method.step_bytes + 4 * start, word)
        zeros = load(source.zeros + start * source.zero_stride, inside, source.zero_stride)
        e.store(panel + 4 * start, total.value - zeros * source.depth.cast(I32))
        e.store(panel + 4 * (method.width + start), zeros)

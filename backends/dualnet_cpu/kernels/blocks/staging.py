"""Copies rows of a product's input into scratch space: for each step of terms, a record for each row.

A record holds the step's floats. Where the input may be rounded, it holds a byte for each term instead, and then the
size of one level and what the weights' zero point is to be multiplied by.
"""

from __future__ import annotations

from operator import add
from typing import NamedTuple

import numpy as np

from dualnet.backend.blocks import LARGEST_LEVEL, LEAST_PEAK
from dualnet.ir.expr import F32, I32
from dualnet_cpu.codegen.dots import I8
from dualnet_cpu.codegen.emitter import Emitter
from dualnet_cpu.codegen.native import routine
from dualnet_cpu.codegen.vectors import Vec, Word

_ROUNDER = 1.5 * 2**23  # a sum with it has the nearest whole number in its lowest bits


class Records(NamedTuple):
    """What of the records is compiled in."""

    step: int
    rounded: bool = False
    fields: int = 1
    """The codes in a byte of weights. Levels come in the order in which masking those bytes gives their codes."""
    zero: int | None = None
    """If all weights share one zero point, a record ends in its int32 share of the sum, and else in a float factor."""

    @property
    def nbytes(self) -> int:
        return self.step + 8 if self.rounded else 4 * self.step

    @property
    def size_at(self) -> int:
        return self.step

    @property
    def offset_at(self) -> int:
        return self.step + 4


class Staged(NamedTuple):
    address: Word
    rows: Word
    """How many there is room for."""
    steps: Word


@routine
def stage_row(e: Emitter, dtype: np.dtype, records: Records) -> None:
    """`staged.address` is that of this row's first record. Terms past `depth` are zeros."""
    source, depth, *fields = e.arguments(2 + len(Staged._fields))
    staged, step = Staged(*fields), records.step
    ragged = e.stack(4 * step)
    for index in e.range(0, staged.steps):
        start, left = e.variable(source + index * (step * dtype.itemsize)), depth - index * step
        with e.when(left < step):
            e.store(ragged, e.constant(0, F32, step))
            for term in e.range(0, left * dtype.itemsize, dtype.itemsize):
                e.store(ragged + term, e.load(start.value + term, np.dtype(f"u{dtype.itemsize}")))
            start.value = ragged
        values, record = e.load(start.value, dtype, step), staged.address + index * staged.rows * records.nbytes
        if records.rounded:
            _store_levels(e, record, values, records)
        else:
            e.store(record, values)


def _store_levels(e: Emitter, record: Vec, values: Vec, records: Records) -> None:
    """As `rounded_to_bytes` finds them. Sizes are compared as integers, among which NaN is the greatest."""
    peak = e.max((values.view(I32) & 0x7FFFFFFF).fold(e.max).view(F32), LEAST_PEAK)
    levels = (values * (LARGEST_LEVEL / peak) + _ROUNDER).view(I32) - int(np.float32(_ROUNDER).view(I32))
    word_terms, total = 4 * records.fields, levels.fold(add)
    order = [
        word + byte * records.fields + field
        for word in range(0, records.step, word_terms)
        for field in range(records.fields)
        for byte in range(4)
    ]
    e.store(record, levels.cast(I8).shuffle(order))
    e.store(record + records.size_at, e.select(peak < np.inf, peak / LARGEST_LEVEL, np.nan))
    e.store(record + records.offset_at, -total.cast(F32) if records.zero is None else total * -records.zero)

"""Routines that copy halves into scratch space as float32.

A tile takes each element of its left matrix alone, once for each panel. Widening it there would cost more than the
multiplications, so the products widen a block of rows beforehand, a vector at a time.
"""

from __future__ import annotations

import numpy as np

from dualnet.ir.expr import F16, F32
from dualnet_cpu.codegen.emitter import Emitter
from dualnet_cpu.codegen.native import routine
from dualnet_cpu.codegen.vectors import Vec
from dualnet_cpu.kernels.common.storage import load_stored


def _widen(e: Emitter, target: Vec, source: Vec, count: Vec, stored: np.dtype) -> None:
    lanes = e.target.lanes(F32)
    whole = count & -lanes
    for width, indices in ((lanes, (0, whole, lanes)), (1, (whole, count))):
        for index in e.range(*indices):
            e.store(target + 4 * index, load_stored(e, source + 2 * index, stored, width))


@routine
def widen_run(e: Emitter, stored: np.dtype) -> None:
    target, source, count = e.arguments(3)
    _widen(e, target, source, count, stored)


@routine
def widen_rows(e: Emitter) -> None:
    """The rows at the table's offsets, one after the other. The table then holds their offsets in the target."""
    target, source, table, rows, depth = e.arguments(5)
    for row in e.range(0, rows):
        _widen(e, target + row * depth * 4, source + e.load(table + 8 * row), depth, F16)
        e.store(table + 8 * row, row * depth * 4)

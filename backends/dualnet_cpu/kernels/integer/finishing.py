"""Passes a buffer of int32 sums through a kernel's epilogue, into its output."""

from __future__ import annotations

from dualnet.ir.expr import I32
from dualnet_cpu.codegen.emitter import Emitter
from dualnet_cpu.codegen.native import routine
from dualnet_cpu.codegen.vectors import Vec
from dualnet_cpu.kernels.common.sink import Cursor, Form, runs
from dualnet_cpu.kernels.integer.sums import SUM_STRIDE


@routine
def finish_sums(e: Emitter, form: Form) -> None:
    """Four vectors of sums pack into one of bytes, so it takes that many at a time where it can."""
    sums, sink, first_row, rows, first_column, columns = e.arguments(6)
    lanes = e.target.lanes(I32)
    strided = any(access.columns == "strided" for access in form.tensors)
    widths = (4 * lanes, 2 * lanes, lanes) if form.tensors[0].dtype.itemsize == 1 and not strided else (lanes,)

    def put_columns(top: Cursor, source: Vec, count: Vec, column: Vec, width: int, mask: Vec | None) -> None:
        for row in e.range(0, count):
            top.down(row + rows).prefetch(column)  # the next call's
            top.down(row).put(column, e.load(source + row * SUM_STRIDE + 4 * column, I32, width), mask)

    for cursor, before, count in runs(e, form, sink, first_row, rows):
        top, source, done = cursor.right(first_column), sums + before * SUM_STRIDE, e.variable(0)
        for width in widths:
            for _ in e.while_(lambda: done.value + width <= columns):  # noqa: B023
                put_columns(top, source, count, done.value, width, None)
                done.value += width
        with e.when(done.value < columns):
            put_columns(top, source, count, done.value, lanes, e.first_lanes(columns - done.value, lanes))

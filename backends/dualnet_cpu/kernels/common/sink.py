"""Where a kernel's results go: through the fused epilogue, into an output with any strides and type.

A kernel sees its output as a matrix, whose columns run along the lanes of its vectors. The sink maps rows and columns
to addresses in the output and in every other tensor that is walked beside it. Rows may span several axes: within a
*run* of rows each tensor has one stride, and the start of a run is found by division.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from dualnet.backend.strides import View, coalesce
from dualnet.ir.expr import Expr
from dualnet.ops.elementwise import unfuse
from dualnet.schedule import Task
from dualnet_cpu.codegen.emitter import Emitter
from dualnet_cpu.codegen.expressions import cost, render
from dualnet_cpu.codegen.vectors import Vec

Loop = tuple[int, tuple[int, ...]]
"""A count, and each tensor's stride in elements."""

_LEVELS, _RUN, _TENSORS = range(3)  # then a base and two strides for each tensor, the literals, and the outer levels
_UNROLL_BUDGET = 240
_FIXED = {"zero": 0.0, "nan": math.nan}


class Access(NamedTuple):
    dtype: np.dtype
    columns: Literal["adjacent", "same", "strided"]
    same_rows: bool = False


class Form(NamedTuple):
    """What of a sink is compiled in."""

    tensors: tuple[Access, ...]
    """The output, the epilogue's operands, and then any that the kernel reads itself."""
    expr: Expr | None = None
    operands: int = 0
    literals: tuple[Literal["zero", "nan", "any"], ...] = ()
    private: bool = False
    """The output is the thread's own scratch space, and so is in its cache."""

    @property
    def cost(self) -> int:
        strided = sum(access.columns == "strided" for access in self.tensors)
        return (cost(self.expr) if self.expr else 0) + len(self.tensors) + 16 * strided


class Sink(NamedTuple):
    form: Form
    words: list[Any]
    rows: int
    columns: int


def make_sink(tensors: Sequence[View], expr: Expr | None, operands: int, rows: Sequence[Loop], columns: Loop) -> Sink:
    """The views are the output, `operands` more for `expr`, and any others. Row loops go from the outermost in."""
    *levels, (run, row_strides) = rows or [(1, (0,) * len(tensors))]
    accesses = []
    words: list[Any] = [len(levels), run]
    for index, (view, down, across) in enumerate(zip(tensors, row_strides, columns[1], strict=True)):
        is_operand = 0 < index <= operands
        walk: Any = "same" if across == 0 and (is_operand or columns[0] > 1) else "adjacent"
        same_rows = down == 0 and view.buffer.role == "constant"
        accesses.append(Access(view.dtype, "strided" if across not in (0, 1) else walk, same_rows))
        words += [view, down * view.dtype.itemsize, across * view.dtype.itemsize]
    literals = expr.literals if expr else ()
    words += [literal.dtype.type(literal.value) for literal in literals]
    for count, strides in reversed(levels):
        words += [count, *(stride * view.dtype.itemsize for view, stride in zip(tensors, strides, strict=True))]
    form = Form(tuple(accesses), expr and expr.structure, operands, tuple(_kind(x.value) for x in literals))
    return Sink(form, words, math.prod(count for count, _ in rows), columns[0])


def _kind(value: float) -> Any:
    return "nan" if value != value else "zero" if value == 0 and math.copysign(1, value) > 0 else "any"


def loops(tensors: Sequence[View], axes: Sequence[int], shape: Sequence[int] | None = None) -> list[Loop]:
    shape = shape or tensors[0].shape
    return coalesce([shape[axis] for axis in axes], [[view.strides[axis] for axis in axes] for view in tensors])


def epilogue_of(task: Task) -> tuple[list[View], Expr | None]:
    """The task's output and its epilogue's operands, broadcast to the output's shape, and the epilogue."""
    _, inputs, expr, _ = unfuse(task.node)
    output = task.outputs[0]
    return [output, *(view.broadcast(output.shape) for view in task.inputs[len(inputs) :])], expr


def sink_of(task: Task, row_axes: Sequence[int], column_axis: int) -> Sink:
    tensors, expr = epilogue_of(task)
    columns = tensors[0].shape[column_axis], tuple(view.strides[column_axis] for view in tensors)
    return make_sink(tensors, expr, len(tensors) - 1, loops(tensors, row_axes), columns)


def private_sink(dtype: np.dtype, row_bytes: int) -> Sink:
    """A plain matrix at whatever address the routine gets as its `shift`."""
    return Sink(Form((Access(dtype, "adjacent"),), private=True), [0, 0, 0, row_bytes, dtype.itemsize], 0, 0)


class Cursor:
    """The start of one row in each of a sink's tensors, inside a routine."""

    def __init__(self, e: Emitter, form: Form, sink: Vec, bases: Sequence[Vec]) -> None:
        self._e, self._form, self._sink, self._bases = e, form, sink, bases

    def down(self, rows: Vec | int) -> Cursor:
        """A later row of the same run."""
        bases = [
            base if access.same_rows else base + self._e.parameter(self._sink, _TENSORS + 3 * index + 1) * rows
            for index, (base, access) in enumerate(zip(self._bases, self._form.tensors, strict=True))
        ]
        return Cursor(self._e, self._form, self._sink, bases)

    def right(self, columns: Vec | int) -> Cursor:
        return Cursor(self._e, self._form, self._sink, [self._at(i, columns)[0] for i in range(len(self._bases))])

    def _at(self, tensor: int, column: Vec | int) -> tuple[Vec, Vec | None]:
        access, base = self._form.tensors[tensor], self._bases[tensor]
        if access.columns == "strided":
            stride = self._e.parameter(self._sink, _TENSORS + 3 * tensor + 2)
            return base + stride * column, stride
        return base if access.columns == "same" else base + column * access.dtype.itemsize, None

    def load(self, tensor: int, column: Vec | int, lanes: int, mask: Vec | None = None) -> Vec:
        access, (address, stride) = self._form.tensors[tensor], self._at(tensor % len(self._bases), column)
        if access.columns == "same":
            return self._e.load(address, access.dtype).splat(lanes)
        return self._e.load(address, access.dtype, lanes, mask, stride)

    def finish(self, column: Vec | int, core: Sequence[Vec], lanes: int, mask: Vec | None = None) -> Vec:
        """The epilogue's result. `core` holds the kernel's own value, or nothing for a plain `Map`."""
        e, form = self._e, self._form
        if form.expr is None:
            return core[0]
        operands = [*core, *(self.load(1 + index, column, lanes, mask) for index in range(form.operands))]
        first = _TENSORS + 3 * len(form.tensors)
        literals = [
            e.parameter(self._sink, first + index, literal.dtype) if kind == "any" else _FIXED[kind]
            for index, (literal, kind) in enumerate(zip(form.expr.literals, form.literals, strict=True))
        ]
        return render(e, form.expr, operands, literals, lanes)

    def store(self, column: Vec | int, value: Vec, mask: Vec | None = None) -> None:
        address, stride = self._at(0, column)
        self._e.store(address, value, self._form.tensors[0].dtype, mask, stride)

    def prefetch(self, column: Vec | int) -> None:
        """Start to fetch that column of each tensor whose columns are adjacent."""
        for tensor, access in enumerate(self._form.tensors):
            if access.columns == "adjacent" and not access.same_rows:
                self._e.prefetch(self._at(tensor, column)[0], to_write=tensor == 0)

    def put(self, column: Vec | int, value: Vec, mask: Vec | None = None) -> None:
        self.store(column, self.finish(column, [value], value.lanes, mask), mask)

    def put_row(self, values: Sequence[Vec], masks: Sequence[Vec | None]) -> None:
        """Adjacent vectors from column 0. All loads come before the stores, which LLVM cannot move them past."""
        lanes = values[0].lanes
        results = [self.finish(i * lanes, [value], lanes, masks[i]) for i, value in enumerate(values)]
        for index, result in enumerate(results):
            self.store(index * lanes, result, masks[index])

    def put_tile(self, tile: Sequence[Sequence[Vec]], rows: Vec, masks: Sequence[Vec | None]) -> None:
        """The first `rows` rows, at least one, of a tile of registers. A long epilogue gets a loop, not copies."""
        e, first = self._e, tile[0][0]
        if self._form.cost * len(tile) * len(masks) <= _UNROLL_BUDGET:
            self._put_rows_from(0, tile, rows, masks)
            return
        size = first.lanes * first.dtype.itemsize
        spilled = e.stack(size * len(tile) * len(masks))
        for index, value in enumerate(value for row in tile for value in row):
            e.store(spilled + index * size, value)
        for row in e.range(0, rows):
            start = spilled + row * (size * len(masks))
            self.down(row).put_row(
                [e.load(start + i * size, first.dtype, first.lanes) for i in range(len(masks))], masks
            )

    def _put_rows_from(self, row: int, tile: Sequence[Sequence[Vec]], rows: Vec, masks: Sequence[Vec | None]) -> None:
        self.put_row(tile[row], masks)
        if row + 1 < len(tile):
            with self._e.when(rows > row + 1):
                self.down(1)._put_rows_from(row + 1, tile, rows, masks)


def locate(e: Emitter, form: Form, sink: Vec, row: Vec, shift: Vec | int = 0) -> tuple[Cursor, Vec]:
    """A row's cursor, and how many rows its run has left. `shift` moves the output by so many bytes."""
    count = len(form.tensors)
    bases = [e.variable(e.parameter(sink, _TENSORS + 3 * i) + (shift if i == 0 else 0)) for i in range(count)]
    within, left = e.variable(row), e.variable(1 << 62)
    levels = e.parameter(sink, _LEVELS)
    with e.when(levels > 0):
        run = e.parameter(sink, _RUN)
        outer, within.value, left.value = e.variable(row // run), row % run, run - row % run
        for level in e.range(0, levels):
            entry = sink + (level * (1 + count) + _TENSORS + 3 * count + len(form.literals)) * 8
            index, outer.value = outer.value % e.parameter(entry), outer.value // e.parameter(entry)
            for tensor, base in enumerate(bases):
                base.value += index * e.parameter(entry, 1 + tensor)
    return Cursor(e, form, sink, [base.value for base in bases]).down(within.value), left.value


def runs(
    e: Emitter, form: Form, sink: Vec, first: Vec, count: Vec, shift: Vec | int = 0
) -> Iterator[tuple[Cursor, Vec, Vec]]:
    """Loop over the runs of `count` rows from `first`: each one's cursor, the rows before it, and its length."""
    done = e.variable(0)
    for _ in e.while_(lambda: done.value < count):
        cursor, left = locate(e, form, sink, first + done.value, shift)
        length = e.min(left, count - done.value)
        yield cursor, done.value, length
        done.value += length

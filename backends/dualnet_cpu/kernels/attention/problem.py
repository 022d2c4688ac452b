"""One node's tensors and sizes as both kernels read them, and which keys its queries reach."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from dualnet.backend.strides import View
from dualnet.ir.expr import F32
from dualnet.ops.attention import UNLIMITED, Attention, Operands
from dualnet.ops.elementwise import unfuse
from dualnet.schedule import Task
from dualnet_cpu.codegen.emitter import Emitter
from dualnet_cpu.codegen.functions import tanh
from dualnet_cpu.codegen.primitives import inlined, load, read
from dualnet_cpu.codegen.vectors import Vec


class Tensor(NamedTuple):
    """Strides are bytes. Keys too have a row for each position."""

    address: Any = 0
    batch: int = 0
    head: int = 0
    row: int = 0
    column: int = 0


class Problem(NamedTuple):
    queries: Any
    keys: Any
    values: Any
    """All of them: with a cache, these are outputs."""
    mask: Any
    spans: Any
    factors: Any
    groups: int
    group_size: int
    height: int
    depth: int
    width: int
    length: int
    appended: int
    """How many valid keys may follow the first query's position."""
    behind: int
    ahead: int


class Scoring(NamedTuple):
    """What of an op its routines have compiled in."""

    mask_dtype: np.dtype | None
    capped: bool
    zero_masked_rows: bool
    zero_unseeing_rows: bool

    @classmethod
    def of(cls, op: Attention, x: Operands[View]) -> Scoring:
        return cls(x.mask.dtype if x.mask else None, op.cap > 0, op.zero_masked_rows, op.zero_unseeing_rows)

    def logits(self, e: Emitter, factors: Vec, products: Vec, mask: Vec, step: Vec, inside: Vec | None) -> Vec:
        """`mask` is the address of the first product's entry, and `step` is 0 if one entry serves the whole row."""
        logits = products * e.parameter(factors, 0, F32)
        if self.capped:
            cap = e.parameter(factors, 1, F32)
            logits = tanh(logits / cap) * cap
        if self.mask_dtype is None:
            return logits
        total = e.variable(logits)
        for adjacent in e.either(step.ne(0)):
            entries = e.load(mask, self.mask_dtype, logits.lanes, inside) if adjacent else e.load(mask, self.mask_dtype)
            total.value += entries.cast(F32)
        return total.value

    def unless_blank(self, e: Emitter, total: Vec, shares: Vec) -> Vec:
        """0 in a row for which the op wants no NaN. `total` is the sum of the row's powers."""
        if self.zero_masked_rows:
            return e.select(total > 0, shares, 0)
        return e.select(total.eq(0), 0, shares) if self.zero_unseeing_rows else shares


def described(view: View | None, shape: tuple[int, ...] | None = None) -> Tensor:
    if view is None:
        return Tensor()
    view = view if shape is None else view.broadcast(shape)
    return Tensor(view, *(stride * view.dtype.itemsize for stride in view.strides))


def operands_of(op: Attention, task: Task) -> Operands[View]:
    """With a row for each of the new keys."""
    x = op.unpack(task.inputs[: len(unfuse(task.node)[1])])
    return x._replace(keys=x.keys.transposed((0, 1, 3, 2)))


def keys_and_values(op: Attention, task: Task) -> tuple[View, ...]:
    x = operands_of(op, task)
    return task.outputs[1:] if op.cache else (x.keys, x.values)


def problem_of(op: Attention, task: Task) -> Problem:
    x, (keys, values) = operands_of(op, task), keys_and_values(op, task)
    (batch, heads, height, depth), (_, groups, count, width) = x.queries.shape, values.shape
    return Problem(
        queries=described(x.queries),
        keys=described(keys),
        values=described(values),
        mask=described(x.mask, (batch, heads, height, count)),
        spans=described(x.spans),
        factors=(np.float32(op.scale), np.float32(op.cap)),
        groups=groups,
        group_size=heads // groups,
        height=height,
        depth=depth,
        width=width,
        length=count,
        appended=x.values.shape[2] if op.cache else 4 * UNLIMITED,
        behind=op.behind,
        ahead=op.ahead,
    )


@inlined
def at(tensor: Tensor, batch: int, head: int, row: int) -> int:
    return tensor.address + batch * tensor.batch + head * tensor.head + row * tensor.row


@inlined
def span(p: Problem, batch: int) -> tuple[int, int]:
    """The position of a sequence's first query, and how many of its keys are valid."""
    spans = read(Tensor, p.spans)
    if not spans.address:
        return p.length - p.height, p.length
    first = min(max(load(at(spans, batch, 0, 0)), -UNLIMITED), UNLIMITED)
    return first, min(load(at(spans, batch, 1, 0)), p.length, first + p.appended)


@inlined
def reach(p: Problem, batch: int, first_row: int, stop_row: int) -> tuple[int, int]:
    """The range of keys that these queries reach between them. It may end before it starts."""
    first, length = span(p, batch)
    return max(first + first_row - p.behind, 0), min(first + stop_row + p.ahead, length)

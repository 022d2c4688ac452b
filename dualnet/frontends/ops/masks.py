"""Ops whose result is as long as a mask has true elements.

Such an op is two statements. The first ends in `count`, and the second starts with `positions`, which reads that
number. The plan breaks between them, but nothing else leaves the device.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from dualnet.ir.expr import BOOL, I64
from dualnet.ir.graph import Value
from dualnet.ir.program import Lower, Statement
from dualnet.ir.sizes import pinned
from dualnet.ops.builder import Builder
from dualnet.ops.ordering import Cumulative
from dualnet.ops.selection import Positions, Tally

Counted = list[Value]
"""What passes between the two statements: a mask, its running tally and its count, and then anything else."""


def count(b: Builder, x: Value, *others: Value) -> Counted:
    """Of the elements that are not zero."""
    mask = b.cast(b.with_rank(x, 1), BOOL)
    ends = b.add(Tally(), mask)
    ends = b.add(Cumulative(0, "sum"), ends) if ends.size > 1 else ends
    return [mask, ends, b.narrow(ends, 0, ends.size - 1, 1) if ends.size else b.constant([0], I64), *others]


def positions(b: Builder, counted: Counted) -> Value:
    """(axes, count) coordinates, in C order."""
    mask, ends, total, *_ = counted
    (found,) = b.elements(total)
    return b.add(Positions(found if found > 1 else pinned(found)), mask, ends)


def in_two(statement: Statement, then: Callable[..., Any] | None) -> list[Statement]:
    """With `then(builder, counted)`, the statement's own function only counts."""
    if then is None:
        return [statement]
    between = (f"\0counted {statement.outputs}",)
    return [replace(statement, outputs=between), replace(statement, inputs=between, action=Lower(then))]

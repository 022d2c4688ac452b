"""Says in words which shapes a plan serves."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from dualnet.errors import describe_shape
from dualnet.ir.sizes import polynomials
from dualnet.ir.sizes.numbers import Size
from dualnet.ir.sizes.scope import Scope

_MOST_LISTED = 4
_LONGEST_FORMULA = 120
"""A longer one gets a letter. Spelled out, its text could double with each layer."""
_HUGE = 1 << 24
"""Bounds beyond this come from memory limits and 32-bit indices, and are left out."""


def describe_range(scope: Scope, shapes: Mapping[str, tuple[int, ...]]) -> str:
    """Such as `ids: a x b where a >= 2, 2 <= b <= 512`."""
    letters: dict[int, str] = {}

    @cache
    def name(number: int) -> str:
        formula, text = scope.formulas[number], ""
        if formula.function is operator.floordiv and not formula.settled:
            text = "({}//{})".format(*(spell(x, bracketed=True) for x in formula.arguments))
        if formula.function in (min, max):
            text = f"{formula.function.__name__}({', '.join(map(spell, formula.arguments))})"
        if 0 < len(text) <= _LONGEST_FORMULA:
            return text
        if (
            formula.function is None
            and isinstance(heir := scope.normal(formula), Size)
            and list(heir.terms.values()) == [1]
        ):
            (first, *others) = next(iter(heir.terms))
            number = number if others or scope.formulas[first].function else first
        return letters.setdefault(number, chr(ord("a") + len(letters) % 26) + "'" * (len(letters) // 26))

    def spell(size: Any, bracketed: bool = False) -> str:
        """As it was made, since the simplest form of a formula's argument may hold that very formula."""
        if not isinstance(size, Size):
            return str(size)
        text = polynomials.spell(size.terms, name)
        return f"({text})" if bracketed and len(size.terms) > 1 else text

    def listed(size: int) -> int | str:
        return spell(size, bracketed=True) if isinstance(size := scope.normal(size), Size) else size

    tensors = [f"{tensor}: {describe_shape(tuple(map(listed, shape)))}" for tensor, shape in shapes.items()]
    conditions = []
    for number, letter in list(letters.items()):
        low, high = scope.formulas[number].bounds
        conditions.append(f"{low} <= {letter} <= {high}" if high < _HUGE else f"{letter} >= {low}")
    for (_, relation), size in sorted(scope.guards.items(), key=lambda guard: guard[0][1] != "=="):
        unknowns = {number for monomial in size.terms for number in monomial}
        is_told = len(unknowns) == 1 and relation != "!=" and scope.formulas[min(unknowns)].function is None
        is_solved = relation == "==" and any(
            scope.formulas[n].function is None and scope.formulas[n].replacement is not None for n in unknowns
        )
        if not (is_told or is_solved) and abs(size.terms.get((), 0)) < _HUGE:
            sides = ({m: c * sign for m, c in size.terms.items() if c * sign > 0} for sign in (1, -1))
            conditions.append(f" {relation} ".join(polynomials.spell(side, name) for side in sides))
    return _first_few(tensors, _MOST_LISTED) + (
        f" where {_first_few(conditions, _MOST_LISTED + len(letters))}" if conditions else ""
    )


def _first_few(items: Sequence[str], most: int) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")

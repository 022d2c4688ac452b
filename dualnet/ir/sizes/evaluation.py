"""Turns formulas into numbers for one request."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from dualnet.ir.sizes import nests
from dualnet.ir.sizes.numbers import Formula, Size, Symbolic
from dualnet.ir.sizes.polynomials import Polynomial

if TYPE_CHECKING:
    from dualnet.ir.sizes.scope import Scope

T = TypeVar("T")


class Binding:
    """One request's values for a scope's sources."""

    def __init__(self, sources: tuple[Any, ...]) -> None:
        self.sources = sources
        self._values: dict[int, Any] = {}

    def resolve(self, nest: T) -> T:
        """With plain values in place of all that is symbolic. An `evaluator` does this faster."""
        return nests.replaced(nest, Symbolic, self._value)

    def _value(self, symbolic: Any) -> Any:
        scope = symbolic.scope
        if isinstance(symbolic, Size):
            return sum(c * math.prod(self._value(scope.formulas[n]) for n in m) for m, c in symbolic.terms.items())
        if symbolic.function is None:
            return self.sources[[source.number for source in scope.sources].index(symbolic.number)]
        if symbolic.number not in self._values:
            value = symbolic.function(*self.resolve(symbolic.arguments))
            self._values[symbolic.number] = int(value) if type(symbolic.hint) is int else value
        return self._values[symbolic.number]


def evaluator(wanted: Sequence[Any]) -> Callable[[Binding], list[Any]]:
    """What resolves each of these for a request, as one straight run of Python."""
    if (symbolic := next(nests.leaves(wanted, Symbolic), None)) is None:
        return lambda _: list(wanted)
    code = _Code(symbolic.scope)
    function = code.finish(f"[{', '.join(map(code.spell, wanted))}]")
    return lambda binding: function(*binding.sources)


def range_test(scope: Scope) -> Callable[..., bool]:
    """Whether all guards hold for these sources. They are tried in their order, since each may protect the next.

    Most are bounds on the same few sums. The tightest of each kind stands for all, in the place of the first.
    """
    constants: dict[tuple[frozenset[Any], str, int | None], int] = {}
    for (_, relation), size in scope.guards.items():
        varying, constant = _apart(size.terms)
        kind = frozenset(varying.items()), relation, None if relation == ">=" else constant
        constants[kind] = min(constant, constants.get(kind, constant))
    code = _Code(scope)
    for (terms, comparison, _), constant in constants.items():
        total = code.spell_polynomial(dict(terms))
        code.lines.append(f"if not {total} {comparison} {-constant}: return False")
    return code.finish("True")


def _apart(terms: Polynomial) -> tuple[Polynomial, int]:
    return {monomial: factor for monomial, factor in terms.items() if monomial}, terms.get((), 0)


class _Code:
    """Its text holds only numbers and names of our own. Functions and other values come in through the globals.

    It runs for every new shape, so each product, term and sum is computed once.
    """

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._globals: dict[str, Any] = {}
        self._formulas = {source.number: f"f{source.number}" for source in scope.sources}
        self._names: dict[str, str] = {}
        self.lines: list[str] = []

    def spell(self, nest: Any) -> str:
        if isinstance(nest, Size):
            return self.spell_polynomial(nest.terms)
        if isinstance(nest, Formula):
            if nest.number not in self._formulas:
                self._formulas[nest.number] = self._named(self._spell_formula(nest))
            return self._formulas[nest.number]
        if type(nest) is int:
            return f"({nest})"
        if (parts := nests.opened(nest)) and next(nests.leaves(nest, Symbolic), None) is not None:
            if type(nest) in (tuple, list):
                return ("({},)" if type(nest) is tuple else "[{}]").format(", ".join(map(self.spell, nest)))
            return self._spell_call(*parts)
        name = f"c{id(nest)}"
        self._globals[name] = nest
        return name

    def spell_polynomial(self, terms: Polynomial) -> str:
        (varying, constant), parts = _apart(terms), []
        for monomial, factor in sorted(varying.items()):
            product = self._named("*".join(self.spell(self._scope.formulas[number]) for number in monomial))
            parts.append(product if factor == 1 else self._named(f"{factor}*{product}"))
        total = self._named(" + ".join(parts) or "0")
        return self._named(f"{total} + {constant}") if constant else total

    def _spell_formula(self, formula: Formula) -> str:
        if formula.function is operator.floordiv:
            return " // ".join(map(self.spell, formula.arguments))
        if formula.function is operator.getitem:
            call = "{}[{}]".format(*map(self.spell, formula.arguments))
        else:
            call = self._spell_call(formula.function, formula.arguments)
        return f"int({call})" if type(formula.hint) is int and formula.function not in (min, max) else call

    def _spell_call(self, function: Any, arguments: Sequence[Any]) -> str:
        return f"{self.spell(function)}({', '.join(map(self.spell, arguments))})"

    def _named(self, text: str) -> str:
        if text.isidentifier():
            return text
        if text not in self._names:
            self._names[text] = f"v{len(self._names)}"
            self.lines.append(f"{self._names[text]} = {text}")
        return self._names[text]

    def finish(self, result: str) -> Callable[..., Any]:
        parameters = ", ".join(f"f{source.number}" for source in self._scope.sources)
        exec("\n    ".join([f"def evaluate({parameters}):", *self.lines, f"return {result}"]), self._globals)
        return self._globals["evaluate"]

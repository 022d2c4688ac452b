"""Turns formulas into numbers for one request."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from dualnet.ir.sizes import nests, polynomials
from dualnet.ir.sizes.numbers import Formula, Size, Symbolic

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
    """Whether all guards hold for these sources. They are tried in their order, since each may protect the next."""
    code = _Code(scope)
    for (_, relation), size in scope.guards.items():
        condition = f"{code.spell(size)} {relation} 0"
        code.lines.append(f"if not {condition}: return False")
    return code.finish("True")


class _Code:
    """Its text holds only numbers and names of our own. Functions and other values come in through the globals."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._globals: dict[str, Any] = {}
        self._defined = {f"f{source.number}" for source in scope.sources}
        self.lines: list[str] = []

    def spell(self, nest: Any) -> str:
        if isinstance(nest, Size):
            formulas = self._scope.formulas
            return self._define(
                f"s{nest.number}", lambda: polynomials.spell(nest.terms, lambda n: self.spell(formulas[n]))
            )
        if isinstance(nest, Formula):
            return self._define(f"f{nest.number}", lambda: self._spell_formula(nest))
        if type(nest) is int:
            return f"({nest})"
        if (parts := nests.opened(nest)) and next(nests.leaves(nest, Symbolic), None) is not None:
            return self._spell_call(*parts)
        name = f"c{id(nest)}"
        self._globals[name] = nest
        return name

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

    def _define(self, name: str, spell: Callable[[], str]) -> str:
        if name not in self._defined:
            text = spell()
            self._defined.add(name)
            self.lines.append(f"{name} = {text}")
        return name

    def finish(self, result: str) -> Callable[..., Any]:
        parameters = ", ".join(f"f{source.number}" for source in self._scope.sources)
        exec("\n    ".join([f"def evaluate({parameters}):", *self.lines, f"return {result}"]), self._globals)
        return self._globals["evaluate"]

"""All that one plan knows and assumes about its free sizes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable
from numbers import Integral
from typing import Any, Literal

import numpy as np

from dualnet.ir.sizes import nests, polynomials
from dualnet.ir.sizes.numbers import TYPICAL_SIZE, Formula, Size, Symbolic, identity
from dualnet.ir.sizes.polynomials import Bounds, Polynomial

Relation = Literal["==", "!=", ">="]
"""How a guard's size compares with 0."""

LEAST_FREE, MOST_FREE = 2, 1 << 56
"""Sizes 0 and 1 change what a graph means, as in broadcasting, so they are never free."""
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le)
_RING = (operator.add, operator.sub, operator.mul)
_MIRRORED = {operator.gt: operator.lt, operator.ge: operator.le}


def _is_identical(a: Any, b: Any) -> bool:
    return np.shape(a) == np.shape(b) and np.asarray(a).tobytes() == np.asarray(b).tobytes()


def _terms(size: Any) -> Polynomial:
    return size.terms if type(size) is Size else polynomials.constant(size)


class Scope:
    """Only the thread that builds the plan may use it, until `close`."""

    def __init__(self) -> None:
        self.formulas: list[Formula] = []
        self.sources: list[Formula] = []
        """What is read off each request, in the order in which a `Binding` lists it."""
        self.guards: dict[tuple[int, Relation], Size] = {}
        self.text_is_code = False
        """While backends write their kernels, printing a size pins it. Otherwise text is only for messages."""
        self._closed, self._version = False, 0
        self._interned: dict[Hashable, Any] = {}
        self._results: dict[Hashable, Any] = {}

    def free_size(self, hint: int, typical: int = TYPICAL_SIZE) -> int:
        source = self.source(hint)
        source.bounds, source.typical = (LEAST_FREE, MOST_FREE), typical
        return self._standing_for(source)

    def source(self, hint: Any) -> Formula:
        self.sources.append(self._add_formula(None, (), hint))
        return self.sources[-1]

    def close(self) -> None:
        """The plan's range is final. From here on, whatever would narrow it is a fault."""
        self._closed, self.text_is_code = True, False
        self._results.clear()

    def normal(self, nest: Any) -> Any:
        """The same, in its simplest form. What is pinned becomes plain."""
        if not isinstance(nest, Symbolic):
            return nest if type(nest) is int else nests.replaced(nest, Symbolic, self.normal)
        if nest.version < self._version:
            nest.normal = self._normal_size(nest) if isinstance(nest, Size) else self._normal_formula(nest)
            nest.version = self._version
        return nest.normal

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """What stands for the function's result in each request. Nothing is known of it but its arguments."""
        arguments = self.normal(arguments)
        if next(nests.leaves(arguments, Symbolic), None) is None:
            return function(*arguments)
        if function is operator.floordiv and all(type(x) in (int, Size) for x in arguments):
            return self._divide(*arguments)
        return self._unknown(function, arguments)

    def operate(self, function: Callable[..., Any], a: Any, b: Any) -> Any:
        """One of Python's operators."""
        a, b = self.normal(a), self.normal(b)
        if function in _MIRRORED:
            function, a, b = _MIRRORED[function], b, a
        if type(a) not in (int, Size) or type(b) not in (int, Size):
            return bool(self.call(function, a, b)) if function in _COMPARISONS else self.call(function, a, b)
        if type(a) is type(b) is int:
            return function(a, b)
        key = function, a if type(a) is int else (a.number,), b if type(b) is int else (b.number,)
        if key not in self._results:
            result = self._operate(function, a, b)
            if function in _RING and type(result) is Size and result.version < self._version:
                result.normal, result.version = result, self._version
            self._results[key] = result
        return self._results[key]

    def pin(self, symbolic: Symbolic) -> Any:
        if isinstance(normal := self.normal(symbolic), Size):
            self._decide(self._size(polynomials.add(normal.terms, polynomials.constant(normal.hint), -1)), "==")
        elif isinstance(normal, Formula):
            bool(self.call(_is_identical, normal, normal.hint))
            normal.replacement = normal.hint
            self._learnt()
        for each in (symbolic, normal):
            if isinstance(each, Symbolic):
                each.normal, each.version = symbolic.hint, math.inf
        return symbolic.hint

    def bounds(self, size: Any) -> Bounds:
        return polynomials.bounds(_terms(self.normal(size)), lambda number: self.formulas[number].bounds)

    def exceeds(self, a: Any, b: Any) -> bool:
        """Whether it is plain to see that `a >= b` in every request. Both are in their simplest form."""
        if getattr(a, "hint", a) < getattr(b, "hint", b):
            return False
        difference = polynomials.add(_terms(a), _terms(b), -1)
        if len(difference) > 2 and any(c < 0 for monomial, c in difference.items() if monomial):
            return False
        return polynomials.bounds(difference, lambda number: self.formulas[number].bounds)[0] >= 0

    def unknowns_behind(self, nest: Any) -> set[int]:
        """The numbers of all the formulas that it takes to work the nest out."""
        found: set[int] = set()
        pending = list(nests.leaves(nest, Symbolic))
        while pending:
            last = pending.pop()
            for number in {n for m in last.terms for n in m} if isinstance(last, Size) else {last.number}:
                if number not in found:
                    found.add(number)
                    pending += nests.leaves(self.formulas[number].arguments, Symbolic)
        return found

    def exact_quotient(self, a: Any, b: Any) -> Any:
        terms = polynomials.quotient(_terms(self.normal(a)), _terms(self.normal(b)))
        return None if terms is None else self._size(terms)

    def _operate(self, function: Callable[..., Any], a: Any, b: Any) -> Any:
        if function is operator.add or function is operator.sub:
            return self._size(polynomials.add(_terms(a), _terms(b), function(0, 1)))
        if function is operator.mul:
            return self._size(polynomials.multiply(_terms(a), _terms(b)))
        if function is operator.mod:
            return a - a // b * b
        if function in (operator.eq, operator.ne):
            return self._decide(a - b, "==") == (function is operator.eq)
        if function in (operator.lt, operator.le):
            return self._decide(b - a - (function is operator.lt), ">=")
        return self.call(function, a, b)

    def _divide(self, a: Any, b: Any) -> Any:
        """Brings each quotient to one form, so that two ways to halve an image twice give the same size."""
        if type(b) is Size or not b:
            exact = self.exact_quotient(a, b) if type(b) is Size else None
            return self._unknown(operator.floordiv, (a, b)) if exact is None else exact
        if b < 0:
            return -a // -b
        if a.terms[polynomials.leading(a.terms)] < 0:
            return -((b - 1 - a) // b)
        whole = self._size({monomial: part for monomial, c in a.terms.items() if (part := c // b)})
        rest = {monomial: c % b for monomial, c in a.terms.items() if c % b}
        if not any(rest):
            return whole
        common = math.gcd(polynomials.content(rest), b)
        rest, b = {monomial: c // common for monomial, c in rest.items() if c >= common}, b // common
        head, offset = polynomials.leading(rest), rest.get((), 0)
        inner = self.formulas[head[0]]
        is_lone = len(head) == rest[head] == len(rest) - bool(offset) == 1
        if is_lone and inner.function is operator.floordiv and not inner.settled and type(inner.arguments[1]) is int:
            dividend, divisor = inner.arguments
            return whole + (dividend + offset * divisor) // (divisor * b)
        return whole + self._unknown(operator.floordiv, (self._size(rest), b))

    def _unknown(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        key = function, identity(arguments)
        if key not in self._interned:
            hint = function(*nests.replaced(arguments, Symbolic, lambda x: x.hint))
            formula = self._interned[key] = self._add_formula(function, arguments, hint)
            formula.bounds = (0, 1) if isinstance(hint, bool | np.bool_) else self._bounds_of_call(function, arguments)
        return self.normal(self._standing_for(self._interned[key]))

    def _bounds_of_call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Bounds:
        if function in (min, max, operator.floordiv) and all(type(x) in (int, Size) for x in arguments):
            lows, highs = zip(*map(self.bounds, arguments), strict=True)
            if function is not operator.floordiv:
                return function(lows), function(highs)
            if lows[0] >= 0 and lows[1] > 0:
                return lows[0] // highs[1], highs[0] // lows[1] if highs[0] < math.inf else math.inf
        return -math.inf, math.inf

    def _add_formula(self, function: Callable[..., Any] | None, arguments: tuple[Any, ...], hint: Any) -> Formula:
        hint = int(hint) if isinstance(hint, Integral | np.bool_) else hint
        self.formulas.append(Formula(self, function, arguments, hint, len(self.formulas)))
        return self.formulas[-1]

    def _standing_for(self, formula: Formula) -> Any:
        return self._size({(formula.number,): 1}) if type(formula.hint) is int else formula

    def _size(self, terms: Polynomial) -> Any:
        if not any(terms):
            return terms.get((), 0)
        if (key := frozenset(terms.items())) not in self._interned:
            hint = sum(c * math.prod(self.formulas[number].hint for number in m) for m, c in terms.items())
            self._interned[key] = Size(self, terms, hint, len(self._interned))
        return self._interned[key]

    def _normal_size(self, size: Size) -> Any:
        total: Polynomial = {}
        for monomial, coefficient in size.terms.items():
            product = polynomials.constant(coefficient)
            for number in monomial:
                product = polynomials.multiply(product, _terms(self.normal(self.formulas[number])))
            total = polynomials.add(total, product)
        return self._size(total)

    def _normal_formula(self, formula: Any) -> Any:
        if formula.replacement is not None:
            return self.normal(formula.replacement)
        if formula.settled or (arguments := self.normal(formula.arguments)) is formula.arguments:
            return self._standing_for(formula)
        formula.settled = True  # the new call may be one that has been replaced by this very formula
        result = self.call(formula.function, *arguments)
        formula.settled = False
        return int(result) if isinstance(result, Integral | np.bool_) else result

    def _decide(self, size: Any, asked: Literal["==", ">="]) -> bool:
        """How the size compares with 0 in this request. The plan's range shrinks to the requests that agree."""
        size = self.normal(size)
        if type(size) is int:
            return size == 0 if asked == "==" else size >= 0
        low, high = self.bounds(size)
        if high < 0 or low > 0 or (low == 0 and asked == ">="):
            return asked == ">=" and low >= 0
        if asked == ">=":
            self._require(size if size.hint >= 0 else -size - 1, ">=")
            return bool(size.hint >= 0)
        if size.hint == 0:
            self._require(size, "==")
        elif low == 0 or high == 0:
            self._require((size if low == 0 else -size) - 1, ">=")
        elif size.terms.get((), 0) % polynomials.content(size.terms) == 0:
            self._require(size, "!=")
        return bool(size.hint == 0)

    def _require(self, size: Size, relation: Relation) -> None:
        common = polynomials.content(size.terms)
        size = self._size({monomial: c // common for monomial, c in size.terms.items() if c // common})
        if (size.number, relation) in self.guards:
            return
        assert not self._closed, "a size was compared or pinned after its plan had been built"
        self.guards[size.number, relation] = size
        head = polynomials.leading(size.terms)
        if relation == "==":
            self._solve(size.terms)
        elif relation == ">=" and len(head) == len(size.terms) - (() in size.terms) == 1:
            formula, offset = self.formulas[head[0]], size.terms.get((), 0)
            low, high = formula.bounds
            formula.bounds = (max(low, -offset), high) if size.terms[head] > 0 else (low, min(high, offset))

    def _solve(self, terms: Polynomial) -> None:
        """The polynomial is 0. If that gives one unknown in terms of the others, replace it from now on."""
        for number in next(iter(terms)):
            if self.formulas[number].bounds[0] > 0:
                terms = polynomials.quotient(terms, {(number,): 1}) or terms
        solutions = {
            monomial[0]: polynomials.add({monomial: 1}, terms, -c)
            for monomial, c in terms.items()
            if len(monomial) == abs(c) == 1 and sum(monomial[0] in other for other in terms) == 1
        }
        if solutions:  # a sum says more about its sign than a difference does
            number = max(solutions, key=lambda n: (all(c > 0 for c in solutions[n].values()), n))
            solved = self.formulas[number]
            for other in {n for monomial in solutions[number] for n in monomial}:
                self.formulas[other].settled |= number in self.unknowns_behind(self.formulas[other].arguments)
            solved.replacement = self._size(solutions[number])
            if list(solutions[number].values()) == [1] and len(heirs := next(iter(solutions[number]))) == 1:
                heir = self.formulas[heirs[0]]
                heir.bounds = max(heir.bounds[0], solved.bounds[0]), min(heir.bounds[1], solved.bounds[1])
            self._learnt()

    def _learnt(self) -> None:
        self._version += 1
        self._results.clear()

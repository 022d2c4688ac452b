"""How to work with free sizes and leave a plan's range as wide as it is."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

from dualnet.ir.sizes import nests
from dualnet.ir.sizes.numbers import Formula, Size, Symbolic, identity

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])


def _any_symbolic(nest: Any) -> Symbolic | None:
    return next(nests.leaves(nest, Symbolic), None)


def _normal(nest: T) -> T:
    return nests.replaced(nest, Symbolic, lambda x: x.scope.normal(x))


def holds_symbols(nest: Any) -> bool:
    """Whether it needs a `Binding`, which it does even if all its sizes have been pinned."""
    return _any_symbolic(nest) is not None


def is_free(nest: Any) -> bool:
    """Whether any of it may differ between the requests that the plan serves."""
    return any(isinstance(x.scope.normal(x), Symbolic) for x in nests.leaves(nest, Symbolic))


def pinned(nest: T) -> T:
    return nests.replaced(nest, Symbolic, Symbolic.pin)


def first_seen(nest: T) -> T:
    """As in the request that the plan is built for. That is for messages: no choice may rest on it."""
    return nests.replaced(nest, Symbolic, lambda x: x.hint)


def whole(number: Any) -> int:
    """`int(number)`, without pinning."""
    return math.trunc(number) if isinstance(number, Symbolic) else int(number)


def same(a: Any, b: Any) -> bool:
    """True if they are equal in every request. Sizes that merely happen to be equal are not the same."""
    if type(a) is type(b) is int:
        return a == b
    return a is b or (identity(_normal(a)) == identity(_normal(b)) if _any_symbolic((a, b)) is not None else a == b)


def exact_quotient(a: int, b: int) -> int | None:
    """`a // b` if that leaves no remainder in any request."""
    if (symbolic := _any_symbolic((a, b))) is not None:
        return symbolic.scope.exact_quotient(a, b)
    return None if a % b else a // b


def largest(*sizes: int) -> int:
    return _extreme(max, sizes)


def smallest(*sizes: int) -> int:
    return _extreme(min, sizes)


def _extreme(function: Callable[..., int], sizes: tuple[int, ...]) -> int:
    if (symbolic := _any_symbolic(sizes)) is None:
        return function(sizes)
    scope, sign = symbolic.scope, 1 if function is max else -1
    kept: list[int] = []
    for size in {identity(size): size for size in scope.normal(sizes)}.values():
        if not any(scope.exceeds(*(other, size)[::sign]) for other in kept):
            kept = [other for other in kept if not scope.exceeds(*(size, other)[::sign])] + [size]
    return kept[0] if len(kept) == 1 else scope.call(function, *kept)


def typical(nest: T) -> T:
    """As in a made-up request of middling sizes. A choice that rests on it does not depend on which request came first,
    and so neither does the last bit of a result. It is for counts and strides, so what is free comes out positive."""
    return _typical_nest({}, nest)


def _typical_nest(known: dict[int, Any], nest: T) -> T:
    """`known` holds each formula's value, since in a chain of layers the ways that lead to one double with each."""
    return nests.replaced(nest, Symbolic, functools.partial(_typical, known))


def _typical(known: dict[int, Any], symbolic: Symbolic) -> Any:
    scope = symbolic.scope
    normal = scope.normal(symbolic)
    if isinstance(normal, Size):
        terms = normal.terms.items()
        value = sum(c * math.prod(_typical_formula(known, scope.formulas[n]) for n in factors) for factors, c in terms)
        return abs(value) or 1  # a difference of two sizes is still a count
    return _typical_formula(known, normal) if isinstance(normal, Formula) else normal


def _typical_formula(known: dict[int, Any], formula: Formula) -> Any:
    if formula.number not in known:
        value: Any = formula.typical
        if formula.function is not None and not formula.settled:
            with contextlib.suppress(Exception):  # it reads fed values, or has no meaning at these sizes
                value = formula.function(*_typical_nest(known, formula.arguments))
        is_count = type(formula.hint) is int
        known[formula.number] = int(min(max(value, formula.bounds[0]), formula.bounds[1])) if is_count else value
    return known[formula.number]


def deferred(function: Function) -> Function:
    """For a pure function that branches on sizes, or makes a table from them. It then runs once for each new shape.

    A whole number that it returns becomes a `Size`, and a tuple is taken apart. Anything else becomes a `Formula`.
    """

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if (symbolic := _any_symbolic(arguments)) is None:
            return function(*arguments)
        return _taken_apart(symbolic.scope.call(function, *arguments))

    return cast(Function, call)


def _taken_apart(result: Any) -> Any:
    if not isinstance(result, Formula) or not isinstance(result.hint, tuple):
        return result
    items = [_taken_apart(result.scope.call(operator.getitem, result, i)) for i in range(len(result.hint))]
    return tuple(items) if type(result.hint) is tuple else type(result.hint)(*items)

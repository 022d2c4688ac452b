"""The objects that stand in for numbers while a plan is built. Their `Scope` does the thinking."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from dualnet.ir.sizes import nests
from dualnet.ir.sizes.polynomials import Bounds, Polynomial

if TYPE_CHECKING:
    from dualnet.ir.sizes.scope import Scope

TYPICAL_SIZE = 384
_OPERATORS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.true_divide: operator.truediv,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
}


def _binary(function: Callable[..., Any], reflected: bool = False) -> Any:
    def method(self: Symbolic, other: Any) -> Any:
        if isinstance(other, np.ndarray):
            return function(other, self.pin()) if reflected else function(self.pin(), other)
        if not isinstance(other, _NUMBERS):
            return NotImplemented
        other = int(other) if isinstance(other, np.integer | np.bool_ | bool) else other
        return self.scope.operate(function, other, self) if reflected else self.scope.operate(function, self, other)

    return method


def _both_ways(function: Callable[..., Any]) -> tuple[Any, Any]:
    return _binary(function), _binary(function, reflected=True)


class Symbolic:
    """Something that follows from a request's sizes. `hint` is its value in the request that the plan is built for."""

    __slots__ = ("hint", "normal", "scope", "version")
    hint: Any
    scope: Scope
    normal: Any
    """Its simplest form as of the scope's `version`. Equalities that the scope learns later make it simpler still."""
    version: float

    def pin(self) -> Any:
        return self.scope.pin(self)

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __or__, __ror__ = _both_ways(operator.or_)
    __and__, __rand__ = _both_ways(operator.and_)
    __lshift__, __rlshift__ = _both_ways(operator.lshift)
    __rshift__, __rrshift__ = _both_ways(operator.rshift)
    __eq__, __ne__ = _binary(operator.eq), _binary(operator.ne)
    __lt__, __gt__ = _both_ways(operator.lt)
    __le__, __ge__ = _both_ways(operator.le)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __floor__(self) -> Any:
        return self if isinstance(self, Size) else self.scope.call(math.floor, self)

    def __ceil__(self) -> Any:
        return self if isinstance(self, Size) else self.scope.call(math.ceil, self)

    def __trunc__(self) -> Any:
        return self if isinstance(self, Size) else self.scope.call(int, self)

    def __round__(self, digits: int | None = None) -> Any:
        return self.scope.call(round, self, digits)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __int__(self) -> int:
        return int(self.pin())

    def __float__(self) -> float:
        return float(self.pin())

    def __hash__(self) -> int:
        return hash(self.pin())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.pin(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        inputs = tuple(x[()] if isinstance(x, np.ndarray) and not x.ndim else x for x in inputs)
        if ufunc in _OPERATORS and method == "__call__" and all(isinstance(x, _NUMBERS) for x in inputs):
            plain = (int(x) if isinstance(x, np.integer | np.bool_) else x for x in inputs)
            return self.scope.operate(_OPERATORS[ufunc], *plain)
        return getattr(ufunc, method)(*nests.replaced(inputs, Symbolic, Symbolic.pin), **options)

    def __format__(self, specification: str) -> str:
        return format(self.pin() if self.scope.text_is_code else self.hint, specification)

    def __repr__(self) -> str:
        return format(self)


_NUMBERS = (Symbolic, int, float, np.number, np.bool_)


class Formula(Symbolic):
    """`function(*arguments)` for each request, or without a function, something that is read off the request.

    A whole number is met only as an unknown of a `Size`. Any other, such as a float or an array, stands for itself.
    """

    __slots__ = ("arguments", "bounds", "function", "number", "replacement", "settled", "typical")

    def __init__(
        self, scope: Scope, function: Callable[..., Any] | None, arguments: tuple[Any, ...], hint: Any, number: int
    ) -> None:
        self.scope, self.function, self.arguments, self.hint, self.number = scope, function, arguments, hint, number
        self.normal, self.version = None, -1
        self.bounds: Bounds = (-math.inf, math.inf)
        self.typical = TYPICAL_SIZE
        """What to take it for, if that does not follow from its arguments."""
        self.replacement: Any = None
        """What a guard says that it equals."""
        self.settled = False
        """Its arguments are left as they are, since one of them has been replaced by a function of it."""


class Size(Symbolic):
    """A whole number: a polynomial in the scope's formulas. Equal polynomials are one object."""

    __slots__ = ("number", "terms")

    def __init__(self, scope: Scope, terms: Polynomial, hint: int, number: int) -> None:
        self.scope, self.terms, self.hint, self.number = scope, terms, hint, number
        self.normal, self.version = None, -1

    def __index__(self) -> int:
        return int(self.pin())

    def bit_length(self) -> int:
        return self.scope.call(int.bit_length, self)


def identity(nest: Any) -> Hashable:
    """A key that pins nothing. It is equal only for nests that are equal in every request."""
    if isinstance(nest, Formula | Size):
        return isinstance(nest, Size), "number", nest.number
    if parts := nests.opened(nest):
        return type(nest), *[item if type(item) is int else identity(item) for item in parts[1]]
    if isinstance(nest, float | np.floating):  # the two zeros differ, and NaN is itself
        return repr(nest)
    return (type(nest), nest) if isinstance(nest, Hashable) else (id, id(nest))

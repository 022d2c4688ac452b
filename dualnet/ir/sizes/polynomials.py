"""Polynomials with whole coefficients. A monomial is the sorted numbers of its unknowns, and none is stored with 0."""

from __future__ import annotations

import math
from collections.abc import Callable

Monomial = tuple[int, ...]
Polynomial = dict[Monomial, int]
Bounds = tuple[float, float]


def constant(value: int) -> Polynomial:
    return {(): value} if value else {}


def add(a: Polynomial, b: Polynomial, factor: int = 1) -> Polynomial:
    """`a + factor * b`."""
    total = dict(a)
    for monomial, coefficient in b.items():
        total[monomial] = total.get(monomial, 0) + factor * coefficient
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    if len(b) == 1 and () in b:
        return {monomial: coefficient * b[()] for monomial, coefficient in a.items()}
    product: Polynomial = {}
    for left, factor in a.items():
        product = add(product, {tuple(sorted(left + right)): coefficient for right, coefficient in b.items()}, factor)
    return product


def leading(p: Polynomial) -> Monomial:
    return max(p, key=lambda monomial: (len(monomial), monomial[::-1]))


def without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    """None unless the monomial holds all the factors."""
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def quotient(dividend: Polynomial, divisor: Polynomial) -> Polynomial | None:
    """None unless the division leaves no remainder, whatever the unknowns."""
    result: Polynomial = {}
    head = leading(divisor)
    while dividend:
        top = leading(dividend)
        if (monomial := without(top, head)) is None or dividend[top] % divisor[head]:
            return None
        result[monomial] = dividend[top] // divisor[head]
        dividend = add(dividend, multiply({monomial: result[monomial]}, divisor), -1)
    return result


def bounds(p: Polynomial, bounds_of: Callable[[int], Bounds]) -> Bounds:
    low: float = 0
    high: float = 0
    for monomial, coefficient in p.items():
        ends: Bounds = (coefficient, coefficient)
        for unknown in monomial:
            corners = [a * b if a and b else 0 for a in ends for b in bounds_of(unknown)]
            ends = min(corners), max(corners)
        low, high = low + ends[0], high + ends[1]
    return low, high


def content(p: Polynomial) -> int:
    """The greatest common divisor of the coefficients, the constant term aside."""
    return math.gcd(*(coefficient for monomial, coefficient in p.items() if monomial))


def spell(p: Polynomial, name_of: Callable[[int], str]) -> str:
    """As people would write it."""
    text = ""
    for monomial, coefficient in sorted(p.items(), key=lambda term: (term[1] < 0, -len(term[0]), term[0])):
        factors = [str(abs(coefficient))] * (abs(coefficient) != 1 or not monomial) + list(map(name_of, monomial))
        text += (" - " if coefficient < 0 else " + ") + "*".join(factors)
    return text.removeprefix(" + ").lstrip() or "0"

"""exp, tanh, erf and their kin on float32 vectors, each within 4e-7 of the true value, relatively."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dualnet.ir.expr import F32, I32
from dualnet_cpu.codegen.vectors import Vec

# Coefficients are minimax fits, from the lowest power up.
_EXPM1 = (0.5, 0.16666576, 0.041666463, 0.008363203, 0.0013933684)  # (exp(r) - 1 - r) / r**2 on |r| <= ln(2) / 2
_LOG = (2.0, 0.66666771, 0.39978063, 0.29859694)  # log((1 + s) / (1 - s)) / s, in s**2 <= 0.0295
_ERF = (
    (1.1283791, 0.18966784, 0.05266822, 0.0037383905, 0.00028506335, 2.0664672e-06),
    (1, 0.5014215, 0.11381938, 0.0149143655, 0.0011573873, 3.827002e-05),
)
_TANH = (
    (1, 0.13381025, 0.0034955875, 2.0609074e-05, 1.3354651e-08),
    (1, 0.46714342, 0.02587698, 0.0003285634, 7.776554e-07),
)
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_LN2_HIGH = 0.693359375  # has few bits, so that its multiples are exact
_LN2_LOW = math.log(2) - _LN2_HIGH


def polynomial(x: Vec, coefficients: Sequence[float]) -> Vec:
    total = x.e.constant(coefficients[-1], x.dtype, x.lanes)
    for coefficient in coefficients[-2::-1]:
        total = x.e.fma(total, x, coefficient)
    return total


def _split_exp(x: Vec) -> tuple[Vec, Vec]:
    """`(m, n)` with `exp(x) = (1 + m) * 2**n`."""
    e = x.e
    shifted = e.fma(x, 1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    r = e.fma(n, -_LN2_LOW, e.fma(n, -_LN2_HIGH, x))
    return e.fma(r * r, polynomial(r, _EXPM1), r), shifted.view(I32) - e.constant(_ROUNDER, F32).view(I32)


def _power_of_two(n: Vec) -> Vec:
    return ((n + 127) << 23).view(F32)


def exp(x: Vec) -> Vec:
    m, n = _split_exp(x.e.min(x.e.max(x, -104), 89))
    half = _power_of_two(n >> 1)  # in two steps, to reach both the subnormals and infinity
    return x.e.fma(m, half, half) * _power_of_two(n - (n >> 1))


def exp_of_negative(x: Vec) -> Vec:
    """For `x <= 0`. Results that would be subnormal, and slow whatever reads them, are 0."""
    m, n = _split_exp(x.e.max(x, -88))
    scale = _power_of_two(n)
    return x.e.fma(m, scale, scale)


def expm1(x: Vec) -> Vec:
    m, n = _split_exp(x.e.min(x.e.max(x, -80), 89))
    half = _power_of_two(n - 1)  # half the scale, which stays finite
    return x.e.select(n.eq(0), m, x.e.fma(m, half, half - 0.5) * 2)


def logistic(x: Vec) -> Vec:
    small = exp_of_negative(-x.apply("fabs"))
    return x.e.select(x > 0, 1, small) / (small + 1)


def log(x: Vec) -> Vec:
    e, tiny = x.e, x < 2.0**-126
    bits = e.select(tiny, x * 2.0**23, x).view(I32)
    exponent = (bits - e.constant(math.sqrt(0.5), F32).view(I32)) >> 23
    mantissa = (bits - (exponent << 23)).view(F32)  # between sqrt(1/2) and sqrt(2)
    s = (mantissa - 1) / (mantissa + 1)
    n = e.select(tiny, exponent - 23, exponent).cast(F32)
    result = e.fma(n, _LN2_HIGH, e.fma(n, _LN2_LOW, s * polynomial(s * s, _LOG)))
    special = e.select(x.eq(0), -math.inf, e.select(x < 0, math.nan, x))
    return e.select((x > 0) & (x < math.inf), result, special)


def log1p(x: Vec) -> Vec:
    rounded = x + 1  # the quotient below undoes this rounding
    return x.e.select(rounded.eq(1) | x.eq(math.inf), x, log(rounded) * (x / (rounded - 1)))


def _saturating(x: Vec, limit: float, fit: Sequence[Sequence[float]]) -> Vec:
    square = x.e.min(x * x, limit**2)
    return x.e.min(x.e.max(x * polynomial(square, fit[0]) / polynomial(square, fit[1]), -1), 1)


def tanh(x: Vec) -> Vec:
    return _saturating(x, 9, _TANH)


def erf(x: Vec) -> Vec:
    return _saturating(x, 3.9, _ERF)

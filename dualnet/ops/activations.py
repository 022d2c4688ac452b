"""Activations and other composite elementwise functions, each written once for every frontend and backend.

Continuous functions avoid comparisons, since a comparison keeps the convolution before it off Winograd kernels.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from dualnet.ir.expr import Term, call, where
from dualnet.ir.graph import Value

Operand = Term | float


def relu(x: Term) -> Term:
    return call("max", x, 0)


def clamp(x: Term, low: Operand, high: Operand) -> Term:
    return call("min", call("max", x, low), high)


def leaky_relu(x: Term, slope: Operand) -> Term:
    return relu(x) + call("min", x, 0) * slope


def parametric_relu(slopes: Value) -> Callable[[Term, Term], Term]:
    """The function for these slopes. One that is not finite must not touch a positive value."""
    return (
        leaky_relu if slopes.constant and slopes.constant.is_finite() else lambda x, slope: where(x < 0, x * slope, x)
    )


def hard_sigmoid(x: Term, slope: Operand, offset: Operand) -> Term:
    return clamp(x * slope + offset, 0, 1)


def hard_swish(x: Term) -> Term:
    return x * hard_sigmoid(x, 1 / 6, 0.5)


def elu(x: Term, alpha: Operand) -> Term:
    return relu(x) + call("expm1", call("min", x, 0)) * alpha


def softplus(x: Term) -> Term:
    return relu(x) + call("log1p", call("exp", -call("abs", x)))  # the plain form overflows above 88


def softsign(x: Term) -> Term:
    return x / (call("abs", x) + 1)


def gelu(x: Term) -> Term:
    return x * 0.5 * (call("erf", x * math.sqrt(0.5)) + 1)


def gelu_tanh(x: Term) -> Term:
    return x * 0.5 * (call("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)


def floor_mod(a: Term, b: Term) -> Term:
    """The remainder with the sign of the divisor."""
    rest = call("mod", a, b)
    return where(call("ne", rest, 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def round_away(x: Term) -> Term:
    """Halves go away from zero."""
    whole = call("floor", call("abs", x))
    return call("sign", x) * where(call("abs", x) - whole >= 0.5, whole + 1, whole)


def nearest_level(steps: Term, zero: Term, dtype: np.dtype, bits: int = 0) -> Term:
    """Quantises a number of steps from the zero point to the range of `dtype`, or of so many bits. It stays a float."""
    levels = 1 << (bits or 8 * dtype.itemsize)
    lowest = -levels // 2 if dtype.kind == "i" else 0
    return clamp(call("rint", steps) + zero.cast(steps.dtype), lowest, lowest + levels - 1)

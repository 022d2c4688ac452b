"""Arithmetic, comparisons, activations and changes of type."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from dualnet.errors import require
from dualnet.frontends.tflite.attributes import ACTIVATION, BOOL, FLOAT, FLOATS, INT, UNREAD, builtin
from dualnet.frontends.tflite.registry import Node, lowers
from dualnet.ir.expr import F32, F64, I32, Term, call
from dualnet.ir.graph import Value
from dualnet.ops import activations
from dualnet.ops.builder import Builder

Function = str | Callable[..., Term]


def _floor_div(a: Term, b: Term) -> Term:
    return call("floor", a / b) if a.dtype.kind == "f" else (a - activations.floor_mod(a, b)) / b


def _same_name(kinds: str) -> dict[str, Function]:
    return {kind: kind.lower() for kind in kinds.split()}


_UNARY: dict[str, Function] = {
    **_same_name("ABS CEIL COS EXP FLOOR LOG LOGISTIC NEG SIGN SIN SQRT TANH"),
    "ELU": partial(activations.elu, alpha=1),
    "HARD_SWISH": activations.hard_swish,
    "LOGICAL_NOT": "not",
    "RELU": activations.relu,
    "RELU6": partial(activations.clamp, low=0, high=6),
    "RELU_0_TO_1": partial(activations.clamp, low=0, high=1),
    "RELU_N1_TO_1": partial(activations.clamp, low=-1, high=1),
    "ROUND": "rint",
}
_BINARY: dict[str, Function] = {
    "ATAN2": "atan2",
    "BITWISE_XOR": "xor",
    "EQUAL": "eq",
    "FLOOR_DIV": _floor_div,
    "FLOOR_MOD": activations.floor_mod,
    "LESS": "lt",
    "LESS_EQUAL": "le",
    "LOGICAL_AND": "and",
    "LOGICAL_OR": "or",
    "MAXIMUM": "max",
    "MINIMUM": "min",
    "NOT_EQUAL": "ne",
    "RIGHT_SHIFT": "shr",
    "STABLEHLO_ADD": "add",
    "STABLEHLO_AND": "and",
    "STABLEHLO_MAXIMUM": "max",
    "STABLEHLO_MINIMUM": "min",
    "STABLEHLO_MULTIPLY": "mul",
}


def activate(b: Builder, node: Node, x: Value) -> Value:
    """The activation that is fused into an operator."""
    return x if node["activation"] is None else b.map(_UNARY[node["activation"]], x)


def activation_of(node: Node) -> Callable[[Term], Term]:
    """The same, for use inside an expression."""
    function = _UNARY.get(node["activation"], lambda x: x)
    return partial(call, function) if isinstance(function, str) else function


@lowers(" ".join(_UNARY))
def unary(b: Builder, node: Node, x: Value) -> Value:
    return b.map(_UNARY[node.kind], x)


@lowers(" ".join(_BINARY))
def binary(b: Builder, node: Node, x: Value, y: Value) -> Value:
    return b.map(_BINARY[node.kind], x, y)


@lowers("GREATER GREATER_EQUAL")
def greater(b: Builder, node: Node, x: Value, y: Value) -> Value:
    return b.map("lt" if node.kind == "GREATER" else "le", y, x)


@lowers("ADD", builtin(11, activation=ACTIVATION, power_of_two_scales=UNREAD))
@lowers("SUB", builtin(28, activation=ACTIVATION, power_of_two_scales=UNREAD))
@lowers("MUL", builtin(21, activation=ACTIVATION))
@lowers("DIV", builtin(29, activation=ACTIVATION))
def arithmetic(b: Builder, node: Node, x: Value, y: Value) -> Value:
    return activate(b, node, b.map(node.kind.lower(), x, y))


@lowers("ADD_N")
def add_n(b: Builder, node: Node, first: Value, *rest: Value) -> Value:
    return reduce(partial(b.map, "add"), rest, first)


# These three are spelled in single ops, among which the passes recognise a layer norm.
@lowers("SQUARE")
def square(b: Builder, node: Node, x: Value) -> Value:
    return b.map("mul", x, x)


@lowers("SQUARED_DIFFERENCE")
def squared_difference(b: Builder, node: Node, x: Value, y: Value) -> Value:
    return square(b, node, b.map("sub", x, y))


@lowers("RSQRT")
def rsqrt(b: Builder, node: Node, x: Value) -> Value:
    return b.map("div", 1, b.map("sqrt", x))


@lowers("POW")
def power(b: Builder, node: Node, x: Value, y: Value) -> Value:
    if x.dtype.kind == "f":
        return b.map("pow", x, y)
    return b.cast(b.map(lambda base, n: call("rint", call("pow", base.cast(F64), n.cast(F64))), x, y), x.dtype)


@lowers("PRELU")
def parametric_relu(b: Builder, node: Node, x: Value, slopes: Value) -> Value:
    return b.map(activations.parametric_relu(slopes), x, slopes)


@lowers("LEAKY_RELU", builtin(75, alpha=FLOAT))
def leaky_relu(b: Builder, node: Node, x: Value) -> Value:
    return b.map(partial(activations.leaky_relu, slope=node["alpha"]), x)


@lowers("GELU", builtin(116, approximate=BOOL))
def gelu(b: Builder, node: Node, x: Value) -> Value:
    return b.map(activations.gelu_tanh if node["approximate"] else activations.gelu, x)


@lowers("SELECT SELECT_V2")
def select(b: Builder, node: Node, condition: Value, x: Value, y: Value) -> Value:
    if node.kind == "SELECT" and condition.rank == 1:  # the older form picks whole rows
        condition = b.reshape(condition, condition.shape + (1,) * (x.rank - 1))
    return b.map("where", condition, x, y)


@lowers("BUCKETIZE", builtin(115, boundaries=FLOATS))
def bucketize(b: Builder, node: Node, x: Value) -> Value:
    wide = F32 if x.dtype == F32 else F64
    below = b.map("lt", b.unsqueeze(b.cast(x, wide), -1), b.constant(node["boundaries"], wide))
    return b.reduce(b.cast(b.map("not", below), I32), "sum", [-1], keep_axes=False)


@lowers("CAST", builtin(37, source=UNREAD, target=UNREAD), "complex")
def cast(b: Builder, node: Node, x: Any) -> Any:
    if node.operator.outputs[0].dtype is not None:
        return b.cast(x[0] if isinstance(x, list) else x, node.dtype())
    return x if isinstance(x, list) else [b.cast(x, F32), b.broadcast(b.constant(0, F32), x.shape)]


@lowers("BITCAST", mode="host")
def bitcast(node: Node, x: np.ndarray) -> np.ndarray:
    target = node.dtype()
    require("b" not in (x.dtype.kind, target.kind), "booleans have no bits to reinterpret")
    if target.itemsize <= x.itemsize:
        shape = x.shape if target.itemsize == x.itemsize else (*x.shape, x.itemsize // target.itemsize)
    else:
        shape = x.shape[:-1]
        require(
            x.shape[-1:] == (target.itemsize // x.itemsize,), f"the last axis of {x.shape} does not make a {target}"
        )
    return np.frombuffer(x.tobytes(), target).reshape(shape)


@lowers("DEQUANTIZE QUANTIZE", mode="stored")
def change_quantization(b: Builder, node: Node, x: Value) -> Value:
    real = node.real(b, 0, x)
    require(real.dtype.kind == "f", "its input is neither quantised nor a float")
    return b.cast(real, F32 if node.kind == "QUANTIZE" else node.dtype())


@lowers("DENSIFY READ_VARIABLE", mode="stored")
def identity(b: Builder, node: Node, x: Value) -> Value:
    """By now a sparse constant is dense, and a variable has been replaced by its value."""
    return x


@lowers("FAKE_QUANT", builtin(58, low=FLOAT, high=FLOAT, bits=INT, narrow=BOOL))
def fake_quant(b: Builder, node: Node, x: Value) -> Value:
    low, high, first = node["low"], node["high"], int(node["narrow"])
    require(2 <= node["bits"] <= 16 and 0 < high - low < np.inf, "it needs 2 to 16 bits and a range that is not empty")
    last = (1 << node["bits"]) - 1
    scale = (high - low) / (last - first)
    zero = np.floor(np.clip(first - low / scale, first, last) + 0.5)  # the range moves so that 0 is a level
    low, high = float((first - zero) * scale), float((last - zero) * scale)
    return b.map(lambda v: call("floor", (activations.clamp(v, low, high) - low) / scale + 0.5) * scale + low, x)


@lowers("ZEROS_LIKE", mode="stored")
def zeros_like(b: Builder, node: Node, x: Value) -> Value:
    return b.broadcast(b.constant(0, x.dtype), x.shape)

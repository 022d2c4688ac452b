"""Between real numbers and their codes: `real = (code - zero) * scale`.

`passes.integers` finds the layers that these ops surround. What is left of them becomes `Map`s.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dualnet.errors import ModelError
from dualnet.ir.expr import F32, F64, I32, Expr, Term, call, compute_dtype, trace, where
from dualnet.ir.graph import Op, Type, Value
from dualnet.ops.activations import nearest_level
from dualnet.ops.builder import Builder
from dualnet.ops.decompositions import decompose
from dualnet.ops.elementwise import broadcast_shapes

I8, U8 = np.dtype("int8"), np.dtype("uint8")
BYTES = (I8, U8)


def nearest_code(steps: Term, zero: Term, bits: int = 0) -> Term:
    """The code that lies so many steps from `zero`, within its type or so many bits. Halves go to the even step.

    Bytes have the form that `rounded_byte` finds, in which NaN gives the lowest code.
    """
    if bits or zero.dtype not in BYTES:
        return nearest_level(steps, zero, zero.dtype, bits).cast(zero.dtype)
    if zero.dtype == I8:
        return (nearest_code(steps, zero.cast(U8) ^ 128) ^ 128).cast(I8)
    return (call("rint", steps) + zero.cast(steps.dtype)).cast(U8)


def rounded_byte(expr: Expr, position: int) -> tuple[int, int] | None:
    """If that instruction is the `nearest_code` of a uint8, the positions of its steps and its zero point.

    CPUs and GPUs have instructions that do the whole of it in a few steps.
    """
    steps = expr.instructions
    cast = steps[position]
    if (cast.op, cast.dtype) != ("cast", U8) or (total := steps[cast.args[0]])[:2] != ("add", F32):
        return None
    whole, zero = (steps[index] for index in total.args)
    if (whole.op, zero.op) != ("rint", "cast") or steps[zero.args[0]].dtype != U8:
        return None
    return whole.args[0], zero.args[0]


def _check_parameters(x: Value, scale: Value, zero: Value) -> None:
    if compute_dtype(scale.dtype) != F32 or broadcast_shapes([x.shape, scale.shape, zero.shape]) != x.shape:
        raise ModelError(f"the scale {scale} and the zero point {zero} do not suit {x}")


@dataclass(frozen=True)
class Quantize(Op):
    """The codes nearest to `x / scale + zero`, in the zero point's type. Both parameters broadcast to `x`."""

    bits: int = 0
    """If the codes are narrower than their type."""

    takes_halves = False

    def infer(self, x: Value, scale: Value, zero: Value) -> Type:
        _check_parameters(x, scale, zero)
        if compute_dtype(x.dtype) != F32 or zero.dtype.kind not in "iu":
            raise ModelError(f"cannot quantise {x.dtype} values to {zero.dtype}")
        return Type(x.shape, zero.dtype)

    def reference(self, x: np.ndarray, scale: np.ndarray, zero: np.ndarray) -> np.ndarray:
        steps = np.divide(x, scale, dtype=compute_dtype(x.dtype))
        return trace(lambda s, z: nearest_code(s, z, self.bits), [steps.dtype, zero.dtype]).evaluate([steps, zero])


@dataclass(frozen=True)
class Dequantize(Op):
    """`(codes - zero) * scale`, as float32. Both parameters broadcast to the codes."""

    takes_halves = False
    shows_when_folded = True

    def infer(self, codes: Value, scale: Value, zero: Value) -> Type:
        _check_parameters(codes, scale, zero)
        return Type(codes.shape, F32)

    def reference(self, codes: np.ndarray, scale: np.ndarray, zero: np.ndarray) -> np.ndarray:
        real = F64 if scale.dtype == F64 else F32
        return (codes.astype(real) - zero.astype(real)) * scale


@dataclass(frozen=True)
class Lookup(Op):
    """`table[codes]` for bytes and a table of 256 bytes. A negative code counts from the table's end."""

    def infer(self, codes: Value, table: Value) -> Type:
        if codes.dtype not in BYTES or table.dtype not in BYTES or table.shape != (256,):
            raise ModelError(f"cannot look {codes} up in the table {table}")
        return Type(codes.shape, table.dtype)

    def reference(self, codes: np.ndarray, table: np.ndarray) -> np.ndarray:
        return table[codes]


@dataclass(frozen=True)
class Extremes(Op):
    """The least and the greatest of 0 and all the elements, as two scalars. A NaN makes both NaN."""

    takes_halves = False

    def infer(self, x: Value) -> list[Type]:
        if x.dtype.kind != "f":
            raise ModelError(f"only floats have a range to be quantised in, not {x}")
        return [Type((), x.dtype)] * 2

    def reference(self, x: np.ndarray) -> list[np.ndarray]:
        return [x.min(initial=0), x.max(initial=0)]


def quantize_by_range(b: Builder, x: Value, axes: range | None = None) -> tuple[Value, Value, Value]:
    """The uint8 codes, scale and zero point that spread the range of `x`, or of its parts along `axes`, and 0."""
    x = b.cast(x, F32)
    low, high = b.add_many(Extremes(), x) if axes is None else _extremes_along(b, x, axes)
    scale = b.map(lambda least, most: where(most > least, (most - least) / 255, 1), low, high)
    zero = b.map(lambda least, step, origin: nearest_code(-least / step, origin), low, scale, b.constant(0, U8))
    return b.add(Quantize(), x, scale, zero), scale, zero


def _extremes_along(b: Builder, x: Value, axes: range, keep_axes: bool = True) -> list[Value]:
    return [b.map(mode, b.reduce(x, mode, axes, keep_axes), 0) for mode in ("min", "max")]


def is_all(value: Value, number: float) -> bool:
    return value.constant is not None and bool((value.constant.array() == number).all())


def is_symmetric(zero: Value) -> bool:
    """Whether the zero point of some bytes is the middle of their range, and so 0 once they are `signed`."""
    return is_all(zero, 0 if zero.dtype == I8 else 128)


def signed(codes: np.ndarray) -> np.ndarray:
    """uint8 less 128, as int8. Moving codes and their zero point alike changes no difference between them."""
    return (codes ^ 128).view(I8) if codes.dtype == U8 else codes


@decompose.register
def _quantize(op: Quantize, b: Builder, x: Value, scale: Value, zero: Value) -> Value:
    if is_all(scale, 1):
        return b.map(lambda steps, z: nearest_code(steps, z, op.bits), x, zero)
    return b.map(lambda real, step, z: nearest_code(real / step, z, op.bits), x, scale, zero)


@decompose.register
def _dequantize(op: Dequantize, b: Builder, codes: Value, scale: Value, zero: Value) -> Value:
    steps = b.cast(codes, F32)
    steps = steps if is_all(zero, 0) else b.map("sub", steps, b.cast(zero, F32))
    return steps if is_all(scale, 1) else b.map("mul", steps, scale)


@decompose.register
def _lookup(op: Lookup, b: Builder, codes: Value, table: Value) -> Value:
    return b.gather(table, b.cast(codes, I32), 0)


@decompose.register
def _extremes(op: Extremes, b: Builder, x: Value) -> list[Value]:
    return _extremes_along(b, x, range(x.rank), keep_axes=False)

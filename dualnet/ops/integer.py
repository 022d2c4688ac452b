"""Layers that multiply bytes, each less its zero point, and sum the products exactly. The int32 sums wrap."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dualnet.errors import ModelError
from dualnet.ir.expr import F32, F64, I32, I64
from dualnet.ir.graph import Op, Type, Value
from dualnet.ops.builder import Builder
from dualnet.ops.convolution import Conv
from dualnet.ops.decompositions import decompose
from dualnet.ops.matmul import MatMul
from dualnet.ops.quantization import BYTES, is_all
from dualnet.ops.window import Window

MOST_SAFE_TERMS = (1 << 31) // 255**2
"""No sum of so many products can wrap."""


@dataclass(frozen=True)
class IntegerLayer(Op):
    """`layer(x - x_zero, weights - zeros)`. `x_zero` is a scalar, and `zeros` a scalar or one for each feature."""

    @property
    def layer(self) -> Conv | MatMul:
        raise NotImplementedError

    def per_feature(self, rank: int) -> tuple[int, ...]:
        """The shape in which a vector along the features broadcasts to weights of this rank."""
        raise NotImplementedError

    def infer(self, x: Value, weights: Value, x_zero: Value, zeros: Value) -> Type:
        if not (x.dtype == x_zero.dtype in BYTES and weights.dtype == zeros.dtype in BYTES):
            raise ModelError(f"{x} and {weights} must be bytes, of the types of their zero points {x_zero} and {zeros}")
        shape = self.layer.infer(Value(x.shape, F32), Value(weights.shape, F32)).shape
        features = weights.shape[-len(self.per_feature(weights.rank))]
        if x_zero.rank or zeros.shape not in ((), (features,)):
            raise ModelError(f"the zero points {x_zero} and {zeros} do not suit a layer of {features} features")
        return Type(shape, I32)

    def reference(self, x: np.ndarray, weights: np.ndarray, x_zero: np.ndarray, zeros: np.ndarray) -> np.ndarray:
        centred = weights.astype(F64) - zeros.reshape(self.per_feature(weights.ndim))
        return self.layer.reference(x.astype(F64) - x_zero, centred).astype(I64).astype(I32)

    def terms(self, *inputs: Value) -> int:
        return self.layer.terms(*inputs[:2])

    def flops(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> int:
        return self.layer.flops(inputs[:2], outputs)


@dataclass(frozen=True)
class IntegerConv(IntegerLayer):
    """Its margins hold the zero point, and so add nothing."""

    window: Window
    groups: int = 1

    @property
    def layer(self) -> Conv:
        return Conv(self.window, self.groups)

    def per_feature(self, rank: int) -> tuple[int, ...]:
        return (-1,) + (1,) * (rank - 1)


@dataclass(frozen=True)
class IntegerMatMul(IntegerLayer):
    @property
    def layer(self) -> MatMul:
        return MatMul()

    def per_feature(self, rank: int) -> tuple[int, ...]:
        return (-1,)


def integer_layer(b: Builder, op: IntegerLayer, x: Value, weights: Value, x_zero: Value, zeros: Value) -> Value:
    """The op, for zero points of any shapes that broadcast to their tensors and do not vary within one sum."""

    def scalar_part(zero: Value, layer: Callable[[Value, Value], Value], codes: Value, ones: tuple[int, ...]) -> Value:
        """The layer is linear, so the zero points' share is their product with its result for ones."""
        none, unit = b.constant(0, codes.dtype), b.broadcast(b.constant(1, codes.dtype), ones)
        return b.map(lambda total, z, share: total - z.cast(I32) * share, layer(codes, none), zero, layer(unit, none))

    if x_zero.size != 1:
        one_row = (1, *x.shape[1:]) if isinstance(op, IntegerConv) else (1, x.shape[-1])
        return scalar_part(x_zero, lambda rows, z: integer_layer(b, op, rows, weights, z, zeros), x, one_row)
    if isinstance(op, IntegerMatMul) and zeros.size not in (1, *zeros.shape[-1:]):
        one_column = (weights.shape[-2], 1)
        return scalar_part(zeros, lambda columns, z: integer_layer(b, op, x, columns, x_zero, z), weights, one_column)
    if zeros.constant and zeros.size > 1 and is_all(zeros, first := zeros.constant.array().flat[0]):
        zeros = b.constant(first)
    return b.add(op, x, weights, b.reshape(x_zero, ()), b.reshape(zeros, () if zeros.size == 1 else (-1,)))


@decompose.register
def _in_int32(op: IntegerLayer, b: Builder, x: Value, weights: Value, x_zero: Value, zeros: Value) -> Value:
    if isinstance(op, IntegerConv) and op.window.rank == 1:
        planar = IntegerConv(op.window.along(None, 0), op.groups)
        return b.squeeze(b.add(planar, b.unsqueeze(x, 2), b.unsqueeze(weights, 2), x_zero, zeros), 2)
    pairs = (x, x_zero), (weights, b.reshape(zeros, op.per_feature(weights.rank)))
    return b.add(op.layer, *(b.map(lambda code, zero: code.cast(I32) - zero.cast(I32), *pair) for pair in pairs))

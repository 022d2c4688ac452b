"""The discrete Fourier transform."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from dualnet.errors import ModelError
from dualnet.ir.constant import Constant
from dualnet.ir.expr import F32, F64
from dualnet.ir.graph import Type, Value
from dualnet.ops.movement import Transpose
from dualnet.ops.reduction import AxisOp

if TYPE_CHECKING:
    from dualnet.ops.builder import Builder

_LONGEST_AS_PRODUCT = 512


@dataclass(frozen=True)
class Fourier(AxisOp):
    """Of complex numbers whose real and imaginary parts lie along the last axis. The inverse divides by the length."""

    inverse: bool = False
    takes_halves = False

    def infer(self, *inputs: Value) -> Type:
        (x,) = inputs
        self.check(x, "f")
        if x.shape[-1] != 2 or self.axis == x.rank - 1 or not x.shape[self.axis]:
            raise ModelError(f"{x} holds no complex numbers along axis {self.axis}")
        return Type(x.shape, x.dtype)

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        x = arrays[0].astype(F64)
        result = (np.fft.ifft if self.inverse else np.fft.fft)(x[..., 0] + 1j * x[..., 1], axis=self.axis)
        return np.stack([result.real, result.imag], -1)

    def decompose(self, b: Builder, *inputs: Value) -> Value | None:
        """A short transform is a product with the transforms of the unit vectors."""
        (x,) = inputs
        length = x.shape[self.axis]
        if length > _LONGEST_AS_PRODUCT or x.dtype != F32:
            return None
        shape = (2 * length, 2 * length)
        basis = Constant.derived(("Fourier", length, self.inverse), [], shape, F32, partial(self._basis, length))
        moving = Transpose((*(axis for axis in range(x.rank - 1) if axis != self.axis), self.axis, x.rank - 1))
        moved = b.transpose(x, moving.order)
        product = b.matmul(b.reshape(moved, (math.prod(moved.shape[:-2]), 2 * length)), b.constant(basis))
        return b.transpose(b.reshape(product, moved.shape), moving.inverse)

    def _basis(self, length: int) -> np.ndarray:
        units = np.eye(2 * length).reshape(-1, length, 2)
        return Fourier(1, self.inverse).reference(units).reshape(2 * length, -1).astype(F32)

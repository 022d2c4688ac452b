"""The discrete Fourier transform."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dualnet.errors import ModelError
from dualnet.ir.expr import F64
from dualnet.ir.graph import Type, Value
from dualnet.ops.reduction import AxisOp


@dataclass(frozen=True)
class Fourier(AxisOp):
    """Of complex numbers whose real and imaginary parts lie along the last axis. The inverse divides by the length."""

    inverse: bool = False
    takes_halves = False

    def infer(self, x: Value) -> Type:
        self.check(x, "f")
        if x.shape[-1] != 2 or self.axis == x.rank - 1 or not x.shape[self.axis]:
            raise ModelError(f"{x} holds no complex numbers along axis {self.axis}")
        return Type(x.shape, x.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        x = x.astype(F64)
        result = (np.fft.ifft if self.inverse else np.fft.fft)(x[..., 0] + 1j * x[..., 1], axis=self.axis)
        return np.stack([result.real, result.imag], -1)

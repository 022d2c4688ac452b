"""The discrete Fourier transform."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dualnet.errors import ModelError
from dualnet.ir.expr import F64
from dualnet.ir.graph import Op, Type, Value
from dualnet.ops.reduction import AxisOp


@dataclass(frozen=True)
class Fourier(AxisOp):
    """Of complex numbers whose real and imaginary parts lie along the last axis. The inverse divides by the length.

    Real numbers have a last axis of size 1. With `bins`, the result stops after so many.
    """

    inverse: bool = False
    bins: int | None = None
    takes_halves = False

    def infer(self, x: Value) -> Type:
        self.check(x, "f")
        if x.shape[-1] not in (1, 2) or self.axis == x.rank - 1 or not x.shape[self.axis]:
            raise ModelError(f"{x} holds no complex numbers along axis {self.axis}")
        bins = x.shape[self.axis] if self.bins is None else self.bins
        if not 0 < bins <= x.shape[self.axis]:
            raise ModelError(f"the transform of {x} along axis {self.axis} does not have {bins} bins")
        return Type((*x.shape[: self.axis], bins, *x.shape[self.axis + 1 : -1], 2), x.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        x = x.astype(F64)
        signal = x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]
        result = (np.fft.ifft if self.inverse else np.fft.fft)(signal, axis=self.axis)
        result = result.take(np.arange(self.bins or x.shape[self.axis]), self.axis)
        if x.shape[-1] == 1:  # a rounding error in these imaginary parts would turn a phase of pi into -pi
            np.moveaxis(result.imag, self.axis, 0)[2 * np.arange(result.shape[self.axis]) % x.shape[self.axis] == 0] = 0
        return np.stack([result.real, result.imag], -1)


@dataclass(frozen=True)
class ShortTimeFourier(Op):
    """(batch, frames, bins, 2) from a (batch, time, 1 or 2) signal: the transform of a window at every `hop`."""

    hop: int
    bins: int
    takes_halves = False

    def infer(self, x: Value, window: Value) -> Type:
        fits = x.rank == 3 and x.shape[2] in (1, 2) and window.rank == 1 and x.dtype.kind == window.dtype.kind == "f"
        if not fits or self.hop < 1 or not 0 < self.bins <= window.size <= x.shape[1]:
            raise ModelError(f"cannot cut {x} into frames of {window.size} in steps of {self.hop}")
        return Type((x.shape[0], (x.shape[1] - window.size) // self.hop + 1, self.bins, 2), x.dtype)

    def reference(self, x: np.ndarray, window: np.ndarray) -> np.ndarray:
        frames = np.lib.stride_tricks.sliding_window_view(x, len(window), 1)[:, :: self.hop]
        return Fourier(2, bins=self.bins).reference((frames * window.astype(F64)).swapaxes(2, 3))

    def terms(self, *inputs: Value) -> int:
        return inputs[1].size

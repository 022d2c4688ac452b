"""Decompositions of the Fourier transforms whose length has a large prime factor."""

from __future__ import annotations

import numpy as np

from dualnet.ir.expr import I64
from dualnet.ir.graph import Value
from dualnet.ops.builder import Builder
from dualnet.ops.fourier import Fourier, ShortTimeFourier


def by_frames(op: ShortTimeFourier, b: Builder, x: Value, window: Value) -> Value:
    starts = np.arange(op.infer(x, window).shape[1])[:, None] * op.hop
    frames = b.gather(x, b.map("add", b.constant(starts, I64), b.constant(np.arange(window.size), I64)), 1)
    return b.add(Fourier(2, bins=op.bins), b.map("mul", frames, b.unsqueeze(window, 1)))


def by_chirps(op: Fourier, b: Builder, x: Value) -> Value | None:
    """Bluestein's method: between two products with a chirp, the transform is a convolution, of any longer length."""
    length, axis, is_real = int(x.shape[op.axis]), op.axis, x.shape[-1] == 1
    if length & (length - 1) == 0:
        return None
    longer, bins, steps = 1 << (2 * length - 2).bit_length(), op.bins or length, np.arange(length)
    chirp = np.exp((1j if op.inverse else -1j) * np.pi / length * (steps * steps % (2 * length)))
    response = np.zeros(longer, complex)
    response[steps] = response[-steps] = chirp.conj()

    def along(pairs: list[np.ndarray], like: Value) -> Value:
        return b.constant(np.stack(pairs, 1).reshape(-1, *[1] * (x.rank - 2 - axis), 2), like.dtype)

    def times(y: Value, factors: np.ndarray) -> Value:
        real, imaginary = along([factors.real] * 2, y), along([-factors.imag, factors.imag], y)
        return b.map(lambda v, swapped, p, q: v * p + swapped * q, y, b.narrow(y, -1, 1, 2, -1), real, imaginary)

    none = [0] * x.rank
    y = times(b.pad(b.widen(x), none, [*none[1:], int(is_real)]), chirp)
    y = b.add(Fourier(axis), b.pad(y, none, [(longer - length) * (other == axis) for other in range(x.rank)]))
    y = b.add(Fourier(axis, inverse=True, bins=bins), times(y, np.fft.fft(response)))
    y = times(y, chirp[:bins] / (length if op.inverse else 1))
    if is_real:  # a rounding error in these imaginary parts would turn a phase of pi into -pi
        is_zero = along([steps[:bins] < 0, 2 * steps[:bins] % length == 0], b.constant(False))
        y = b.map("where", is_zero, 0, y)
    return b.cast(y, x.dtype)

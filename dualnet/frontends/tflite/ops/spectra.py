"""The Fourier transform and complex numbers, which audio models use to make their spectrograms."""

from __future__ import annotations

from typing import Any

import numpy as np

from dualnet.errors import require
from dualnet.frontends.tflite.registry import Node, lowers, sizes
from dualnet.ir.constant import Constant
from dualnet.ir.expr import F32, F64, call
from dualnet.ir.graph import Value
from dualnet.ops.builder import Builder


def _waves(b: Builder, samples: int, bins: int, length: int) -> list[Value]:
    """The real and imaginary parts of the transform's matrix. Its rows stop with the signal, which pads for free."""
    b.limits.check_tensor((samples, bins), F64)

    def part(wave: np.ufunc) -> Value:
        def compute() -> np.ndarray:
            return wave(np.outer(np.arange(samples), np.arange(bins)) % length * (-2 * np.pi / length)).astype(F32)

        return b.constant(Constant.derived((wave.__name__, samples, bins, length), [], (samples, bins), F32, compute))

    return [part(np.cos), part(np.sin)]


@lowers("RFFT2D", mode="complex")
def rfft_2d(b: Builder, node: Node, x: Any, lengths: Any) -> list[Value]:
    """Matrix products: frames are short, and every backend has fast kernels for those."""
    require(isinstance(x, Value) and isinstance(lengths, Value) and x.rank >= 2, "it needs a real image and 2 lengths")
    height, width = sizes(b, lengths, "the lengths", 2)
    require(height and width, "the lengths must be positive")
    x = b.crop(x, [0] * x.rank, (*x.shape[:-2], min(x.shape[-2], height), min(x.shape[-1], width)))
    real, imaginary = (b.matmul(x, wave) for wave in _waves(b, x.shape[-1], width // 2 + 1, width))
    if height == x.shape[-2] == 1:
        return [real, imaginary]
    cosines, sines = (b.transpose(wave, (1, 0)) for wave in _waves(b, x.shape[-2], height, height))
    return [
        b.map("sub", b.matmul(cosines, real), b.matmul(sines, imaginary)),
        b.map("add", b.matmul(cosines, imaginary), b.matmul(sines, real)),
    ]


@lowers("REAL IMAG COMPLEX_ABS", mode="complex")
def part_of_complex(b: Builder, node: Node, x: Any) -> Value:
    require(isinstance(x, list), "it needs complex numbers")
    if node.kind == "COMPLEX_ABS":
        return b.map(lambda real, imaginary: call("sqrt", real * real + imaginary * imaginary), *x)
    return x[node.kind == "IMAG"]

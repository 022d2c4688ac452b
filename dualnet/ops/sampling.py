"""Interpolation at computed points."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from dualnet.errors import ModelError
from dualnet.ir.expr import F64, I64, compute_dtype, convert
from dualnet.ir.graph import Op, Type, Value

_STEPS = {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}
PADDINGS = ("zeros", "border", "reflection")
CUBIC_A = -0.75


def cubic_weight(distance: Any, a: float) -> tuple[Any, Any]:
    """Keys's kernel at a distance of up to 1, and from 1 to 2. It suits arrays and a backend's vectors alike."""
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    return near, (((distance - 5) * distance + 8) * distance - 4) * a


@dataclass(frozen=True)
class Sample(Op):
    """(batch, channels, count) values of a (batch, channels, *image) tensor at (batch, count, image axes) points.

    A coordinate counts cells. If `normalised`, it runs from -1 to 1 between the image's edges, which `align_corners`
    puts in the middle of the outer cells. A cell whose weight is 0 adds nothing, even if it is infinite.
    """

    mode: str
    padding: str = "zeros"
    align_corners: bool = False
    normalised: bool = False

    def infer(self, x: Value, points: Value) -> Type:
        if self.mode not in _STEPS or self.padding not in PADDINGS or (x.dtype.kind != "f" and self.mode != "nearest"):
            raise ModelError(f"cannot sample {x} in mode {self.mode!r} with padding {self.padding!r}")
        fits = x.rank > 2 and points.rank == 3 and points.shape[::2] == (x.shape[0], x.rank - 2)
        if not fits or points.dtype.kind != "f" or 0 in x.shape[2:]:
            raise ModelError(f"the points {points} do not suit the image {x}")
        return Type((*x.shape[:2], points.shape[1]), x.dtype)

    @property
    def steps(self) -> tuple[int, ...]:
        """The cells that a point reads along each axis, from the one at or before it."""
        return _STEPS[self.mode]

    def reference(self, x: np.ndarray, points: np.ndarray) -> np.ndarray:
        points = points.astype(compute_dtype(points.dtype))
        images, total = np.arange(len(x))[:, None], np.zeros((), F64)
        for tap in itertools.product(*(self._taps(points[..., i], size) for i, size in enumerate(x.shape[2:]))):
            cells, weights = zip(*tap, strict=True)
            values, weight = np.moveaxis(x, 1, -1)[(images, *cells)], np.prod(weights, 0)[..., None]
            if self.mode == "nearest":
                total = np.where(weight == 0, x.dtype.type(0), values)
            else:
                total = total + np.where(weight == 0, 0, values * weight.astype(F64))
        return np.moveaxis(total, -1, 1)

    def _taps(self, at: np.ndarray, size: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """The cells along one axis, and their weights."""
        if self.normalised:
            at = (at + 1) / 2 * (size - 1) if self.align_corners else ((at + 1) * size - 1) / 2
        taps = []
        for step in self.steps:
            if self.mode == "nearest":
                cell, weight = np.rint(self._reflect(at, size)), np.ones_like(at)
            else:
                cell, distance = self._reflect(np.floor(at) + step, size), np.abs(at - np.floor(at) - step)
                weight = 1 - distance if self.mode == "linear" else cubic_weight(distance, CUBIC_A)[step in (-1, 2)]
            if self.padding == "zeros":
                weight = np.where((cell >= 0) & (cell <= size - 1), weight, 0)
            taps.append((convert(cell, I64).clip(0, size - 1), weight))
        return taps

    def _reflect(self, at: np.ndarray, size: int) -> np.ndarray:
        low, width = (0, size - 1) if self.align_corners else (-0.5, size)
        if self.padding != "reflection" or not width:
            return at
        phase = np.fmod(np.abs(at - low), 2 * width)
        return np.minimum(phase, 2 * width - phase) + low

    def terms(self, *inputs: Value) -> int:
        return len(self.steps) ** (inputs[0].rank - 2)

    @property
    def label(self) -> str:
        return f"Sample({self.mode})"

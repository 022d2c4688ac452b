"""Bilinear pooling over regions, with a number of samples that may depend on each region's size."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from dualnet.errors import InputError, ModelError
from dualnet.ir.graph import Op, Type, Value

MAX_SAMPLES = 1 << 13
"""Along one side of one region."""


def unknown_image(batch: int) -> InputError:
    return InputError(f"a region's image index is outside the range 0 to {batch - 1}")


def unusable_region() -> InputError:
    return InputError(f"a region is not finite, or needs over {MAX_SAMPLES} samples along one side")


@dataclass(frozen=True)
class RoiAlign(Op):
    """A grid of `size` bins for each row (x1, y1, x2, y2) of the regions, from the image that the third input names.

    A bin takes `samples` squared samples, or with 0 about one for each cell. Mode "avg" is their mean. Mode "max" is
    the largest weighted neighbour of any sample, as ONNX has it.
    """

    mode: str
    size: tuple[int, int]
    samples: int
    scale: float
    half_pixel: bool
    takes_halves = False

    def infer(self, x: Value, regions: Value, images: Value) -> Type:
        if x.rank != 4 or x.dtype.kind != "f" or 0 in x.shape[2:]:
            raise ModelError(f"pooling over regions needs a float image of four axes, not {x}")
        if images.rank != 1 or images.dtype.kind != "i" or regions.shape != (images.size, 4):
            raise ModelError(f"{regions} and {images} are not four corners and one image index for each region")
        if self.mode not in ("avg", "max") or min(self.size) < 1 or self.samples < 0:
            raise ModelError(f"cannot pool regions into {self.size} bins of {self.samples} samples by {self.mode!r}")
        return Type((images.size, x.shape[1], *self.size), x.dtype)

    def reference(self, x: np.ndarray, regions: np.ndarray, images: np.ndarray) -> np.ndarray:
        if images.size and not 0 <= images.min() <= images.max() < len(x):
            raise unknown_image(len(x))
        result = np.zeros((len(images), x.shape[1], *self.size))
        corners = (regions.astype(np.float32) * np.float32(self.scale) - np.float32(self.half_pixel / 2)).T
        for bins, image, x1, y1, x2, y2 in zip(result, images, *corners, strict=True):
            rows, row_weights = self._neighbours(y1, y2, self.size[0], x.shape[2])
            columns, column_weights = self._neighbours(x1, x2, self.size[1], x.shape[3])
            if not rows.size or not columns.size:
                continue
            combine = np.sum if self.mode == "avg" else np.max
            tall = combine(x[image][:, rows] * row_weights[:, :, None], 2)
            bins[...] = combine(tall[..., columns] * column_weights, -1)
            if self.mode == "avg":
                bins /= rows.shape[1] * columns.shape[1] / 4
        return result

    def _neighbours(self, first: np.float32, last: np.float32, bins: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        """The cells on both sides of each bin's samples along one axis, and their weights."""
        step = (last - first if self.half_pixel else max(last - first, np.float32(1))) / np.float32(bins)
        if not np.isfinite(step) or (self.samples or step) * bins > MAX_SAMPLES:
            raise unusable_region()
        count = self.samples or max(0, math.ceil(step))
        at = float(first) + (np.arange(bins)[:, None] + (np.arange(count) + 0.5) / max(count, 1)) * float(step)
        inside, at = (at >= -1) & (at <= size), at.clip(0, size - 1)
        low = at.astype(np.int64)
        weights = np.hstack([(1 - (at - low)) * inside, (at - low) * inside])
        return np.hstack([low, np.minimum(low + 1, size - 1)]), weights

"""Non-maximum suppression. Formats differ only in which boxes a chosen one rules out."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dualnet.errors import ModelError
from dualnet.ir.expr import F32, I32, compute_dtype
from dualnet.ir.graph import Op, Type, Value


@dataclass(frozen=True)
class Suppress(Op):
    """For (batch, n, 4) boxes and (batch, classes, n) scores, the int32 numbers of `most` boxes a class, and then -1.

    The candidates are the boxes that score above `least`, and of those only the best `candidates`. They are taken best
    first, where ties go to the first and NaN counts as -inf. One is kept unless its intersection over union with a
    kept one is above `overlap`. That is judged in float32 without fused multiply-add, so every backend decides alike.

    A box is any two opposite corners, and an empty one has an overlap of 0. If `inclusive`, it is its first and last
    pixel, and overlaps are compared without a division.
    """

    most: int
    overlap: float
    least: float | None = None
    candidates: int | None = None
    inclusive: bool = False

    def infer(self, boxes: Value, scores: Value) -> Type:
        fits = scores.rank == 3 and boxes.shape == (scores.shape[0], scores.shape[2], 4)
        if not fits or {compute_dtype(boxes.dtype), compute_dtype(scores.dtype)} != {F32} or self.most < 0:
            raise ModelError(f"cannot choose {self.most} of the boxes {boxes} by the scores {scores}")
        return Type((*scores.shape[:2], self.most), I32)

    def reference(self, boxes: np.ndarray, scores: np.ndarray) -> np.ndarray:
        boxes, scores = boxes.astype(F32), np.where(np.isnan(scores), -np.inf, scores).astype(F32)
        chosen = np.full((*scores.shape[:2], self.most), -1, I32)
        for line in np.ndindex(scores.shape[:2]):
            own, left = boxes[line[0]], np.argsort(-scores[line], kind="stable")[: self.candidates]
            left = left if self.least is None else left[scores[line][left] > F32.type(self.least)]
            for place in range(self.most):
                if not len(left):
                    break
                best, left = left[0], left[1:]
                chosen[line][place], left = best, left[~self._clash(own[best], own[left])]
        return chosen

    def _clash(self, box: np.ndarray, others: np.ndarray) -> np.ndarray:
        if not self.inclusive:
            return _overlaps(box, others) > F32.type(self.overlap)
        common = _common(box, others)
        shared = _area(common, 1)
        union = _area(box, 1) + _area(others, 1) - shared
        return (common[:, :2] <= common[:, 2:]).all(1) & (shared > F32.type(self.overlap) * union)


@dataclass(frozen=True)
class SoftSuppress(Op):
    """As `Suppress` for (n, 4) boxes and n scores, but a kept box also lowers the scores of those that it spares.

    They are multiplied by `exp(-overlap² / (2 sigma))`. The second result is each kept box's last score, and then 0.
    """

    most: int
    overlap: float
    least: float
    sigma: float
    takes_halves = False

    def infer(self, boxes: Value, scores: Value) -> list[Type]:
        if boxes.shape != (*scores.shape, 4) or scores.rank != 1 or self.most < 0 or not self.sigma > 0:
            raise ModelError(f"cannot choose {self.most} of the boxes {boxes} by the scores {scores}")
        return [Type((self.most,), I32), Type((self.most,), scores.dtype)]

    def reference(self, boxes: np.ndarray, scores: np.ndarray) -> list[np.ndarray]:
        chosen, scores = np.full(self.most, -1, I32), scores.copy()
        left = np.arange(len(scores))
        for place in range(self.most):
            if not len(left := left[scores[left] > self.least]):
                break
            best = chosen[place] = left[scores[left].argmax()]
            left = left[left != best]
            shares = _overlaps(boxes[best], boxes[left])
            scores[left] *= np.exp(F32.type(-0.5) / self.sigma * shares * shares)
            left = left[~(shares > self.overlap)]
        return [chosen, np.append(scores, 0)[chosen]]


def _area(boxes: np.ndarray, border: int = 0) -> np.ndarray:
    return (boxes[..., 2] - boxes[..., 0] + border) * (boxes[..., 3] - boxes[..., 1] + border)


def _common(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.hstack([np.maximum(box[:2], others[:, :2]), np.minimum(box[2:], others[:, 2:])])


def _upright(boxes: np.ndarray) -> np.ndarray:
    first, second = boxes[..., :2], boxes[..., 2:]
    return np.concatenate([np.minimum(first, second), np.maximum(first, second)], -1)


def _overlaps(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    box, others = _upright(box), _upright(others)
    common, area, areas = _common(box, others), _area(box), _area(others)
    shared = np.maximum(common[:, 2:] - common[:, :2], 0).prod(1)
    return np.where((area > 0) & (areas > 0), shared / (area + areas - shared), 0)

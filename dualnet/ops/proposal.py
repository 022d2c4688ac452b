"""The choice of region proposals among scored boxes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from dualnet.errors import ModelError
from dualnet.ir.expr import F16, F32
from dualnet.ir.graph import Op, Type, Value
from dualnet.ops.suppression import suppress


@dataclass(frozen=True)
class SelectBoxes(Op):
    """Non-maximum suppression with a result of fixed size: (batch, count, 5) rows of (image, x1, y1, x2, y2).

    Scores are (batch, n), and boxes (batch, n, 4) with inclusive corners. Of the `candidates` best scores, where ties
    go to the first and NaN counts as -inf, a box is kept unless it overlaps a kept one by more than `threshold`.
    Unused rows are (-1, 0, 0, 0, 0).

    Overlaps are judged in float32, without division or fused multiply-add, so every backend decides alike.
    """

    candidates: int
    count: int
    threshold: float

    def infer(self, scores: Value, boxes: Value) -> Type:
        if scores.rank != 2 or boxes.shape != (*scores.shape, 4) or {scores.dtype, boxes.dtype} - {F16, F32}:
            raise ModelError(f"cannot choose among the boxes {boxes} by the scores {scores}")
        return Type((scores.shape[0], self.count, 5), boxes.dtype)

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        scores, boxes = (array.astype(F32) for array in arrays)
        rows = np.tile(np.array([-1, 0, 0, 0, 0], F32), (len(scores), self.count, 1))
        for image, badness in enumerate(np.where(np.isnan(scores), np.inf, -scores)):
            ranking = np.argsort(badness, kind="stable")[: self.candidates]
            chosen = suppress(ranking, self.count, partial(self._survivors, boxes[image]))
            rows[image, : len(chosen)] = np.insert(boxes[image, chosen], 0, image, 1)
        return rows

    def _survivors(self, boxes: np.ndarray, best: int, left: np.ndarray) -> np.ndarray:
        def area(corners: np.ndarray) -> np.ndarray:
            return (corners[..., 2] - corners[..., 0] + 1) * (corners[..., 3] - corners[..., 1] + 1)

        box, others = boxes[best], boxes[left]
        common = np.concatenate([np.maximum(box[:2], others[:, :2]), np.minimum(box[2:], others[:, 2:])], 1)
        touching = (common[:, :2] <= common[:, 2:]).all(1)
        union = area(box) + area(others) - area(common)
        return left[~(touching & (area(common) > F32.type(self.threshold) * union))]

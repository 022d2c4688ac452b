"""The choice of region proposals among scored boxes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dualnet.errors import ModelError
from dualnet.ir.expr import F16, F32
from dualnet.ir.graph import Op, Type, Value
from dualnet.ops.suppression import Suppress


@dataclass(frozen=True)
class SelectBoxes(Op):
    """Non-maximum suppression with a result of fixed size: (batch, count, 5) rows of (image, x1, y1, x2, y2).

    Scores are (batch, n), and boxes (batch, n, 4) with inclusive corners. Of the `candidates` best scores, where ties
    go to the first and NaN counts as -inf, a box is kept unless it overlaps a kept one by more than `threshold`.
    Unused rows are (-1, 0, 0, 0, 0).
    """

    candidates: int
    count: int
    threshold: float

    def infer(self, scores: Value, boxes: Value) -> Type:
        if scores.rank != 2 or boxes.shape != (*scores.shape, 4) or {scores.dtype, boxes.dtype} - {F16, F32}:
            raise ModelError(f"cannot choose among the boxes {boxes} by the scores {scores}")
        return Type((scores.shape[0], self.count, 5), boxes.dtype)

    @property
    def suppression(self) -> Suppress:
        return Suppress(self.count, self.threshold, candidates=self.candidates, inclusive=True)

    def reference(self, scores: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        chosen = self.suppression.reference(boxes, scores[:, None]).transpose(0, 2, 1)
        images = np.where(chosen < 0, -1, np.arange(len(boxes))[:, None, None])
        return np.concatenate([images, np.where(chosen < 0, 0, np.take_along_axis(boxes, chosen, 1))], 2)

"""Non-maximum suppression on the host. Formats differ only in which boxes a chosen one rules out."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np


def ranked(scores: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """The candidates, best first. Ties keep their order."""
    return candidates[np.argsort(-scores[candidates], kind="stable")]


def suppress(ranking: np.ndarray, most: int, survivors: Callable[[int, np.ndarray], np.ndarray]) -> list[int]:
    """Takes the best box up to `most` times. `survivors(best, others)` ranks those of the others that are left then."""
    chosen: list[int] = []
    while len(ranking) and len(chosen) < most:
        chosen.append(ranking[0])
        ranking = survivors(ranking[0], ranking[1:])
    return chosen


def upright(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Boxes as their low corner and then their high one, from any two opposite corners."""
    return np.concatenate([np.minimum(first, second), np.maximum(first, second)], -1)


def overlaps(box: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Intersection over union, for upright boxes. An empty box overlaps nothing."""
    area, areas = np.prod(box[2:] - box[:2]), np.prod(boxes[:, 2:] - boxes[:, :2], 1)
    shared = np.prod(np.maximum(np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2]), 0), 1)
    return np.where((area > 0) & (areas > 0), shared / (area + areas - shared), 0)

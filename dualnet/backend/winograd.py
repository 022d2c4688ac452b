"""When a Winograd kernel must sum a patch directly, and what it needs for that.

The transforms mix all the pixels of a patch, so a NaN, an infinity or a huge value would reach outputs whose windows do
not hold it. A kernel therefore measures *energy*, the squares of the inputs weighted by `channel_gains`. The pixels
inside a patch's rim form four quarters, and every window holds a whole one. Only where the patch's energy is finite,
and below `MOST_ENERGY_RATIO` times that of its weakest quarter, is what leaks between windows mere rounding.
"""

from __future__ import annotations

import numpy as np

from dualnet.ir.expr import F32

MOST_ENERGY_RATIO = 8192.0
"""An even image has 9 in F(4x4). At this limit, an output is off by a few 1e-5 of its usual size."""

INNER_TAPS = (1, 3, 4, 5, 7)
"""The taps that are kept beside the transformed weights. The other four are the corners of those, to the bit."""

_LARGEST_WEIGHT = 1e12  # inputs of a finite energy are below 2e19, so no transformed sum can overflow
_LEAST_GAIN = 1e-30


def corner_points(side: int) -> dict[int, int]:
    """For each corner tap, the point of a patch at which the transformed weight is that tap."""
    return {0: 0, 2: side - 1, 6: side * (side - 1), 8: side * side - 1}


def channel_gains(weights: np.ndarray) -> np.ndarray:
    """How much each input channel counts, up to 1. Weights that are huge or not finite give NaN: no patch passes."""
    rows = weights.reshape(len(weights), -1)
    with np.errstate(all="ignore"):
        squares = np.einsum("fk,fk->k", rows, rows).reshape(-1, 9).sum(1)
    largest = squares.max()
    if not largest < _LARGEST_WEIGHT**2:
        return np.full(len(squares), np.nan, F32)
    return np.maximum(squares / largest, _LEAST_GAIN).astype(F32) if largest else np.ones(len(squares), F32)

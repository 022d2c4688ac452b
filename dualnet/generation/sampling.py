"""Drawing the next token from its logits."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from dualnet.errors import InputError, ModelError


class Sampler:
    """The temperature comes first, then `top_k` keeps so many tokens, and `top_p` the fewest that hold that share."""

    def __init__(self, temperature: Any, top_k: Any, top_p: Any, seed: Any) -> None:
        if not isinstance(temperature, Real) or not 0 <= float(temperature) < math.inf:
            raise InputError(f"temperature must be a number from 0 up, not {temperature!r}")
        if top_k is not None and not (isinstance(top_k, Integral) and int(top_k) > 0):
            raise InputError(f"top_k must be None or a whole number from 1 up, not {top_k!r}")
        if top_p is not None and not (isinstance(top_p, Real) and 0 < float(top_p) <= 1):
            raise InputError(f"top_p must be None, or above 0 and at most 1, not {top_p!r}")
        if seed is not None and not (isinstance(seed, Integral) and int(seed) >= 0):
            raise InputError(f"seed must be None or a whole number from 0 up, not {seed!r}")
        self.is_greedy = temperature == 0 or top_k == 1
        self._temperature = float(temperature)
        self._top_k, self._top_p = math.inf if top_k is None else int(top_k), 1 if top_p is None else float(top_p)
        self._random = None if self.is_greedy else np.random.default_rng(seed if seed is None else int(seed))

    def draw(self, logits: np.ndarray) -> int:
        assert self._random is not None
        if not math.isfinite(highest := logits.max()):
            raise ModelError(f"no token can be drawn, since the model's largest logit is {highest}")
        tokens = np.arange(len(logits))
        if self._top_k < len(logits):
            count = int(self._top_k)
            tokens = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
            tokens = tokens[np.argsort(-logits[tokens], kind="stable")[:count]]
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens] - highest).astype(np.float64) / self._temperature)
        if self._top_p < 1:
            kept = _nucleus(weights, self._top_p)
            tokens, weights = tokens[kept], weights[kept]
        edges = np.cumsum(weights)
        return int(tokens[np.searchsorted(edges, (1 - self._random.random()) * edges[-1])])


def _nucleus(weights: np.ndarray, share: float) -> np.ndarray:
    """Weights that are too small to make up the rest, even if all were, need no sorting."""
    total = weights.sum()
    large = np.flatnonzero(weights >= (1 - share) * total / (2 * len(weights)))
    order = large[np.argsort(-weights[large], kind="stable")]
    return order[: np.searchsorted(np.cumsum(weights[order]), share * total) + 1]

"""Finding the true elements of a mask in two steps, between which their number becomes a size."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dualnet.errors import ModelError
from dualnet.ir.expr import BOOL, I64
from dualnet.ir.graph import Op, Type, Value
from dualnet.support.integers import ceil_div

BLOCK = 4096
"""So many elements of a mask, in C order, are counted together. Blocks can then be searched side by side."""


@dataclass(frozen=True)
class Tally(Op):
    """How many elements are true in each block of a mask."""

    def infer(self, mask: Value) -> Type:
        if mask.dtype != BOOL:
            raise ModelError(f"a mask must be bool, not {mask}")
        return Type((ceil_div(mask.size, BLOCK),), I64)

    def reference(self, mask: np.ndarray) -> np.ndarray:
        return np.add.reduceat(mask.ravel(), np.arange(0, mask.size, BLOCK), dtype=I64)


@dataclass(frozen=True)
class Positions(Op):
    """The (axes, count) coordinates of a mask's true elements. `ends` is the running sum of its `Tally`."""

    count: int

    def infer(self, mask: Value, ends: Value) -> Type:
        if Tally().infer(mask) != (ends.shape, ends.dtype) or not mask.rank or not 0 <= self.count <= mask.size:
            raise ModelError(f"cannot find {self.count} elements of {mask} by the totals {ends}")
        return Type((mask.rank, self.count), I64)

    def reference(self, mask: np.ndarray, ends: np.ndarray) -> np.ndarray:
        if not np.array_equal(Tally().reference(mask).cumsum(), ends) or ends[-1] != self.count:
            raise ModelError(f"the totals are not those of a mask with {self.count} true elements")
        return np.array(np.nonzero(mask), I64)

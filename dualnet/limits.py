"""Bounds on what a model may ask for, checked before anything is allocated."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from dualnet.errors import InputError, LimitError, describe_shape


@dataclass(frozen=True)
class Limits:
    """Pass one as `limits=` to raise or lower a bound."""

    __module__ = "dualnet"  # for pickles
    memory: int = 16 << 30
    """Bytes in one tensor, and in all the activations of one plan."""
    rank: int = 16
    """Axes of one tensor."""
    nesting: int = 32
    """Depth of subgraphs and functions within each other."""
    iterations: int = 1_000_000
    """Turns of one loop."""
    nodes: int = 1_000_000
    """Nodes of a model, once its functions are expanded."""

    def __post_init__(self) -> None:
        for name, bound in vars(self).items():
            if not isinstance(bound, Integral) or bound < 1:
                raise InputError(f"the limit {name} must be a positive whole number, not {bound!r}")

    def check(self, limit: str, amount: int, what: str) -> None:
        if amount > getattr(self, limit):
            raise LimitError(
                f"{what} is {amount:,}, above the limit of {getattr(self, limit):,}. "
                f"To allow it, pass limits=dualnet.Limits({limit}=...)."
            )

    def check_tensor(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        if len(shape) > self.rank:
            self.check("rank", len(shape), "the rank of a tensor")
        # An empty axis must not excuse the others: their product still sizes strides and index tables.
        size = (math.prod(shape) or math.prod(n for n in shape if n)) * dtype.itemsize
        if size > self.memory:
            self.check("memory", size, f"the byte size of a {describe_shape(shape)} {dtype} tensor")

"""A tensor as lines along one axis, for kernels that treat all the axes before it as one, and all those after it."""

from __future__ import annotations

import math
from collections.abc import Iterable

from dualnet.backend.strides import Arrangement, View
from dualnet.ir.graph import Shape


def nested(*groups: Iterable[int]) -> Arrangement:
    """One stride serves each group of axes, and may be any: it is an empty last group that must be adjacent."""
    return Arrangement((*map(tuple, groups), ()))


def around(axis: int, rank: int) -> tuple[range, range, range]:
    return range(axis), range(axis, axis + 1), range(axis + 1, rank)


def counts(shape: Shape, groups: Iterable[Iterable[int]]) -> list[int]:
    return [math.prod(shape[axis] for axis in group) for group in groups]


def byte_strides(view: View, groups: Iterable[Iterable[int]]) -> list[int]:
    """Of a view that fits `nested(*groups)`."""
    return [(view.stride_of(tuple(group)) or 0) * view.dtype.itemsize for group in groups]

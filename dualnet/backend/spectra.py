"""What kernels for `Fourier` and `ShortTimeFourier` share. Frames are lines that overlap in memory."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dualnet.backend.lines import counts, nested
from dualnet.backend.strides import Arrangement, View
from dualnet.ir.constant import Constant
from dualnet.ir.graph import Node
from dualnet.ops.fourier import Fourier, ShortTimeFourier
from dualnet.schedule import Task

_LARGEST_PRIME = 97
"""A pass takes time in proportion to its radix. Lengths with a larger factor are left to their decomposition."""


class Spectra(NamedTuple):
    """Both tensors are (outer, along the transform, inner, parts)."""

    x: View
    y: View
    window: View | None
    inverse: bool


def _groups(axis: int, rank: int) -> list[range]:
    return [range(axis), range(axis, axis + 1), range(axis + 1, rank - 1), range(rank - 1, rank)]


def arrangements(node: Node) -> tuple[list[Arrangement | None], list[Arrangement | None]]:
    """The `reads` and `writes` that `spectra_of` needs."""
    if not isinstance(node.op, Fourier):
        return [None, Arrangement.dense(1)], []
    lines = nested(*_groups(node.op.axis, node.output.rank))
    return [lines], [lines]


def spectra_of(task: Task) -> Spectra:
    op, (x, *window), (y,) = task.node.op, task.inputs, task.outputs
    if isinstance(op, ShortTimeFourier):
        (batch, _, parts), (outer, step, part) = x.shape, x.strides
        frames = replace(
            x, shape=(batch, *window[0].shape, y.shape[1], parts), strides=(outer, step, step * op.hop, part)
        )
        return Spectra(frames, y.transposed((0, 2, 1, 3)), window[0], False)
    assert isinstance(op, Fourier)
    source, target = (view.reshaped(tuple(counts(view.shape, _groups(op.axis, len(x.shape))))) for view in (x, y))
    assert source and target
    return Spectra(source, target, None, op.inverse)


def passes_of(node: Node, largest_product: int) -> list[int] | None:
    """The radices of the node's length, if all are small: fours and primes, joined up to `largest_product`."""
    left = int(node.inputs[0].shape[node.op.axis] if isinstance(node.op, Fourier) else node.inputs[1].size)
    radices: list[int] = []
    for factor in (4, *range(2, _LARGEST_PRIME + 1)):
        while left % factor == 0:
            left //= factor
            joins = radices and radices[-1] * factor <= largest_product
            radices.append(factor * radices.pop() if joins else factor)
    return (radices or [1]) if left == 1 else None


def twiddles(length: int, dtype: np.dtype) -> Constant:
    """(length, 2): `exp(-2 pi i k / length)`, with exact zeros."""

    def compute() -> np.ndarray:
        angles = np.arange(length) * (-2 * np.pi / length)
        table = np.stack([np.cos(angles), np.sin(angles)], 1)
        return np.where(np.abs(table) < 1e-15, 0, table).astype(dtype)

    return Constant.derived(("twiddles", int(length), dtype), [], (length, 2), dtype, compute)

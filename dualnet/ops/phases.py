"""A transposed convolution as ordinary ones, which compute the phases of its stride as channels.

Phases that have different taps get different convolutions. Filling the gaps with zeros would waste products, and
would turn an infinity into NaN.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dualnet.ir.graph import Value
from dualnet.ops.builder import Builder
from dualnet.ops.convolution import Conv, ConvTranspose
from dualnet.ops.overlap_add import framed
from dualnet.ops.window import Window
from dualnet.support.integers import ceil_div


class _Run(NamedTuple):
    """Neighbouring phases of one axis that read the same input pixels."""

    taps: np.ndarray
    """For each phase, the weights' indices, in the order of the pixels."""
    reach: int
    """How many pixels back the first of them lies."""
    dilation: int


def _runs(size: int, stride: int, dilation: int) -> list[_Run]:
    taps: list[list[int]] = [[] for _ in range(stride)]
    for tap in reversed(range(size)):
        taps[tap * dilation % stride].append(tap)
    groups = itertools.groupby(taps, lambda own: [tap * dilation // stride for tap in own])
    spacing = dilation // math.gcd(dilation, stride)
    return [_Run(np.array(list(own), np.int64), max(back, default=0), spacing) for back, own in groups]


def by_phases(op: ConvTranspose, b: Builder, x: Value, weights: Value) -> Value:
    window, rank, features = op.window, op.window.rank, weights.shape[0]
    image = [
        n + ceil_div(span, step) - 1 for n, span, step in zip(x.shape[2:], window.span, window.stride, strict=True)
    ]

    def interleaved(chosen: Sequence[_Run]) -> Value:
        if (axis := len(chosen)) == rank:
            return _phases(op, b, x, weights, chosen, image)
        runs = _runs(window.size[axis], window.stride[axis], window.dilation[axis])
        return b.concat([interleaved([*chosen, run]) for run in runs], 2 + 2 * axis)

    full = [count * step for count, step in zip(image, window.stride, strict=True)]
    y = b.transpose(b.reshape(interleaved([]), (x.shape[0], *full, features)), (0, rank + 1, *range(1, rank + 1)))
    return framed(b, y, window.before, op.size)


def _phases(op: ConvTranspose, b: Builder, x: Value, weights: Value, runs: Sequence[_Run], image: list[int]) -> Value:
    """One run of each axis, as (batch, pixel, phase, pixel, phase, ..., group, feature)."""
    rank, each = len(runs), weights.shape[0] // op.groups
    phases, taps = zip(*(run.taps.shape for run in runs), strict=True)
    if 0 in taps:
        pairs = itertools.chain(*zip(image, phases, strict=True))
        return b.broadcast(b.constant(0, x.dtype), (x.shape[0], *pairs, op.groups, each))
    for axis in reversed(range(rank)):
        weights = b.gather(weights, b.constant(runs[axis].taps), 2 + axis)
    # Phases go outside the features of a group, so that interleaving moves whole pixels.
    weights = b.reshape(weights, (op.groups, each, *weights.shape[1:]))
    weights = b.transpose(weights, (0, *range(3, weights.rank, 2), 1, 2, *range(4, weights.rank, 2)))
    weights = b.reshape(weights, (op.groups * math.prod(phases) * each, -1, *taps))
    before, dilation = tuple(run.reach for run in runs), tuple(run.dilation for run in runs)
    sizes = zip(image, x.shape[2:], taps, dilation, before, strict=True)
    after = tuple(want - have + (count - 1) * gap - ahead for want, have, count, gap, ahead in sizes)
    y = b.add(Conv(Window(taps, (1,) * rank, dilation, before, after), op.groups), x, weights)
    y = b.reshape(y, (x.shape[0], op.groups, *phases, each, *image))
    return b.transpose(y, (0, *(axis for i in range(rank) for axis in (3 + rank + i, 2 + i)), 1, 2 + rank))

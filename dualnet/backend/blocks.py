"""What all backends' kernels for weights in blocks share: their panels, and how they round an input to 8 bits."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from dualnet.backend import Rounding
from dualnet.ir.expr import F32
from dualnet.ir.graph import Node
from dualnet.ops.blocks import OnBlocks
from dualnet.ops.elementwise import unfuse

LARGEST_LEVEL = 127
LEAST_PEAK = 2.0**-119
"""A run of smaller values is rounded as if it reached this one, since `LARGEST_LEVEL` over less would overflow."""
_LONGEST_STEP = 32


class ByteRounding(Rounding):
    """Of a kernel that multiplies `rounded_to_bytes` of its input. The cross-check holds it to that product."""


def has_constant_matrix(node: Node) -> bool:
    return all(operand.constant for operand in unfuse(node)[1][1:])


def step_of(op: OnBlocks) -> int:
    """How many terms of a block a kernel takes at a time."""
    return math.gcd(op.block, _LONGEST_STEP)


def fill_panels(panels: np.ndarray, rows: np.ndarray) -> None:
    """Deal (rows, ...) out to (panels, ..., width), so that a vector's lanes belong to neighbouring rows."""
    whole, rest = divmod(len(rows), panels.shape[-1])
    panels[:whole] = np.moveaxis(rows[: len(rows) - rest].reshape(whole, panels.shape[-1], *rows.shape[1:]), 1, -1)
    if rest:
        panels[whole, ..., :rest] = np.moveaxis(rows[-rest:], 0, -1)


def words_of(codes: np.ndarray) -> np.ndarray:
    return np.require(codes, requirements=["C", "A"]).view(np.uint32)


def as_rounded(node: Node, rounding: Rounding, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """The inputs from which the op's definition gives what a kernel of this rounding is to give."""
    op = unfuse(node)[0]
    if isinstance(rounding, ByteRounding) and isinstance(op, OnBlocks):
        return [rounded_to_bytes(op, inputs[0]), *inputs[1:]]
    return inputs


def rounded_to_bytes(op: OnBlocks, x: np.ndarray) -> np.ndarray:
    """Each step of terms on a grid of 255 levels that reaches the largest of them.

    A kernel that states this rounding finds its levels by these very operations in float32, so no tie is in doubt.
    """
    depth, run = op.depth, step_of(op)
    runs = np.pad(x.astype(F32), [(0, 0)] * (x.ndim - 1) + [(0, -depth % run)]).reshape(*x.shape[:-1], -1, run)
    peaks = np.maximum(np.abs(runs).max(-1, keepdims=True), F32.type(LEAST_PEAK))
    rounded = np.rint(runs * (LARGEST_LEVEL / peaks)) * (peaks / LARGEST_LEVEL)
    return rounded.reshape(*x.shape[:-1], -1)[..., :depth]

"""What every kernel for a binary convolution needs to know, worked out once for all backends.

A kernel only counts bits, and reads clear ones outside the image. All the rest of a sum depends on nothing but the
feature and on which taps are outside: the pad value, the weights' own share, the threshold. Those make its bias.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dualnet.backend import Refusal
from dualnet.backend.strides import Arrangement
from dualnet.ir.constant import Constant
from dualnet.ir.expr import I32
from dualnet.ir.graph import Node, Shape
from dualnet.ir.layout import WORD_BITS
from dualnet.ops.binary import MAX_TERMS, U32, BinaryConv, BinaryConvToBits, word_count
from dualnet.ops.elementwise import unfuse

PACKED = Arrangement(((0, 2, 3, 1),))
"""How kernels hold an image of bits: dense, with a pixel's words side by side."""
NEVER = -4 * MAX_TERMS
"""A bias with which no bit is set."""


class Border(NamedTuple):
    """Along one axis of the output, the positions from `first` to `last` share their biases.

    The others have their own, so position `i` is of kind `min(i, first) + max(i - last, 0)`.
    """

    first: int
    last: int
    outside: tuple[tuple[bool, ...], ...]
    """For each kind of position, which taps are outside the image."""


@dataclass(frozen=True)
class BinaryLayer:
    conv: BinaryConv
    image: Shape
    """The input's height and width."""
    weights: Constant
    thresholds: Constant | None
    """None if the result is the sums themselves."""

    @classmethod
    def of(cls, node: Node) -> BinaryLayer:
        """Raises `Refusal` for a node that no binary kernel serves."""
        op, (words, *others), _, _ = unfuse(node)
        conv = op.conv if isinstance(op, BinaryConvToBits) else op
        assert isinstance(conv, BinaryConv)
        weights, *thresholds = (value.constant for value in others)
        if weights is None or None in thresholds:
            raise Refusal("binary kernels need constant weights")
        if thresholds and conv.groups > 1 and weights.shape[0] // conv.groups % WORD_BITS:
            raise Refusal("several groups would write one word")
        return cls(conv, words.shape[2:], weights, thresholds[0] if thresholds else None)

    @property
    def features(self) -> int:
        """The output features of one group."""
        return self.weights.shape[0] // self.conv.groups

    @property
    def taps(self) -> int:
        return math.prod(self.conv.window.size)

    @property
    def tap_words(self) -> int:
        """The words of one group in one input pixel."""
        return word_count(self.conv.depth) * self.conv.planes

    @property
    def planes(self) -> int:
        """The planes of the result, or 0 if it is not bits."""
        return self.thresholds.shape[0] if self.thresholds else 0

    @property
    def borders(self) -> tuple[Border, Border]:
        return self._border(0), self._border(1)

    def filters(self) -> Constant:
        """The weights as uint32 (groups, features, taps, tap_words), to match the input word for word."""
        shape, planes = (self.conv.groups, self.features, self.taps, self.tap_words), self.conv.planes

        def arrange(weights: np.ndarray) -> np.ndarray:
            return weights.transpose(0, 2, 3, 1).repeat(planes, 3).reshape(shape)

        return Constant.derived(("binary filters", shape, planes), [self.weights], shape, U32, arrange)

    def biases(self, share: Callable[[np.ndarray], np.ndarray], fixed: int, multiple: int) -> Constant:
        """int32 (kinds of row, kinds of column, groups, planes or 1, features rounded up to a multiple).

        A kernel computes each sum but for `fixed + share(filters)`, which is (groups, features), and adds a bias to
        that. It then has the sum, or, if there are thresholds, a number that is negative where the bit is clear.
        """
        conv, features, planes = self.conv, self.features, max(self.planes, 1)
        rows, columns = (np.array(border.outside) for border in self.borders)
        shape = (len(rows), len(columns), conv.groups, planes, features + -features % multiple)

        def tabulate(filters: np.ndarray, *thresholds: np.ndarray) -> np.ndarray:
            tap_sums = 2 * np.bitwise_count(filters).sum(3, np.int64) - conv.depth * conv.planes
            windows = tap_sums.reshape(conv.groups, features, *conv.window.size)
            inside = (~rows @ windows @ ~columns.T).transpose(2, 3, 0, 1)
            padding = (conv.pad_value + 1) * (tap_sums.sum(2) - inside)
            table = np.full(shape, NEVER, I32)
            table[..., :features] = (fixed + share(filters) + padding)[:, :, :, None]
            for levels in thresholds:
                reachable = levels.clip(-conv.terms(), conv.terms() + 1)
                table[..., :features] -= reachable.reshape(planes, conv.groups, features).transpose(1, 0, 2)
            return table

        recipe = (
            "binary biases",
            share.__module__,
            share.__qualname__,
            fixed,
            conv,
            shape,
            rows.tolist(),
            columns.tolist(),
        )
        return Constant.derived(recipe, [self.filters(), *filter(None, [self.thresholds])], shape, I32, tabulate)

    def _border(self, axis: int) -> Border:
        window = self.conv.window
        count = window.positions(self.image)[axis]
        starts = np.arange(count) * window.stride[axis] - window.before[axis]
        whole = np.flatnonzero((starts >= 0) & (starts + window.span[axis] <= self.image[axis]))
        if self.conv.pad_value == -1:  # clear bits are just what the padding is
            return Border(0, count - 1, ((False,) * window.size[axis],))
        first, last = (int(whole[0]), int(whole[-1])) if whole.size else (count - 1, count - 1)
        at = np.delete(starts, np.s_[first:last])[:, None] + np.arange(window.size[axis]) * window.dilation[axis]
        return Border(first, last, tuple(map(tuple, ((at < 0) | (at >= self.image[axis])).tolist())))


def key_ranges(low: Constant, high: Constant) -> Constant:
    """The bounds of `PackBits` as int32 (planes, shift or limit, features rounded up to whole words).

    A float's key is `bits ^ (bits >> 31 & 0x7fffffff)`, and it is in range if `key + shift < limit`, where the sum
    wraps around. Comparing floats would go wrong on a device that flushes denormals, since "above zero" is "at least
    the smallest denormal". Spare features have empty ranges.
    """
    planes, features = low.shape
    shape, lowest = (planes, 2, word_count(features) * WORD_BITS), np.iinfo(I32).min

    def tabulate(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        bits = np.stack([np.where(low == 0, -0.0, low), np.where(high == 0, 0.0, high)]).view(I32).astype(np.int64)
        first, last = bits ^ (bits >> 31 & 0x7FFFFFFF)
        table = np.full(shape, lowest, I32)
        table[..., :features] = np.stack([lowest - first, lowest + np.where(low <= high, last - first + 1, 0)], 1)
        return table

    return Constant.derived("key ranges", [low, high], shape, I32, tabulate)

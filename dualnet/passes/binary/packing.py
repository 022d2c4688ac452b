"""Gets the bits of a tensor from as early in the graph as it can: best of all, straight from a binary layer's sums."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dualnet.ir.expr import BOOL, F32, I32, compute_dtype
from dualnet.ir.graph import Node, Shape, Value
from dualnet.ir.layout import pack_bits
from dualnet.ops import bits
from dualnet.ops.binary import BinaryConv, BinaryConvToBits, PackBits, PoolBits, UnpackBits, word_count
from dualnet.ops.elementwise import Map
from dualnet.ops.movement import Transpose
from dualnet.ops.pooling import Pool
from dualnet.passes.binary.chains import Features, Function, Link, chain_to, falls, pooling_in, shortened
from dualnet.passes.binary.estimators import LEAST_LIMIT
from dualnet.passes.binary.levels import estimators_behind, levels
from dualnet.passes.rewrite import Rewriter, sources_of
from dualnet.support.locks import cached_property

Test = Callable[[np.ndarray], np.ndarray]
"""Says which values set the bit of one plane. It never turns from true to false as they rise."""

_INFINITY = int(np.float32(np.inf).view(I32))


def pack_earlier(b: Rewriter, node: Node) -> Value | None:
    """Rewrites what `bits.pack` built."""
    if node.op != PackBits() or not isinstance((x := node.inputs[0]).op, Map):
        return None
    if not x.node or [value.dtype for value in x.node.inputs] != [BOOL]:
        return None
    low, high = (b.read(bound) for bound in node.inputs[1:])
    if (low != 1).any() or (high != np.inf).any():
        return None
    words = pack_image(b, x, [lambda values: values >= 1])
    return None if words and words.node and isinstance(words.op, PackBits) and words.node.inputs[0] is x else words


def pack_image(b: Rewriter, x: Value, tests: Sequence[Test]) -> Value | None:
    """A float image as bits, with a plane for each test, or with one plane if the tests can never disagree.

    None if its levels rest on an estimator whose limit cannot be checked.
    """
    links, reader = chain_to(b, x, Features.along(x.shape, 1)), b.sources
    while _checks_estimators(links, x):  # the empty chain always serves
        b.sources = sources_of(link.node for link in links[::-1] if isinstance(link.node.op, Map)) or reader
        chain = _Chain(x, links, tests)
        if words := _from_sums(b, chain) or _from_bits(b, chain) or _from_floats(b, chain):
            return _follow(b, chain, words)
        links = shortened(links)
    return None


def _checks_estimators(links: Sequence[Link], x: Value) -> bool:
    """Whether the chain holds the limit of each estimator on which the levels of `x` rest."""
    return estimators_behind(x) <= {link.node.output for link in links if link.skips}


def comes_from_binary_layer(b: Rewriter, x: Value) -> bool:
    """Whether the features of an image are those of a binary layer, with no more than a chain between."""
    return _Chain(x, chain_to(b, x, Features.along(x.shape, 1)), ()).starts_at(BinaryConv)


@dataclass(frozen=True)
class _Chain:
    result: Value
    links: Sequence[Link]
    tests: Sequence[Test]

    @property
    def source(self) -> Value:
        return self.links[-1].source if self.links else self.result

    @property
    def features(self) -> Features:
        return self.links[-1].features if self.links else Features.along(self.result.shape, 1)

    @property
    def idle_reads(self) -> int:
        return self.links[-1].idle_reads if self.links else 0

    def starts_at(self, op: type) -> bool:
        return isinstance(self.source.op, op) and self.features == Features.along(self.source.shape, 1)

    @cached_property
    def inverted(self) -> np.ndarray:
        """The features whose bit falls as the pooled maximum rises. OR pools them if they are inverted meanwhile."""
        return falls(self.links[: pooling_in(self.links) or 0], self.features.length)

    @cached_property
    def falling(self) -> np.ndarray:
        """The features whose first bit, before any pooling, falls as the source rises."""
        return falls(self.links, self.features.length) ^ self.inverted

    @cached_property
    def _function(self) -> Function:
        return Function(self.links)

    @property
    def passes_nan(self) -> bool:
        return bool(np.isnan(self._function(np.array([np.nan], F32))).any())

    def keeps_limits(self, *extremes: float) -> bool:
        """Whether each estimator stays within its limit while the source stays between these values."""
        values = np.array(extremes, self.source.dtype)[:, None]
        limited = ((index + 1, link.limit) for index, link in enumerate(self.links) if link.limit)
        return all((np.abs(Function(self.links[first:])(values)) <= F32.type(limit)).all() for first, limit in limited)

    def first_bits(self, values: np.ndarray) -> np.ndarray:
        """The bits (planes, features) for values of the source that broadcast to that shape."""
        results = np.broadcast_to(self._function(values), (len(self.tests), self.features.length))
        return np.stack([test(row) for test, row in zip(self.tests, results, strict=True)]) ^ self.inverted

    def turning_points(self, limit: int, decode: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """For each bit, the least whole number from `-limit` to `limit + 1` at which it has turned, by bisection."""
        low = np.full((len(self.tests), self.features.length), -limit)
        high = np.full_like(low, limit + 1)
        while (undecided := low < high).any():
            middle = (low + high) // 2
            turned = self.first_bits(decode(middle)) ^ self.falling
            low, high = np.where(undecided & ~turned, middle + 1, low), np.where(turned, middle, high)
        return low


def _from_sums(b: Rewriter, chain: _Chain) -> Value | None:
    layer = chain.source.node
    if not layer or not isinstance(conv := layer.op, BinaryConv) or not chain.starts_at(BinaryConv):
        return None
    if b.uses[chain.source] - chain.idle_reads > 1 or not chain.keeps_limits(-conv.terms(), conv.terms()):
        return None
    thresholds = chain.turning_points(conv.terms(), lambda sums: sums.astype(F32))
    thresholds = np.where(chain.falling, 1 - thresholds, thresholds)  # of the sums with negated weights
    if conv.pad_value or not any(conv.window.before + conv.window.after) or conv.depth * conv.planes % 2 == 0:
        thresholds += (thresholds - conv.terms()) % 2  # every sum has the parity of the number of its terms
    if (thresholds == thresholds[0]).all():
        thresholds = thresholds[:1]
    b.sources = tuple(dict.fromkeys(layer.sources + b.sources))
    words, weights = layer.inputs
    weights = _invert(b, weights, np.broadcast_to(chain.falling[:, None], (len(chain.falling), conv.depth)))
    return b.add(BinaryConvToBits(conv), words, weights, b.constant(thresholds, I32))


def _from_bits(b: Rewriter, chain: _Chain) -> Value | None:
    if not chain.source.node or not chain.starts_at(UnpackBits) or not chain.keeps_limits(0, 1):
        return None
    if_clear, if_set = (chain.first_bits(np.array([bit])) for bit in (False, True))
    if (if_clear == if_set).any() or (if_clear != if_clear[0]).any():
        return None
    count = chain.features.length
    words = b.narrow(chain.source.node.inputs[0], 1, 0, word_count(count))
    return _invert(b, bits.align_groups(b, words, count), if_clear[:1])


def _from_floats(b: Rewriter, chain: _Chain) -> Value | None:
    x, features, pooling = chain.source, chain.features, pooling_in(chain.links)
    # Infinity times zero is NaN, and so is the maximum of anything and NaN.
    if compute_dtype(x.dtype) != F32 or not all(np.all(link.slopes) for link in chain.links):
        return None
    if pooling is not None and levels(chain.links[pooling].source) is None:
        return None
    if pooling is not None and not _checks_estimators(chain.links, chain.links[pooling].source):
        return None
    if_nan, limit = chain.first_bits(np.array([np.nan], F32)), None
    if any(link.limit for link in chain.links):
        powers = (2.0**exponent for exponent in range(np.finfo(x.dtype).nmant + 1, 0, -1))
        if (limit := next((size for size in powers if chain.keeps_limits(-size, size)), 0)) < LEAST_LIMIT:
            return None
        if_nan = np.zeros_like(if_nan)  # none gets that far
    if (if_nan != if_nan[:, :1]).any():
        return None
    turns, below = chain.turning_points(_INFINITY, _nth_float), chain.falling ^ if_nan
    low, high = np.where(below, -_INFINITY, turns), np.where(below, turns - 1, _INFINITY)
    low, high = np.where(low > high, 1, low), np.where(low > high, 0, high)  # an empty range, clear of NaN
    if (axis := features.axis(x.shape)) is None:
        x, axis = b.reshape(x, (*features, -1)), 1
    op = PackBits(tuple(if_nan[:, 0].tolist()), chain.passes_nan or limit is not None, limit)
    return bits.pack_within(b, x, axis, _nth_float(low), _nth_float(high), op)


def _nth_float(index: np.ndarray) -> np.ndarray:
    """The float32 values in ascending order, with zero at index 0."""
    return np.copysign(np.abs(index).astype(I32).view(F32), index).astype(F32)


def _follow(b: Rewriter, chain: _Chain, words: Value) -> Value:
    """Take the source's words through the transposes and the pooling of the chain."""
    count = words.size * chain.features.length // chain.source.size

    def shaped(shape: Shape, axis: int) -> Value:
        return b.reshape(words, (*shape[:axis], count, *shape[axis + 1 :]))

    for link in reversed(chain.links):
        op, shape = link.node.op, link.source.shape
        if isinstance(op, Transpose):
            axis = link.features.axis(shape)
            assert axis is not None
            words = b.transpose(shaped(shape, axis), op.order)
        elif isinstance(op, Pool):
            b.sources = link.node.sources
            pooled = b.add(PoolBits(op.window, op.size), shaped(shape, 1))
            words = _invert(b, pooled, chain.inverted[None], count // word_count(chain.features.length))
    return shaped(chain.result.shape, 1)


def _invert(b: Rewriter, words: Value, chosen: np.ndarray, planes: int = 1) -> Value:
    """Invert the bits of an image for which `chosen` (1 or batch, features) is true."""
    masks = pack_bits(chosen, 1).repeat(planes, 1)
    return b.map("xor", words, b.constant(masks[:, :, None, None])) if masks.any() else words

"""Builds the ops on packed bits for frontends and passes.

Along the packed axis, element `c` is bit `c % 32` of uint32 word `c // 32`. True, a set bit, stands for +1.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from dualnet.errors import ModelError
from dualnet.ir.expr import BOOL, F32, Term, call, where
from dualnet.ir.graph import Value
from dualnet.ir.layout import WORD_BITS
from dualnet.ops.binary import U32, BinaryConv, BinaryConvToBits, PackBits, PoolBits, UnpackBits, word_count
from dualnet.ops.builder import Builder, normalize_axis
from dualnet.ops.movement import Transpose
from dualnet.ops.window import Window


def pack(b: Builder, mask: Value, axis: int) -> Value:
    """Booleans as words along an axis. Spare bits are clear."""
    if mask.dtype != BOOL:
        raise ModelError(f"only booleans can be packed into bits, not {mask}")
    ones = np.ones((1, mask.shape[normalize_axis(axis, mask.rank)]), F32)
    return pack_within(b, b.cast(mask, F32), axis, ones, ones * np.inf)


def pack_within(
    b: Builder, x: Value, axis: int, low: np.ndarray, high: np.ndarray, op: PackBits | None = None
) -> Value:
    """`PackBits` along any axis of a float tensor."""
    bounds = b.constant(low, F32), b.constant(high, F32)
    return _along(b, x, axis, lambda image: b.add(op or PackBits(), image, *bounds))


def unpack(b: Builder, words: Value, axis: int, count: int) -> Value:
    """The first `count` bits along an axis, as booleans."""
    return _along(b, words, axis, lambda image: b.add(UnpackBits(count), image))


def binary_convolution(
    b: Builder, words: Value, features: int, weight_mask: Value, window: Window, groups: int, pad_value: float
) -> Value:
    """The float32 convolution of the signs in `words` (batch, words, y, x) with those of `weight_mask`.

    The words hold `features` bits a pixel, and their spare bits may be anything. The weights are booleans
    (out, features / groups, y, x). Outside the image the input reads as `pad_value`, which is -1, 0 or 1.
    """
    if words.dtype != U32 or words.rank != 4 or features < 1 or words.shape[1] != word_count(features):
        raise ModelError(f"{features} features need {word_count(features)} uint32 words on axis 1 of 4, not {words}")
    if weight_mask.rank != 4:
        raise ModelError(f"the weights must have four axes, but are {weight_mask}")
    depth = weight_mask.shape[1]
    if depth * groups != features:
        raise ModelError(f"the weights expect {depth * groups} input channels, but the input has {features}")
    if pad_value not in (-1, 0, 1):
        raise ModelError(f"the pad value must be -1, 0 or 1, not {pad_value!r}")
    op = BinaryConv(window, depth, groups, int(pad_value))
    return b.add(op, align_groups(b, words, depth, groups), pack(b, weight_mask, 1))


def align_groups(b: Builder, words: Value, depth: int, groups: int = 1, planes: int = 1) -> Value:
    """An unbroken run of features as a convolution reads it: each group starts a word, and spare bits are clear."""
    if depth % WORD_BITS == 0 or (groups == 1 and _packed_features(words) == depth):
        return words
    group, word, plane = np.indices((groups, word_count(depth), planes)).reshape(3, -1)
    first, shift = np.divmod(group * depth + word * WORD_BITS, WORD_BITS)
    masks = b.constant((1 << np.minimum(depth - word * WORD_BITS, WORD_BITS))[:, None, None] - 1, U32)
    if groups == 1:
        return b.map("and", words, masks)

    def funnel(low: Term, high: Term, shift: Term, mask: Term) -> Term:
        return (low >> shift | where(call("eq", shift, 0), 0, high << (WORD_BITS - shift))) & mask

    second = np.minimum(first + 1, words.shape[1] // planes - 1)
    low, high = (b.gather(words, b.constant(at * planes + plane), 1) for at in (first, second))
    return b.map(funnel, low, high, b.constant(shift[:, None, None], U32), masks)


def _packed_features(words: Value) -> int | None:
    """How many features one of our ops packed into the words, if one did. It left the other bits clear."""
    while words.node and isinstance(words.op, PoolBits):
        words = words.node.inputs[0]
    return words.node.inputs[2].shape[1] if words.node and isinstance(words.op, PackBits | BinaryConvToBits) else None


def _along(b: Builder, x: Value, axis: int, apply: Callable[[Value], Value]) -> Value:
    """Apply an op that changes axis 1 of an image to any axis of any tensor."""
    axis = normalize_axis(axis, x.rank)
    if x.rank == 4:
        others = [other for other in range(4) if other != axis]
        moving = Transpose((others[0], axis, *others[1:]))
        return b.transpose(apply(b.transpose(x, moving.order)), moving.inverse)
    head, tail = x.shape[:axis], x.shape[axis + 1 :]
    result = apply(b.reshape(x, (math.prod(head), x.shape[axis], 1, math.prod(tail))))
    return b.reshape(result, (*head, result.shape[1], *tail))

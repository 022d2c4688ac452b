"""Recognises convolutions and matrix products whose weights are signs times a scale, and whose input has few values."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dualnet.ir.constant import Constant
from dualnet.ir.expr import F32, F64, compute_dtype
from dualnet.ir.graph import Node, Value
from dualnet.ops import bits
from dualnet.ops.binary import MAX_TERMS, BinaryConv, word_count
from dualnet.ops.convolution import Conv
from dualnet.ops.elementwise import Map
from dualnet.ops.matmul import MatMul
from dualnet.ops.movement import Reshape
from dualnet.ops.window import Window
from dualnet.passes.binary.levels import levels
from dualnet.passes.binary.packing import Test, comes_from_binary_layer, pack_image
from dualnet.passes.rewrite import Rewriter, sources_of
from dualnet.passes.simplify import without_pad

_MIN_GROUP_DEPTH = 4
"""Each group fills a word, so thinner ones, as of a depthwise layer, are faster in float."""


class _Signs(NamedTuple):
    """A tensor whose elements are `step * (offset + s)`, where `s` is -1, 1 or, if it is `ternary`, 0."""

    step: float
    offset: int
    ternary: bool

    def tests(self) -> list[Test]:
        middle = self.step * self.offset
        return [lambda x: x > middle, lambda x: ~(x < middle)][: 1 + self.ternary]


class _Filters(NamedTuple):
    scales: np.ndarray
    sign_sums: np.ndarray


def find_convolution(b: Rewriter, node: Node) -> Value | None:
    op = node.op
    if not isinstance(op, Conv) or not _has_float_weights(node) or op.window.rank > 2:
        return None
    x, weights = node.inputs
    if op.groups > 1 and weights.shape[1] < _MIN_GROUP_DEPTH:
        return None
    for image, window, fill, pad in filter(None, [without_pad(b, x, op.window), (x, op.window, 0.0, None)]):
        if not (signs := _signs(image)) or not (filters := _filters(weights)):
            continue
        pad_value = fill / signs.step - signs.offset if any(window.before + window.after) else -1
        if pad_value in (-1, 0, 1):
            b.sources = sources_of([pad, node] if pad else [node])
            if window.rank == 1:
                image, weights, window = b.unsqueeze(image, 2), b.unsqueeze(weights, 2), window.along(None, 0)
            conv = BinaryConv(window, weights.shape[1], op.groups, int(pad_value))
            return _binary_layer(b, node, conv, image, signs, weights, filters)
    return None


def find_product(b: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, MatMul) or not _has_float_weights(node) or node.inputs[1].rank != 2:
        return None
    x, columns = node.inputs
    if not (signs := _signs(x)) or not (filters := _filters(weights := b.transpose(columns, (1, 0)))):
        return None
    image, weights = _unflatten(b, x, weights)
    conv = BinaryConv(Window(image.shape[2:], (1, 1), (1, 1), (0, 0), (0, 0)), image.shape[1], pad_value=-1)
    return _binary_layer(b, node, conv, image, signs, weights, filters)


def _binary_layer(
    b: Rewriter, node: Node, conv: BinaryConv, image: Value, signs: _Signs, weights: Value, filters: _Filters
) -> Value | None:
    if replace(conv, planes=2).terms() > MAX_TERMS // 2:  # with room for the offset
        return None
    own = b.sources
    words = pack_image(b, image, signs.tests())
    b.sources = own
    conv = replace(conv, planes=words.shape[1] // word_count(image.shape[1]))
    zeros = np.zeros((1, conv.depth), F32)
    weight_words = bits.pack_within(b, weights, 1, zeros, zeros + np.inf)
    if conv.groups > 1:
        words = bits.align_groups(b, words, conv.depth, conv.groups, conv.planes)
    result = b.add(conv, words, weight_words)
    if signs.offset:
        result = b.map("add", result, b.constant(filters.sign_sums[:, None, None] * signs.offset * conv.planes, F32))
    scales = filters.scales * (signs.step / conv.planes)
    if (scales != 1).any():
        scales = scales[:1] if (scales == scales[0]).all() else scales
        result = b.map("mul", result, b.constant(scales[:, None, None], F32))
    return b.reshape(b.cast(result, node.output.dtype), node.output.shape)


def _has_float_weights(node: Node) -> bool:
    weights = node.inputs[1]
    return weights.constant is not None and compute_dtype(weights.dtype) == F32 and weights.size > 0


def _signs(x: Value) -> _Signs | None:
    found = levels(x)
    if found is None or len(found) not in (2, 3):
        return None
    low, *between, high = found.tolist()
    step, middle = (high - low) / 2, (high + low) / 2
    if middle not in (-step, 0, step) or between not in ([], [middle]):
        return None
    return _Signs(step, round(middle / step), bool(between))


def _filters(weights: Value) -> _Filters | None:
    """What there is to know of weights (out, ...), if all those of a filter have one magnitude."""
    assert weights.constant
    known = _memory_of(weights.constant.key)
    if not known:
        known.append(_measure(weights.constant))
    return known[0]


@lru_cache(maxsize=1024)
def _memory_of(key: bytes) -> list[_Filters | None]:
    """Each new input shape is planned anew, and should not read all the weights again."""
    return []


def _measure(weights: Constant) -> _Filters | None:
    rows = weights.array().reshape(weights.shape[0], -1)
    scales = np.abs(rows[:, 0])
    if not np.isfinite(scales).all() or (np.abs(rows) != scales[:, None]).any():
        return None
    return _Filters(scales.astype(F64), 2 * np.count_nonzero(rows >= 0, 1) - rows.shape[1])


def _unflatten(b: Rewriter, x: Value, weights: Value) -> tuple[Value, Value]:
    """Rows and weights (out, in) as images. A binary layer's flattened output gets its shape back, to stay in bits."""
    before = x
    while before.rank != 4 and before.node and isinstance(before.op, Map | Reshape):
        before = next(value for value in before.node.inputs if not value.constant)
    if before.rank == 4 and before.size == x.size and before.size == before.shape[0] * x.shape[-1]:
        for order in (0, 1, 2, 3), (0, 3, 1, 2):
            image = b.transpose(b.reshape(x, before.shape), order)
            if comes_from_binary_layer(b, image):
                return image, b.transpose(b.reshape(weights, (-1, *before.shape[1:])), order)
    return b.reshape(x, (-1, x.shape[-1], 1, 1)), b.reshape(weights, (*weights.shape, 1, 1))

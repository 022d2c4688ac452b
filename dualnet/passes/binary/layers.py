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
from dualnet.ops.pooling import Pool
from dualnet.ops.window import Window
from dualnet.passes.binary.levels import levels
from dualnet.passes.binary.packing import Test, comes_from_binary_layer, pack_image
from dualnet.passes.rewrite import Rewriter, scalar_op, sources_of
from dualnet.passes.simplify import without_pad

_MIN_GROUP_DEPTH = 4
"""Each group fills a word, so thinner ones, as of a depthwise layer, are faster in float."""
_WEIGHT_SPREAD = 2.0**-18
"""How far a weight may be from its filter's scale, in proportion. A straight-through estimator rounds it by this much
if the weight that it was trained as is 64 times that scale."""
_NEARBY = 12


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
    if not _may_be_signs(x):
        return None
    objection = None
    for image, window, fill, pad in filter(None, [without_pad(b, x, op.window), (x, op.window, 0.0, None)]):
        signs, filters, reason = _examine(image, weights)
        if signs and filters:
            pad_value = fill / signs.step - signs.offset if any(window.before + window.after) else -1
            if op.groups > 1 and weights.shape[1] < _MIN_GROUP_DEPTH:
                reason = f"its groups have fewer than {_MIN_GROUP_DEPTH} input features"
            elif pad_value not in (-1, 0, 1):
                reason = f"its padding of {fill:g} is not one of its input's values"
            else:
                b.sources = sources_of([pad, node] if pad else [node])
                if window.rank == 1:
                    image, weights, window = b.unsqueeze(image, 2), b.unsqueeze(weights, 2), window.along(None, 0)
                conv = BinaryConv(window, weights.shape[1], op.groups, int(pad_value))
                return _binary_layer(b, node, conv, image, signs, weights, filters)
        objection = objection or reason
    _object(b, node, objection)
    return None


def find_product(b: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, MatMul) or not _has_float_weights(node) or node.inputs[1].rank != 2:
        return None
    x, columns = node.inputs
    if not _may_be_signs(x):
        return None
    signs, filters, objection = _examine(x, weights := b.transpose(columns, (1, 0)))
    if not signs or not filters:
        _object(b, node, objection)
        return None
    image, weights = _unflatten(b, x, weights)
    conv = BinaryConv(Window(image.shape[2:], (1, 1), (1, 1), (0, 0), (0, 0)), image.shape[1], pad_value=-1)
    return _binary_layer(b, node, conv, image, signs, weights, filters)


def _binary_layer(
    b: Rewriter, node: Node, conv: BinaryConv, image: Value, signs: _Signs, weights: Value, filters: _Filters
) -> Value | None:
    if replace(conv, planes=2).terms() > MAX_TERMS // 2:  # with room for the offset
        _object(b, node, "its sums are too long for float32 to hold exactly")
        return None
    own = b.sources
    if not (words := pack_image(b, image, signs.tests())):
        _object(b, node, "its input's straight-through estimator cannot be shown to give signs")
        return None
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


def _object(b: Rewriter, node: Node, objection: str | None) -> None:
    if objection:
        b.remark(node, f"is not a binary layer: {objection}")


def _may_be_signs(x: Value) -> bool:
    """Whether it has few values, or comes in a few light steps from a sign. Only then are weights worth reading."""
    values = [x]
    for value in values:
        if value.node and len(values) < _NEARBY and (value.node.op.moves_data or isinstance(value.op, Map | Pool)):
            if scalar_op(value) == "sign" or (scalar_op(value) == "where" and levels(value) is not None):
                return True
            values += [source for source in value.node.inputs if source not in values and not source.constant]
    return levels(x) is not None


def _examine(x: Value, weights: Value) -> tuple[_Signs | None, _Filters | None, str | None]:
    """The two sides of a layer, and if only one of them qualifies, what is wrong with the other."""
    signs, filters = _signs(x), _filters(weights)
    if isinstance(filters, str):
        return signs, None, filters if signs else None
    if signs:
        return signs, filters, None
    if (found := levels(x)) is None:
        return None, filters, "its input cannot be shown to take only two or three values"
    return None, filters, f"its input's values {', '.join(f'{v:g}' for v in found)} are not ±s, 0 and s, or ±s and 0"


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


def _filters(weights: Value) -> _Filters | str:
    """What there is to know of weights (out, ...), if all those of a filter have one magnitude, or else why not."""
    assert weights.constant
    known = _memory_of(weights.constant.key)
    if not known:
        known.append(_measure(weights.constant))
    return known[0]


@lru_cache(maxsize=1024)
def _memory_of(key: bytes) -> list[_Filters | str]:
    """A new plan should not read all the weights again."""
    return []


def _measure(weights: Constant) -> _Filters | str:
    rows = weights.array().reshape(weights.shape[0], -1)
    sizes = np.abs(rows).astype(F32, copy=False)
    low, high = sizes.min(1), sizes.max(1)
    if not np.isfinite(high).all():
        return "its weights are not all finite"
    if (uneven := high - low > _WEIGHT_SPREAD * low).any():
        feature = uneven.argmax()
        return f"the weights of output feature {feature} range from {low[feature]:g} to {high[feature]:g} in size"
    scales = low if (low == high).all() else np.partition(sizes, sizes.shape[1] // 2, 1)[:, sizes.shape[1] // 2]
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

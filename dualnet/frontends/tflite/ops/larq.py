"""Larq Compute Engine's binary operators.

Larq packs channels into int32 words with a set bit for -1; ours are uint32 with a set bit for +1. Each operator ends
by converting to Larq's form, and the next looks through that step, so it runs only where something else reads it.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dualnet.errors import require
from dualnet.frontends.tflite.attributes import ACTIVATION, NEEDED_INT, ONE, PADDING, Field, flexible
from dualnet.frontends.tflite.ops.elementwise import activate
from dualnet.frontends.tflite.ops.windows import (
    channels_first,
    channels_last,
    check_padded_size,
    pooling_window,
    sliding,
)
from dualnet.frontends.tflite.registry import Node, lowers, require_rank
from dualnet.ir.expr import BOOL, F32, I32, I64, trace
from dualnet.ir.graph import Value
from dualnet.ir.layout import WORD_BITS
from dualnet.ops import bits
from dualnet.ops.binary import U32, word_count
from dualnet.ops.builder import Builder
from dualnet.ops.elementwise import Map
from dualnet.ops.pooling import Pool

_TO_LARQ = Map(trace(lambda words, used: (~words & used).cast(I32), [U32, U32]), I32)
_STRIDES = {"padding": PADDING, "stride_height": NEEDED_INT, "stride_width": NEEDED_INT}
_USUAL_NAMES = {
    "fused_activation_function": "activation",
    **{f"{name}_{axis}": f"{name}_{axis[0]}" for name in ("stride", "filter") for axis in ("height", "width")},
    **{f"dilation_{axis}_factor": f"dilation_{axis[0]}" for axis in ("height", "width")},
}


def _as_builtin(node: Node) -> Node:
    return replace(node, options={_USUAL_NAMES.get(name, name): value for name, value in node.options.items()})


def _store(b: Builder, positive: Value) -> Value:
    """Booleans, true for +1, as Larq's words along the last axis."""
    require(positive.rank and positive.shape[-1], "it needs a tensor with channels")
    used = bits.pack(b, b.broadcast(b.constant(True), positive.shape[-1:]), 0)
    if positive.rank == 4:  # the passes follow bits along axis 1 of an image
        return b.add(_TO_LARQ, channels_last(b, bits.pack(b, channels_first(b, positive), 1)), used)
    return b.add(_TO_LARQ, bits.pack(b, positive, -1), used)


def _load(b: Builder, words: Value) -> tuple[Value, int]:
    """Larq's words as ours, and how many of their bits may be in use."""
    require(words.dtype == I32 and words.rank, f"packed bits must be int32 words, not {words}")
    if words.node and words.op is _TO_LARQ:
        ours, used = words.node.inputs
        return ours, int(np.bitwise_count(b.read(used)).sum())
    return b.map("not", b.cast(words, U32)), words.shape[-1] * WORD_BITS


@lowers("LceQuantize", flexible())
def quantize(b: Builder, node: Node, x: Value) -> Value:
    return _store(b, x if x.dtype == BOOL else b.map("not", b.map("lt", x, 0)))


@lowers("LceDequantize", flexible(), "stored")
def dequantize(b: Builder, node: Node, words: Value) -> Value:
    channels = node.operator.outputs[0].shape[-1:]
    require(channels and words.shape[-1:] == (word_count(channels[0]),), f"{words} does not hold {channels} channels")
    positive = bits.unpack(b, _load(b, words)[0], -1, channels[0])
    return positive if node.dtype() == BOOL else b.map("where", positive, b.constant(1, F32), -1)


@lowers("LceBMaxPool2d", flexible(**_STRIDES, filter_height=NEEDED_INT, filter_width=NEEDED_INT), "stored")
def max_pool(b: Builder, node: Node, words: Value) -> Value:
    ours, channels = _load(b, words)
    positive = bits.unpack(b, channels_first(b, ours), 1, channels)
    pooled = b.add(Pool("max", *pooling_window(_as_builtin(node), positive.shape[2:])), positive)
    return _store(b, channels_last(b, pooled))


@lowers(
    "LceBconv2d",
    flexible(
        **_STRIDES,
        channels_in=NEEDED_INT,
        dilation_height_factor=ONE,
        dilation_width_factor=ONE,
        fused_activation_function=ACTIVATION,
        pad_values=Field("i", 0, {0: 0, 1: 1}),
    ),
    "stored",
)
def convolution(
    b: Builder,
    node: Node,
    words: Value,
    filters: Value,
    factor: Value | None = None,
    bias: Value | None = None,
    thresholds: Value | None = None,
) -> Value:
    """`activation(sums) * factor + bias`, or bits: -1 where more inputs differ from their weights than a threshold."""
    node, channels = _as_builtin(node), node["channels_in"]
    require_rank(filters, 4, "the filter")
    image, (features, height, width, depth) = channels_first(b, _load(b, words)[0]), filters.shape
    require(
        depth and channels > 0 and word_count(channels) % depth == 0, f"{filters} is no filter for {channels} channels"
    )
    groups = word_count(channels) // depth
    require(groups == 1 or channels % WORD_BITS == 0, "each group must fill whole words")
    weights = channels_first(b, bits.unpack(b, _load(b, filters)[0], -1, channels // groups))
    window = sliding(node, image.shape[2:], (height, width))
    check_padded_size(b, image, window)
    sums = bits.binary_convolution(b, image, channels, weights, window, groups, node["pad_values"])

    def per_feature(values: Value | None, index: int, what: str) -> Value:
        require(values is not None and values.shape == (features,), f"it needs {features} {what}")
        assert values is not None
        return b.reshape(node.real(b, index, values), (features, 1, 1))

    if node.dtype() != I32:
        scaled = b.map("mul", activate(b, node, sums), per_feature(factor, 2, "factors"))
        return channels_last(b, b.map("add", scaled, per_feature(bias, 3, "biases")))
    terms = height * width * channels // groups  # the converter has folded the activation into the thresholds
    least = b.map(lambda most: (terms - 2 * most.cast(I64)).cast(F32), per_feature(thresholds, 4, "thresholds"))
    return _store(b, channels_last(b, b.map("le", least, sums)))

"""The fused ops that ONNX Runtime's optimiser writes into encoders. Its key-value caches are refused."""

from __future__ import annotations

from typing import Any, Literal

from dualnet.errors import UnsupportedError, require
from dualnet.frontends.onnx.ops.attention import attend, hiding, join_heads, split_heads, within_reach
from dualnet.frontends.onnx.ops.common import keeping_shape, require_rank
from dualnet.frontends.onnx.ops.normalization import layer_norm
from dualnet.frontends.onnx.registry import MICROSOFT, Ints, op
from dualnet.frontends.ops.axes import cut
from dualnet.frontends.ops.indexing import iota
from dualnet.ir.expr import I32, I64
from dualnet.ir.graph import Value
from dualnet.ops.builder import Builder


def _visible_keys(b: Builder, mask: Value, batch: int, count: int) -> Value:
    """From a length for each sequence, or a flag for each key or for each pair of query and key."""
    if mask.shape == (batch,):
        return b.map("lt", iota(b, count), b.cast(b.reshape(mask, (batch, 1, 1, 1)), "int64"))
    if mask.rank in (1, 4):
        raise UnsupportedError(f"the mask {mask}, which is neither lengths nor flags on two or three axes")
    require(mask.rank in (2, 3), f"its mask must hold {batch} lengths, or flags on two or three axes, not {mask}")
    return b.map("lt", 0, b.reshape(mask, (mask.shape[0], 1, *(1, *mask.shape[1:])[-2:])))


def _attend(
    b: Builder,
    parts: list[Value],
    mask: Value | None,
    bias: Value | None,
    *,
    num_heads: int,
    mask_filter_value: float = -1e4,
    scale: float = 0.0,
    unidirectional: bool = False,
) -> Value:
    q, k, v = (split_heads(b, part, num_heads) for part in parts)
    batch, length, count = q.shape[0], q.shape[2], k.shape[2]
    if mask:
        bias = hiding(b, bias, _visible_keys(b, mask, batch, count), q.dtype, mask_filter_value)
    if unidirectional and length > 1:  # ONNX Runtime takes a lone query to be the latest
        bias = hiding(b, bias, within_reach(b, length, count, b.constant(0, I64), -1, 0), q.dtype)
    return join_heads(b, attend(b, q, k, v, bias, scale or None)[0])


@op("Attention", domain=MICROSOFT, forwards_to=[_attend])
def self_attention(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: None = None,
    attention_bias: Value | None = None,
    past_length: None = None,
    *,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: Ints = (),
    **attributes: Any,
) -> Value:
    projected = keeping_shape(b, "add", b.matmul(x, weights), bias)
    require(len(qkv_hidden_sizes) in (0, 3), "qkv_hidden_sizes needs three numbers")
    parts = cut(b, projected, -1, qkv_hidden_sizes or (weights.shape[-1] // 3,) * 3)
    return _attend(b, parts, mask, attention_bias, **attributes)


@op("MultiHeadAttention", domain=MICROSOFT, forwards_to=[_attend])
def multi_head_attention(
    b: Builder,
    queries: Value,
    keys: Value | None = None,
    values: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    *past: None,
    **attributes: Any,
) -> Value:
    if keys is None or values is None or keys.rank == 4:
        raise UnsupportedError("queries, keys and values that are packed together or already split into heads")
    parts = [queries, keys, values]
    if bias:
        offsets = cut(b, bias, 0, tuple(part.shape[-1] for part in parts))
        parts = [b.map("add", part, offset) for part, offset in zip(parts, offsets, strict=True)]
    return _attend(b, parts, mask, attention_bias, **attributes)


@op("EmbedLayerNormalization", domain=MICROSOFT)
def embed(
    b: Builder,
    tokens: Value,
    segments: Value | None,
    token_table: Value,
    position_table: Value,
    segment_table: Value | None,
    scale: Value,
    offset: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Literal[0, 1] = 1,
) -> tuple[Value, ...]:
    """Also gives each sequence's length, for `Attention`. Type 0 says that the model has no use for that."""
    require_rank(tokens, 2, 2)
    total = b.gather(token_table, tokens, 0)
    total = keeping_shape(b, "add", total, b.gather(position_table, positions or iota(b, tokens.shape[1]), 0))
    if segments and segment_table:
        total = keeping_shape(b, "add", total, b.gather(segment_table, segments, 0))
    flags = b.cast(b.map("eq", mask, 1), I32) if mask else b.broadcast(b.constant(0, I32), tokens.shape)
    (y,) = layer_norm(b, total, scale, offset, epsilon=epsilon, outputs=1)
    return y, b.reduce(flags, "sum", [1], keep_axes=False), total

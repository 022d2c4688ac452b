"""The fused ops that ONNX Runtime's optimiser writes into transformers."""

from __future__ import annotations

from typing import Any, Literal

from dualnet.errors import require
from dualnet.frontends.onnx.ops.attention import after_the_past, attend, hiding, join_heads, scale_of, split_heads
from dualnet.frontends.onnx.ops.common import keeping_shape, require_rank
from dualnet.frontends.onnx.ops.normalization import layer_norm
from dualnet.frontends.onnx.registry import MICROSOFT, Ints, op
from dualnet.frontends.ops.axes import cut
from dualnet.frontends.ops.counting import counting
from dualnet.ir.expr import I32, I64
from dualnet.ir.graph import Value
from dualnet.ops.attention import UNLIMITED, Attention, Operands
from dualnet.ops.builder import Builder


def _visible_keys(b: Builder, mask: Value, batch: int, length: int, count: int) -> Value:
    """From each sequence's end and perhaps its start, or a flag for each key or for each pair of query and key."""
    if mask.rank == 1:
        require(mask.size in (batch, 2 * batch, 3 * batch + 2), f"the mask {mask} does not suit {batch} sequences")
        edges, keys = b.reshape(b.cast(mask, I64), (mask.size, 1, 1, 1)), counting(b, 0, count, 1, I64)
        early = b.map("lt", keys, b.narrow(edges, 0, 0, batch))
        if mask.size != 2 * batch:  # the longest form adds only offsets into packed tensors
            return early
        return b.map("and", early, b.map("le", b.narrow(edges, 0, batch, batch), keys))
    require_rank(mask, 2, 4)
    if mask.rank == 4:  # made for the longest sequence
        mask = b.narrow(b.narrow(mask, 2, count - length, length), 3, 0, count)
    return b.map("lt", 0, b.reshape(mask, (mask.shape[0], 1, *(1, *mask.shape[1:])[-2:])))


def _earlier_or_last(b: Builder, length: int, count: int, past: int) -> Value:
    """Where the new keys outnumber the queries, ONNX Runtime takes the last query to be the latest: it sees all."""
    places, from_end = (b.unsqueeze(counting(b, first, first + length, 1, I64), 1) for first in (past, 1 - length))
    keys = counting(b, 0, count, 1, I64)
    return b.map(lambda key, place, from_end: (key <= place) | (from_end >= 0), keys, places, from_end)


def _attend(
    b: Builder,
    x: Operands[Value],
    flags: Value | None,
    *,
    num_heads: int,
    mask_filter_value: float = -1e4,
    scale: float = 0.0,
    unidirectional: bool = False,
) -> tuple[Value, Value, Value]:
    """The result, all keys and all values. Tensors of three axes have their heads still to split."""
    q, k, v = (split_heads(b, part, num_heads) if part.rank == 3 else part for part in (x.queries, x.keys, x.values))
    require(all(part.rank == 4 and part.shape[1] == num_heads for part in (q, k, v)), f"it needs {num_heads} heads")
    (batch, _, length, _), new, bias = q.shape, k.shape[2], x.mask
    if x.past_keys and x.past_values:
        k, v = b.concat([x.past_keys, k], 2), b.concat([x.past_values, v], 2)
    count = k.shape[2]
    if flags:
        bias = hiding(b, bias, _visible_keys(b, flags, batch, length, count), q.dtype, mask_filter_value)
    is_causal = unidirectional and length >= new and length > 1
    if unidirectional and length < new and length > 1:
        bias = hiding(b, bias, _earlier_or_last(b, length, count, count - new), q.dtype)
    kind = Attention(scale_of(q, scale or None), ahead=0 if is_causal else UNLIMITED)
    spans = after_the_past(b, count - new, new, length) if is_causal else None
    (y,), _ = attend(b, kind, Operands(q, k, v, spans=spans, mask=bias))
    return join_heads(b, y), k, v


@op("Attention", domain=MICROSOFT, forwards_to=[_attend])
def self_attention(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_length: None = None,
    *,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: Ints = (),
    outputs: int,
    **attributes: Any,
) -> tuple[Value, ...]:
    require_rank(x, 3, 3)
    projected = keeping_shape(b, "add", b.matmul(x, weights), bias)
    return attend_projected(b, projected, mask, past, attention_bias, qkv_hidden_sizes, outputs, attributes)


def attend_projected(
    b: Builder,
    projected: Value,
    mask: Value | None,
    past: Value | None,
    attention_bias: Value | None,
    qkv_hidden_sizes: Ints,
    outputs: int,
    attributes: dict[str, Any],
) -> tuple[Value, ...]:
    """The past and the present hold the keys, and then the values."""
    require(len(qkv_hidden_sizes) in (0, 3), "qkv_hidden_sizes needs three numbers")
    require(not past or (past.rank == 5 and past.shape[0] == 2), f"the past {past} must hold keys and values")
    q, k, v = cut(b, projected, -1, qkv_hidden_sizes or (projected.shape[-1] // 3,) * 3)
    held = [b.squeeze(half, 0) for half in cut(b, past, 0, (1, 1))] if past else []
    y, keys, values = _attend(b, Operands(q, k, v, *held)._replace(mask=attention_bias), mask, **attributes)
    return (y, b.concat([b.unsqueeze(keys, 0), b.unsqueeze(values, 0)], 0)) if outputs > 1 else (y,)


def _unpacked(b: Builder, packed: Value, count: int) -> list[Value]:
    """(batch, length, heads, count, depth) as so many tensors of three axes."""
    require(packed.rank == 5 and packed.shape[3] == count, f"{packed} does not hold {count} packed tensors")
    batch, length, heads, _, depth = packed.shape
    return [b.reshape(part, (batch, length, heads * depth)) for part in cut(b, packed, 3, (1,) * count)]


@op("MultiHeadAttention", domain=MICROSOFT, forwards_to=[_attend])
def multi_head_attention(
    b: Builder,
    queries: Value,
    keys: Value | None = None,
    values: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_keys: Value | None = None,
    past_values: Value | None = None,
    past_sequence_length: None = None,
    cache_indirection: None = None,
    **attributes: Any,
) -> tuple[Value, ...]:
    """Keys and values that come with their heads split have had their bias already."""
    require(bool(past_keys) == bool(past_values), "it needs both past keys and past values, or neither")
    if keys and values:
        parts = [queries, keys, values]
    else:
        parts = [queries, *_unpacked(b, keys, 2)] if keys else _unpacked(b, queries, 3)
    if bias:
        offsets = cut(b, bias, 0, tuple(part.shape[-1] * (part.shape[1] if part.rank == 4 else 1) for part in parts))
        parts = [b.map("add", x, offset) if x.rank == 3 else x for x, offset in zip(parts, offsets, strict=True)]
    operands = Operands(parts[0], parts[1], parts[2], past_keys, past_values, mask=attention_bias)
    return _attend(b, operands, mask, **attributes)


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
    total = b.widen(b.gather(token_table, tokens, 0))
    total = keeping_shape(
        b, "add", total, b.gather(position_table, positions or counting(b, 0, tokens.shape[1], 1, I64), 0)
    )
    if segments and segment_table:
        total = keeping_shape(b, "add", total, b.gather(segment_table, segments, 0))
    (y,) = layer_norm(b, total, scale, offset, epsilon=epsilon, outputs=1)
    return b.cast(y, token_table.dtype), sequence_lengths(b, tokens, mask), b.cast(total, token_table.dtype)


def sequence_lengths(b: Builder, tokens: Value, mask: Value | None) -> Value:
    flags = b.cast(b.map("eq", mask, 1), I32) if mask else b.broadcast(b.constant(0, I32), tokens.shape)
    return b.reduce(flags, "sum", [1], keep_axes=False)

"""The standard's `Attention` and `RotaryEmbedding`, and the parts that the com.microsoft forms share with them."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Literal

import numpy as np

from dualnet.errors import require
from dualnet.frontends.onnx.ops.common import require_rank
from dualnet.frontends.onnx.registry import op
from dualnet.ir.expr import F64, I64, where
from dualnet.ir.graph import Value
from dualnet.ops.attention import UNLIMITED, Attention, Operands, Rotate
from dualnet.ops.attention_parts import attention_by_stages
from dualnet.ops.builder import Builder


def split_heads(b: Builder, x: Value, heads: int) -> Value:
    """(batch, length, heads * depth) as (batch, heads, length, depth)."""
    require_rank(x, 3, 3)
    require(heads > 0 and x.shape[2] % heads == 0 < x.shape[2], f"{x} does not divide into {heads} heads")
    return b.transpose(b.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def join_heads(b: Builder, x: Value) -> Value:
    batch, heads, length, depth = x.shape
    return b.reshape(b.transpose(x, (0, 2, 1, 3)), (batch, length, heads * depth))


def hiding(b: Builder, bias: Value | None, visible: Value, dtype: np.dtype, penalty: float = -math.inf) -> Value:
    """A bias for the scores, to which the penalty is added wherever a key is not visible."""
    penalties = b.cast(b.map(lambda seen: where(seen, 0.0, penalty), visible), dtype)
    return b.map("add", bias, penalties) if bias else penalties


def spans_of(b: Builder, first: Value, length: Value) -> Value:
    """From int64 columns, or single numbers: the first query's position, and the count of valid keys."""
    return b.map("where", b.constant([[True, False]]), first, length)


def after_the_past(b: Builder, past: int, new: int, height: int) -> Value | None:
    """The spans of queries that start where the new keys do. None if they end there too, as the core op assumes."""
    return None if new == height else spans_of(b, b.constant(past, I64), b.constant(UNLIMITED, I64))


def attend(b: Builder, kind: Attention, x: Operands[Value], shown: int = -1) -> tuple[list[Value], Value | None]:
    """The keys of `x` have a row for each position, as files have them. A row that sees no key gives zeros.

    Also gives the scores at the stage `shown`: 0 scaled, 1 capped, 2 with the mask, 3 as weights.
    """
    x = x._replace(keys=b.transpose(x.keys, (0, 1, 3, 2)))
    kind = replace(kind, spanned=bool(x.spans))
    kind = replace(kind, zero_unseeing_rows=bool(x.mask) or kind.limits_reach)
    if shown < 0:
        return b.add_many(kind, *x.given()), None
    kind.infer(*x.given())
    outputs, stages = attention_by_stages(kind, b, x)
    return outputs, b.cast(stages[shown], x.queries.dtype)


def scale_of(queries: Value, given: float | None) -> float:
    return float(queries.shape[3]) ** -0.5 if given is None else given


def reach_of(window: int) -> int:
    """A window's size, which is -1 for none."""
    return UNLIMITED if window < 0 else min(window, UNLIMITED)


@op("Attention", since=23)
def attention(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: bool = False,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: Literal[1, 10, 11, 16] = 1,
    left_window_size: int = -1,
    right_window_size: int = -1,
    outputs: int,
) -> tuple[Value | None, ...]:
    """The softmax is never less precise than float32."""
    require(q.rank == k.rank == v.rank and q.rank in (3, 4), "queries, keys and values all need 3 axes, or all 4")
    require(min(left_window_size, right_window_size) >= -1, "a window's size must be -1 or more")
    require(bool(past_k) == bool(past_v) and not (past_k and lengths), "it needs both caches or none, or else lengths")
    is_flat, dtype = q.rank == 3, q.dtype
    if is_flat:
        q, k, v = split_heads(b, q, q_num_heads), split_heads(b, k, kv_num_heads), split_heads(b, v, kv_num_heads)
    height, new = q.shape[2], k.shape[2]
    if past_k and past_v:
        k, v = b.concat([past_k, k], 2), b.concat([past_v, v], 2)
    count, present = k.shape[2], (k, v)
    q, k, v = (b.cast(x, F64 if softmax_precision == 11 else dtype) for x in (q, k, v))
    bias = mask and (hiding(b, None, mask, q.dtype) if mask.dtype.kind == "b" else b.cast(mask, q.dtype))
    if bias and bias.rank and bias.shape[-1] < count:
        bias = b.pad(bias, [0] * bias.rank, [0] * (bias.rank - 1) + [count - bias.shape[-1]], -math.inf)
    behind, ahead = reach_of(left_window_size), 0 if is_causal else reach_of(right_window_size)
    kind = Attention(scale_of(q, scale), cap=max(softcap, 0.0), behind=behind, ahead=ahead)
    spans = after_the_past(b, count - new, new, height) if kind.limits_reach else None
    if lengths:
        lengths = b.reshape(b.cast(lengths, I64), (q.shape[0], 1))
        spans = spans_of(b, b.map("sub", lengths, b.constant(height, I64)), lengths)
    shown = qk_matmul_output_mode if outputs > 3 else -1
    (y,), scores = attend(b, kind, Operands(q, k, v, spans=spans, mask=bias), shown)
    y = b.cast(y, dtype)
    return join_heads(b, y) if is_flat else y, *present, scores and b.cast(scores, dtype)


def rotate(b: Builder, x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """`x` has its heads split, and the angles are (batch, length, pairs)."""
    return b.add(Rotate("neighbours" if interleaved else "halves"), x, b.unsqueeze(cos, 1), b.unsqueeze(sin, 1))


@op("RotaryEmbedding", since=23)
def rotary_embedding(
    b: Builder,
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    require_rank(x, 3, 4)
    heads = split_heads(b, x, num_heads) if x.rank == 3 else x
    half = (rotary_embedding_dim or heads.shape[3]) // 2
    require(cos.rank == (2 if positions else 3) and cos.shape[-1] >= half, f"the angles {cos} do not suit {x}")
    cos, sin = (b.narrow(b.gather(table, positions, 0) if positions else table, -1, 0, half) for table in (cos, sin))
    y = rotate(b, heads, b.with_rank(cos, 3), b.with_rank(sin, 3), interleaved)
    return join_heads(b, y) if x.rank == 3 else y

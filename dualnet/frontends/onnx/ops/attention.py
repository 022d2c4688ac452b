"""The standard's `Attention` and `RotaryEmbedding`, and the parts that the com.microsoft forms share with them."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from dualnet.errors import require
from dualnet.frontends.onnx.ops.common import require_rank
from dualnet.frontends.onnx.registry import op
from dualnet.frontends.ops.indexing import iota
from dualnet.ir.expr import F64, I64, Term, call, where
from dualnet.ir.graph import Value
from dualnet.ops.builder import Builder
from dualnet.ops.matmul import Attention
from dualnet.ops.reduction import Softmax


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


def within_reach(b: Builder, length: int, count: int, offset: Value, left: int, right: int) -> Value:
    """Which of `count` keys each of `length` queries may see, if the first is at `offset`. A reach of -1 has no end."""

    def reaches(key: Term, query: Term, offset: Term) -> Term:
        ahead = key - query - offset
        return ahead <= right if left < 0 else -ahead <= left if right < 0 else (ahead <= right) & (-ahead <= left)

    return b.map(reaches, iota(b, count), b.unsqueeze(iota(b, length), 1), offset)


def _for_each_query_head(b: Builder, x: Value, heads: int) -> Value:
    batch, own, *rest = x.shape
    require(own and heads % own == 0, f"{heads} heads of queries cannot share {own} of keys and values")
    return b.reshape(b.broadcast(b.unsqueeze(x, 2), (batch, own, heads // own, *rest)), (batch, heads, *rest))


def _zero_where_unseeing(b: Builder, rows: Value, scores: Value) -> Value:
    """Told by the scores or their bias. The core op's `zero_masked_rows` would also hide a NaN among the inputs."""
    unseeing = b.reduce(b.map("eq", b.with_rank(scores, 4), -math.inf), "min", [3])
    if unseeing.constant and not unseeing.constant.array().any():
        return rows
    return b.map(lambda none, x: where(none, 0, x), unseeing, rows)


def attend(
    b: Builder, q: Value, k: Value, v: Value, bias: Value | None, scale: float | None, cap: float = 0, shown: int = -1
) -> tuple[Value, Value | None]:
    """Attention on (batch, heads, length, depth), where a row with no visible key gives zeros.

    Also gives the scores at the stage `shown`: 0 scaled, 1 capped, 2 with the bias, 3 as weights.
    """
    k, v = (_for_each_query_head(b, x, q.shape[1]) for x in (k, v))
    k, scale = b.transpose(k, (0, 1, 3, 2)), q.shape[3] ** -0.5 if scale is None else scale
    if cap <= 0 and shown < 0:
        y = b.add(Attention(scale), q, k, v, *filter(None, [bias]))
        return _zero_where_unseeing(b, y, bias) if bias else y, None
    stages = [b.map("mul", b.matmul(b.widen(q), b.widen(k)), scale)]
    stages.append(b.map(lambda x: call("tanh", x / cap) * cap, stages[0]) if cap > 0 else stages[0])
    stages.append(b.map("add", stages[1], bias) if bias else stages[1])
    stages.append(_zero_where_unseeing(b, b.add(Softmax(3), stages[2]), stages[2]))
    y = b.matmul(b.cast(stages[3], v.dtype), v)
    return b.cast(y, q.dtype), b.cast(stages[shown], q.dtype) if shown >= 0 else None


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
    offset = b.constant(past_k.shape[2] if past_k else 0, I64)
    if past_k and past_v:
        k, v = b.concat([past_k, k], 2), b.concat([past_v, v], 2)
    length, count, present = q.shape[2], k.shape[2], (k, v)
    q, k, v = (b.cast(x, F64 if softmax_precision == 11 else dtype) for x in (q, k, v))
    bias = mask and (hiding(b, None, mask, q.dtype) if mask.dtype.kind == "b" else b.cast(mask, q.dtype))
    if bias and bias.rank and bias.shape[-1] < count:
        bias = b.pad(bias, [0] * bias.rank, [0] * (bias.rank - 1) + [count - bias.shape[-1]], -math.inf)
    if lengths:
        lengths = b.reshape(b.cast(lengths, I64), (q.shape[0], 1, 1, 1))
        bias, offset = hiding(b, bias, b.map("lt", iota(b, count), lengths), q.dtype), b.map("sub", lengths, length)
    left, right = left_window_size, 0 if is_causal else right_window_size
    if max(left, right) >= 0:
        bias = hiding(b, bias, within_reach(b, length, count, offset, left, right), q.dtype)
    y, scores = attend(b, q, k, v, bias, scale, softcap, qk_matmul_output_mode if outputs > 3 else -1)
    y = b.cast(y, dtype)
    return join_heads(b, y) if is_flat else y, *present, scores and b.cast(scores, dtype)


def rotate(b: Builder, x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """Turn pairs of the leading features of `x`, as many as the last axis of `cos` has, and pass on the others."""
    half, (*outer, depth) = cos.shape[-1], x.shape
    require(2 * half <= depth and cos.shape == sin.shape, f"the angles {cos} and {sin} do not suit {x}")
    axis, shape = (-1, (half, 2)) if interleaved else (-2, (2, half))
    pairs = b.reshape(b.narrow(x, -1, 0, 2 * half), (*outer, *shape))
    signs = b.constant(np.reshape([-1, 1], (2,) if interleaved else (2, 1)), x.dtype)
    operands = pairs, b.narrow(pairs, axis, 1, 2, -1), b.unsqueeze(cos, axis), b.unsqueeze(sin, axis), signs
    turned = b.map(lambda own, other, cos, sin, sign: own * cos + other * sign * sin, *operands)
    require(turned.shape == pairs.shape, f"the angles {cos} do not suit {x}")
    return b.concat([b.reshape(turned, (*outer, 2 * half)), b.narrow(x, -1, 2 * half, depth - 2 * half)], -1)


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
    y = rotate(b, heads, b.unsqueeze(cos, -3), b.unsqueeze(sin, -3), interleaved)
    return join_heads(b, y) if x.rank == 3 else y

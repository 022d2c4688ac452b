"""The com.microsoft ops that ONNX Runtime GenAI's builder writes into decoders."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from dualnet.errors import UnsupportedError, require
from dualnet.frontends.onnx.ops.attention import (
    attend,
    join_heads,
    reach_of,
    rotary_embedding,
    rotate,
    scale_of,
    split_heads,
)
from dualnet.frontends.onnx.ops.common import keeping_shape, read_int, require_rank
from dualnet.frontends.onnx.ops.normalization import rms_norm
from dualnet.frontends.onnx.registry import MICROSOFT, op
from dualnet.frontends.ops.axes import cut
from dualnet.frontends.ops.counting import counting
from dualnet.ir.expr import I64, Term, call, where
from dualnet.ir.graph import Value
from dualnet.ir.sizes import same
from dualnet.ops.attention import UNLIMITED, Attention, Operands
from dualnet.ops.builder import Builder, is_small


def _counted_from(b: Builder, first: Value, count: int) -> Value:
    return b.map("add", b.reshape(b.cast(first, I64), (first.size, 1)), counting(b, 0, count, 1, I64))


def _span(is_first: Term, last: Term, new: Term) -> Term:
    length = last.cast(I64) + 1
    return where(is_first, call("max", length - new, 0), length)


@op("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    b: Builder,
    q: Value,
    k: Value | None,
    v: Value | None,
    past_k: Value | None,
    past_v: Value | None,
    last_positions: Value,
    total_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    positions: Value | None = None,
    bias: Value | None = None,
    head_sink: None = None,
    k_scale: None = None,
    v_scale: None = None,
    q_norm_weight: None = None,
    k_norm_weight: None = None,
    query_seqlens: None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: bool = True,
    local_window_size: int = -1,
    do_rotary: bool = False,
    rotary_interleaved: bool = False,
    qk_output: Literal[0] = 0,
    smooth_softmax: Literal[-1, 0] = 0,
    sliding_window_cache: bool = False,
    k_quant_type: Literal["NONE"] = "NONE",
    v_quant_type: Literal["NONE"] = "NONE",
) -> tuple[Value, ...]:
    """Sequences are padded on the right. Each one's new rows end at its last position, or in a prompt start at 0."""
    require(bool(k) == bool(v) and bool(past_k) == bool(past_v), "it needs both keys and values, or neither")
    require(local_window_size == -1 or (local_window_size > 0 and causal), "a window must be causal and not empty")
    if k and v:
        q, k, v = split_heads(b, q, num_heads), split_heads(b, k, kv_num_heads), split_heads(b, v, kv_num_heads)
    else:
        q, k, v = cut(b, split_heads(b, q, num_heads + 2 * kv_num_heads), 1, (num_heads, kv_num_heads, kv_num_heads))
    batch, _, new, _ = q.shape
    if k.shape[2] != new:
        raise UnsupportedError(f"keys of another length than the queries, {k} beside {q}")
    require(last_positions.size == batch, f"it needs the last position of {batch} sequences, not {last_positions}")
    total = read_int(b, total_length)
    require(total >= new, f"its total length is {total}, which is less than the {new} new tokens")
    spans = b.map(_span, b.constant([[True, False]]), b.reshape(last_positions, (batch, 1)), b.constant(new, I64))
    is_unpadded = _all_end_at(b, last_positions, total - 1)

    if do_rotary:
        require(cos and sin, "do_rotary needs tables of cosines and sines")
        assert cos and sin
        if is_unpadded and not positions and total <= min(cos.shape[0], sin.shape[0]):
            cos, sin = (b.unsqueeze(b.narrow(table, 0, total - new, new), 0) for table in (cos, sin))
        else:
            positions = _positions(b, positions, spans, new, total)
            cos, sin = b.gather(cos, positions, 0), b.gather(sin, positions, 0)
        q, k = rotate(b, q, cos, sin, rotary_interleaved), rotate(b, k, cos, sin, rotary_interleaved)

    past = [past_k or b.narrow(k, 2, 0, 0), past_v or b.narrow(v, 2, 0, 0)]
    require_rank(past[0], 4, 4)
    behind, ahead = reach_of(local_window_size - 1), 0 if causal else UNLIMITED
    kind = Attention(scale_of(q, scale or None), cap=max(softcap, 0.0), behind=behind, ahead=ahead)
    if sliding_window_cache and not b.caches_grow:
        require(local_window_size > 0, "sliding_window_cache needs a window")
        if past[0].shape[2] >= local_window_size:
            return _attend_in_window(b, kind, Operands(q, k, v, past[0], past[1], spans=spans, mask=bias))
        require(past[0].shape[2] + new == total, f"the cache {past[0]} is smaller than its window")
    cache, past = _cache(b, past[0], past[1], new, total)
    if bias and cache == "fixed":
        require_rank(bias, 4, 4)
        bias = b.pad(bias, (0, 0, 0, 0), (0, 0, 0, past[0].shape[2] - bias.shape[3]))
    operands = Operands(q, k, v, *past)._replace(spans=None if is_unpadded and cache != "fixed" else spans, mask=bias)
    y, *present = attend(b, replace(kind, cache=cache), operands)[0]
    return join_heads(b, y), *present


def _all_end_at(b: Builder, last_positions: Value, last: int) -> bool:
    """Whether that is known before a run, as it is under a `Generator`. Then no step need work out the positions."""
    is_known = is_small(last_positions) and (last_positions.constant or last_positions.table is not None)
    return bool(is_known) and all(same(position, last) for position in b.elements(last_positions))


def _positions(b: Builder, given: Value | None, spans: Value, new: int, total: int) -> Value:
    if given is None:
        return _counted_from(b, b.narrow(spans, 1, 0, 1), new)
    if total == new:
        given = _counted_from(b, b.narrow(b.reshape(given, (given.size,)), 0, 0, 1), new)
    return b.reshape(given, (-1, new))


def _attend_in_window(b: Builder, kind: Attention, x: Operands[Value]) -> tuple[Value, ...]:
    """The cache starts with the latest rows that fit. When it is full, it drops all that the window has passed."""
    assert x.spans and x.past_keys
    if x.mask:
        raise UnsupportedError("a bias together with sliding_window_cache")
    (batch, groups, capacity, _), new = x.past_keys.shape, x.values.shape[2]

    def evicted(count: Term, capacity: Term) -> Term:
        at_once = capacity - kind.behind
        return call("max", count - capacity + at_once - 1, 0) / at_once * at_once

    gone = b.map(evicted, x.spans, b.constant(capacity, I64))  # before the step, and after it
    before, after = b.narrow(gone, 1, 0, 1), b.narrow(gone, 1, 1, 1)
    y, *longer = attend(b, replace(kind, cache="growing"), x._replace(spans=b.map("sub", x.spans, before)))[0]

    rows, last = counting(b, 0, capacity, 1, I64), b.constant(capacity + new - 1, I64)
    starts = b.reshape(counting(b, 0, batch * groups * (capacity + new), capacity + new, I64), (batch, groups, 1))
    kept = b.map(lambda row, before, after, last: call("min", row + after - before, last), rows, before, after, last)
    places = b.map("add", starts, b.unsqueeze(kept, 1))
    return join_heads(b, y), *(b.gather(b.reshape(cache, (-1, cache.shape[3])), places, 0) for cache in longer)


def _cache(b: Builder, keys: Value, values: Value, new: int, total: int) -> tuple[str, list[Value]]:
    """The present is as long as the total, or as the past if that has room for more."""
    held = keys.shape[2]
    if held + new == total:
        return ("growing", [keys, values]) if held else ("new", [])
    return "fixed", [b.pad(x, (0, 0, 0, 0), (0, 0, max(total - held, 0), 0)) for x in (keys, values)]


@op("RotaryEmbedding", domain=MICROSOFT)
def microsoft_rotary_embedding(
    b: Builder,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: Literal[0] = 0,
) -> Value:
    """A single position is that of the first token. ONNX Runtime has no use for `scale` either."""
    require_rank(x, 3, 4)
    require_rank(cos, 2, 2)
    require(cos.shape[1], f"the angles {cos} are empty")
    if positions.rank < 2:
        positions = _counted_from(b, positions, x.shape[-2])
    heads = num_heads or x.shape[-1] // (2 * cos.shape[1])
    return rotary_embedding(
        b, x, cos, sin, positions, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=rotary_embedding_dim
    )


@op("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_norm(
    b: Builder, x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = 1e-12, outputs: int
) -> tuple[Value | None, ...]:
    """The sum is float32, since halves may not hold it."""
    total = keeping_shape(b, "add", keeping_shape(b, "add", b.widen(x), bias), skip)
    y = b.cast(rms_norm(b, total, b.widen(scale), epsilon=epsilon), x.dtype)
    mean_square = b.reduce(b.map("mul", total, total), "mean", [-1])
    inverse = b.map(lambda square: 1 / call("sqrt", square + epsilon), mean_square)
    return y, b.broadcast(b.constant(0, total.dtype), inverse.shape), inverse, b.cast(total, x.dtype)

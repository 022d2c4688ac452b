"""Attention, with all that a decoder does around it, and the rotary embedding of positions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from dualnet.errors import InputError, ModelError
from dualnet.ir.expr import F64, I64, compute_dtype
from dualnet.ir.graph import Op, Type, Value
from dualnet.ops.elementwise import broadcast_shapes
from dualnet.ops.reduction import Softmax

T = TypeVar("T")
UNLIMITED = 1 << 29
"""A reach, or a count of valid keys, that no tensor exhausts. Sums of a few such fit in 32 bits."""
PAIRINGS = ("halves", "neighbours")
CACHES = ("", "new", "growing", "fixed")


@dataclass(frozen=True)
class Rotate(Op):
    """Turns pairs of the leading features of `x`, which is (batch, heads, length, depth), and passes on the others.

    The cosines and sines broadcast to (batch, 2, length, pairs), with an entry for each member of a pair. The members
    lie in the two "halves" of those features, or are "neighbours".
    """

    pairing: str

    def infer(self, x: Value, cos: Value, sin: Value) -> Type:
        if self.pairing not in PAIRINGS or x.rank != 4 or x.dtype.kind != "f":
            raise ModelError(f"cannot turn the {self.pairing} of {x}")
        if cos.rank != 4 or (cos.shape, cos.dtype) != (sin.shape, sin.dtype) or 2 * cos.shape[3] > x.shape[3]:
            raise ModelError(f"the angles {cos} and {sin} do not suit {x}")
        full = (x.shape[0], 2, x.shape[2], cos.shape[3])
        if compute_dtype(cos.dtype) != compute_dtype(x.dtype) or broadcast_shapes([cos.shape, full]) != full:
            raise ModelError(f"the angles {cos} do not suit {x}")
        return Type(x.shape, x.dtype)

    def members(self, pairs: int) -> tuple[slice, slice]:
        if self.pairing == "halves":
            return slice(0, pairs), slice(pairs, 2 * pairs)
        return slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)

    def reference(self, x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
        (first, second), x = self.members(cos.shape[3]), x.astype(F64)
        turned = x.copy()
        turned[..., first] = x[..., first] * cos[:, :1] - x[..., second] * sin[:, :1]
        turned[..., second] = x[..., second] * cos[:, -1:] + x[..., first] * sin[:, -1:]
        return turned

    def terms(self, *inputs: Value) -> int:
        return 2


class Operands(NamedTuple, Generic[T]):
    """The inputs of `Attention`, in their order."""

    queries: T
    """(batch, heads, m, depth)"""
    keys: T
    """(batch, groups, depth, new). Each group serves as many consecutive heads."""
    values: T
    """(batch, groups, new, width)"""
    past_keys: T | None = None
    """(batch, groups, past, depth)"""
    past_values: T | None = None
    """(batch, groups, past, width)"""
    cos: T | None = None
    sin: T | None = None
    """As `Rotate` takes them, for both the queries and the new keys."""
    spans: T | None = None
    """int64 (batch or 1, 2): the position of the first query among the keys, and how many keys are valid."""
    mask: T | None = None
    """Floats that broadcast to (batch, heads, m, n), where n counts all keys."""

    def given(self) -> list[T]:
        return [operand for operand in self if operand is not None]


def outside_the_cache() -> InputError:
    return InputError("a sequence's length does not fit its key-value cache")


@dataclass(frozen=True)
class Attention(Op):
    """`softmax(cap(scale * queries @ keys) + mask) @ values`, over the keys that each query can reach.

    Without spans, all keys are valid and the last query is at the last key. Keys and values that are not valid are
    never read. Of the `Operands`, the mask is optional, and the fields say which others are there.
    """

    scale: float = 1.0
    zero_masked_rows: bool = False
    """A row whose softmax is NaN, for whatever reason, has weights of 0."""
    zero_unseeing_rows: bool = False
    """So has a row whose keys are all out of reach or masked with -inf, but other NaNs stay."""
    cap: float = 0.0
    """If positive, scores pass through `cap * tanh(score / cap)`."""
    behind: int = UNLIMITED
    ahead: int = UNLIMITED
    """How many keys before and after its own position a query reaches. Causal attention has `ahead=0`."""
    spanned: bool = False
    pairing: str = ""
    """That of the `Rotate` which the queries and the new keys pass first. It needs a cache to hold the turned keys."""
    cache: str = ""
    """With one, all keys and values are two more outputs, which lie as the past does.

    A "new" cache has no past, a "growing" one is longer than its past by the new rows, and a "fixed" one is as long.
    The new rows follow the past. With spans they are at the first query's position instead, and what follows is 0 and
    not valid.
    """

    @property
    def has_past(self) -> bool:
        return self.cache in ("growing", "fixed")

    @property
    def limits_reach(self) -> bool:
        return self.spanned or min(self.behind, self.ahead) < UNLIMITED

    def unpack(self, inputs: Sequence[T]) -> Operands[T]:
        there = [True] * 3 + [self.has_past] * 2 + [bool(self.pairing)] * 2 + [self.spanned]
        if len(inputs) - sum(there) not in (0, 1):
            raise ModelError(f"this attention takes {sum(there)} inputs and perhaps a mask, but has {len(inputs)}")
        rest = iter(inputs[3:])
        return Operands(inputs[0], inputs[1], inputs[2], *(next(rest, None) if x else None for x in (*there[3:], True)))

    def key_count(self, new: int, past: int) -> int:
        return past if self.cache == "fixed" else past + new

    def infer(self, *inputs: Value) -> Type | list[Type]:
        self._check_fields()
        x = self.unpack(inputs)
        queries, keys, values = x[:3]
        tensors = [tensor for tensor in x[:5] if tensor]
        if any(t.rank != 4 or t.dtype.kind != "f" or t.shape[0] != queries.shape[0] for t in tensors):
            raise ModelError(f"attention needs floats of four axes with the same batch, not {tensors}")
        (batch, heads, height, depth), (_, groups, new, width) = queries.shape, values.shape
        if keys.shape != (batch, groups, depth, new) or (heads % groups if groups else heads):
            raise ModelError(f"queries {queries}, keys {keys} and values {values} do not fit together")
        past = x.past_keys.shape[2] if x.past_keys else 0
        for old, columns in ((x.past_keys, depth), (x.past_values, width)):
            if old and old.shape != (batch, groups, past, columns):
                raise ModelError(f"the past {old} does not suit the keys {keys} and values {values}")
        if x.cos and x.sin:
            Rotate(self.pairing).infer(queries, x.cos, x.sin)
            if new != height:
                raise ModelError(f"the queries {queries} and keys {keys} cannot share their angles")
        if x.spans and (x.spans.dtype != I64 or x.spans.shape not in ((1, 2), (batch, 2))):
            raise ModelError(f"the spans {x.spans} do not suit the queries {queries}")
        count = self.key_count(new, past)
        scores = (batch, heads, height, count)
        if x.mask and (x.mask.dtype.kind != "f" or broadcast_shapes([x.mask.shape, scores]) != scores):
            raise ModelError(f"the mask {x.mask} does not suit scores of shape {scores}")
        result = Type((batch, heads, height, width), queries.dtype)
        if not self.cache:
            return result
        stored = ((x.past_keys or keys, depth), (x.past_values or values, width))
        return [result, *(Type((batch, groups, count, columns), like.dtype) for like, columns in stored)]

    def _check_fields(self) -> None:
        known = self.cache in CACHES and self.pairing in ("", *PAIRINGS)
        reaches = all(0 <= reach <= UNLIMITED for reach in (self.behind, self.ahead))
        if not (known and reaches) or (self.pairing and not self.cache) or (self.cache == "fixed" and not self.spanned):
            raise ModelError(f"{self} is no kind of attention")

    def reference(self, *arrays: np.ndarray) -> np.ndarray | list[np.ndarray]:
        x = self.unpack(arrays)
        queries, keys, values = self.factors(x)
        valid, reached = self.reach(x, keys.shape[2])
        scores = self.logits(queries @ self.for_each_head(x, keys, valid).swapaxes(2, 3) * self.scale, x, reached)
        result = self.weights(scores) @ self.for_each_head(x, values, valid)
        return [result, keys, values] if self.cache else result

    def factors(self, x: Operands[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The turned queries, and all keys and values as a cache holds them, in float64."""
        queries, keys, values = (array.astype(F64) for array in (x.queries, x.keys.swapaxes(2, 3), x.values))
        if x.cos is not None and x.sin is not None:
            queries, keys = (Rotate(self.pairing).reference(rows, x.cos, x.sin) for rows in (queries, keys))
        if self.cache:
            keys, values = self.extended(x.past_keys, keys, x.spans), self.extended(x.past_values, values, x.spans)
        return queries, keys, values

    def extended(self, past: np.ndarray | None, rows: np.ndarray, spans: np.ndarray | None) -> np.ndarray:
        past = rows[:, :, :0] if past is None else past
        (batch, groups, new, columns), held = rows.shape, past.shape[2]
        whole = np.zeros((batch, groups, self.key_count(new, held), columns))
        for sequence, place in enumerate(np.broadcast_to(held if spans is None else spans[:, 0], batch).tolist()):
            if not 0 <= place <= min(held, whole.shape[2] - new):
                raise outside_the_cache()
            whole[sequence, :, :place] = past[sequence, :, :place]
            whole[sequence, :, place : place + new] = rows[sequence]
        return whole

    def reach(self, x: Operands[np.ndarray], count: int) -> tuple[np.ndarray, np.ndarray]:
        """Which keys are valid, as (batch or 1, 1, 1, n), and which each query reaches, as (batch or 1, 1, m, n)."""
        height, keys = x.queries.shape[2], np.arange(count)
        spans = np.array([[count - height, count]]) if x.spans is None else x.spans.clip(-UNLIMITED, UNLIMITED)
        first, length = spans.T.reshape(2, -1, 1, 1, 1)
        valid = keys < (np.minimum(length, first + x.values.shape[2]) if self.cache and self.spanned else length)
        distance = keys - first - np.arange(height)[:, None]
        return valid, valid & (-self.behind <= distance) & (distance <= self.ahead)

    @staticmethod
    def for_each_head(x: Operands[np.ndarray], rows: np.ndarray, valid: np.ndarray) -> np.ndarray:
        """Keys or values, with zeros for those that are not valid."""
        return np.where(valid.swapaxes(2, 3), rows, 0).repeat(x.queries.shape[1] // max(rows.shape[1], 1), 1)

    def logits(self, scores: np.ndarray, x: Operands[np.ndarray], reached: np.ndarray) -> np.ndarray:
        scores = np.tanh(scores / self.cap) * self.cap if self.cap > 0 else scores
        return np.where(reached, scores if x.mask is None else scores + x.mask, -np.inf)

    def weights(self, logits: np.ndarray) -> np.ndarray:
        weights = Softmax(3).reference(logits) if logits.size else logits
        if self.zero_unseeing_rows:
            weights = np.where((logits == -np.inf).all(3, keepdims=True), 0, weights)
        return np.nan_to_num(weights) if self.zero_masked_rows else weights

    def _count_of(self, inputs: Sequence[Value]) -> int:
        return self.key_count(inputs[2].shape[2], inputs[3].shape[2] if self.has_past else 0)

    def terms(self, *inputs: Value) -> int:
        return inputs[0].shape[3] + self._count_of(inputs)

    def flops(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> int:
        return 2 * self._count_of(inputs) * (inputs[0].size + outputs[0].size)

"""Sequences and optional values. Their lengths and presence are known to a plan, so none of these is a step."""

from __future__ import annotations

from typing import Any

import numpy as np

from dualnet.errors import InputError, require
from dualnet.frontends.onnx import proto
from dualnet.frontends.onnx.ops.common import read_int, read_ints
from dualnet.frontends.onnx.registry import op
from dualnet.frontends.ops.axes import cut
from dualnet.ir.expr import F32, I64
from dualnet.ir.graph import Value
from dualnet.ir.program import LowerOrHost
from dualnet.ops.builder import Builder, normalize_axis


@op("SequenceEmpty")
def empty(b: Builder, *, dtype: np.dtype = F32) -> list[Value]:
    """A sequence's type shows only in its elements."""
    return []


@op("SequenceConstruct")
def construct(b: Builder, *items: Value) -> list[Value]:
    return list(items)


@op("SequenceLength")
def length(b: Builder, items: list[Value]) -> Value:
    return b.constant(len(items), I64)


def _position(b: Builder, items: list[Value], position: Value | None, past_end: bool = False) -> int:
    last = len(items) - 1 + past_end
    index = last if position is None else read_int(b, position)
    if not -len(items) <= index <= last:
        raise InputError(f"position {index} is outside a sequence of {len(items)}")
    return index + len(items) * (index < 0)


@op("SequenceAt")
def at(b: Builder, items: list[Value], position: Value) -> Value:
    return items[_position(b, items, position)]


@op("SequenceInsert")
def insert(b: Builder, items: list[Value], item: Value, position: Value | None = None) -> list[Value]:
    index = _position(b, items, position, past_end=True)
    return [*items[:index], item, *items[index:]]


@op("SequenceErase")
def erase(b: Builder, items: list[Value], position: Value | None = None) -> list[Value]:
    index = _position(b, items, position)
    return items[:index] + items[index + 1 :]


@op("ConcatFromSequence", action=LowerOrHost)
def concat(b: Builder | None, items: list[Any], *, axis: int, new_axis: bool = False) -> Any:
    if b is None:
        require(len({item.dtype for item in items}) == 1, "it needs tensors of one type")
        return (np.stack(items, axis) if new_axis else np.concatenate(items, axis),)
    return b.concat([b.unsqueeze(item, axis) for item in items] if new_axis else items, axis)


@op("SplitToSequence")
def split(b: Builder, x: Value, sizes: Value | None = None, *, axis: int = 0, keepdims: bool = True) -> list[Value]:
    if sizes and sizes.rank:
        return cut(b, x, axis, read_ints(b, sizes))
    size, most = x.shape[normalize_axis(axis, x.rank)], read_int(b, sizes) if sizes else 1
    require(most > 0, f"cannot split into parts of {most}")
    b.limits.check("nodes", size // most, "the length of a sequence")
    parts = cut(b, x, axis, tuple(min(most, size - start) for start in range(0, size, most)))
    return parts if keepdims or sizes else [b.squeeze(part, axis) for part in parts]


@op("Optional")
def optional(b: Builder, content: Any = None, *, type: proto.Type | None = None) -> Any:
    return content


@op("OptionalHasElement")
def has_element(b: Builder, content: Any = None) -> Value:
    return b.constant(content is not None)


@op("OptionalGetElement")
def get_element(b: Builder, content: Value | list[Value]) -> Any:
    return content

"""Reads a float tensor as the codes that it was dequantised from, even if its elements have been moved since."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from dualnet.ir.graph import Op, Value
from dualnet.ops.builder import Builder
from dualnet.ops.movement import Concat, Gather, Pad, Reshape, Transpose, ViewOp
from dualnet.ops.quantization import BYTES, Dequantize
from dualnet.passes.rewrite import number

_MOST_MOVES = 10


class Quantized(NamedTuple):
    codes: Value
    scale: Value
    zero: Value

    @property
    def per_tensor(self) -> bool:
        return self.scale.size == self.zero.size == 1

    def is_uniform_along(self, axes: range) -> bool:
        """The axes count from the end."""
        return all(p.shape[axis] == 1 for p in (self.scale, self.zero) for axis in axes if -axis <= p.rank)


def _maker(b: Builder, value: Value) -> tuple[Op | None, tuple[Value, ...]]:
    if value.constant and value.constant.origin:
        op, parents = value.constant.origin
        return op, tuple(map(b.constant, parents))
    return value.op, value.node.inputs if value.node else ()


def as_quantized(b: Builder, value: Value, depth: int = _MOST_MOVES) -> Quantized | None:
    op, inputs = _maker(b, value)
    if isinstance(op, Dequantize):
        codes, *parameters = inputs
        return Quantized(codes, *(b.reshape(p, ()) if p.size == 1 else p for p in parameters))
    if not depth:
        return None
    if isinstance(op, Concat):
        return _joined(b, op, inputs, depth)
    if not isinstance(op, ViewOp | Gather | Pad) or not (inner := as_quantized(b, inputs[0], depth - 1)):
        return None
    if isinstance(op, Pad):
        if op.value != 0 or (zero := number(inner.zero)) is None:
            return None
        op = replace(op, value=zero)
    scale, zero_point = (_moved(b, op, parameter, inputs[0], value) for parameter in inner[1:])
    return Quantized(b.add(op, inner.codes, *inputs[1:]), scale, zero_point) if scale and zero_point else None


def as_bytes(b: Builder, value: Value) -> Quantized | None:
    found = as_quantized(b, value)
    return found if found and found.codes.dtype == found.zero.dtype in BYTES else None


def _joined(b: Builder, op: Concat, inputs: tuple[Value, ...], depth: int) -> Quantized | None:
    parts = []
    for x in inputs:
        if not (part := as_quantized(b, x, depth - 1)):
            return None
        parts.append(part)
    kinds = {(part.codes.dtype, number(part.scale), number(part.zero)) for part in parts}
    if len(kinds) > 1 or None in kinds.pop()[1:]:
        return None
    return parts[0]._replace(codes=b.add(op, *(part.codes for part in parts)))


def _moved(b: Builder, op: Op, parameter: Value, before: Value, after: Value) -> Value | None:
    """The parameter as it broadcasts once the op has moved the codes."""
    if not parameter.rank:
        return parameter
    parameter = b.with_rank(parameter, before.rank)
    if isinstance(op, Transpose):
        return b.transpose(parameter, op.order)
    if not isinstance(op, Reshape) or parameter.size not in parameter.shape:
        return None
    behind = math.prod(before.shape[parameter.shape.index(parameter.size) + 1 :])
    for axis, size in enumerate(after.shape):
        if size == parameter.size and math.prod(after.shape[axis + 1 :]) == behind:
            return b.reshape(parameter, (size,) + (1,) * (after.rank - 1 - axis))
    return None

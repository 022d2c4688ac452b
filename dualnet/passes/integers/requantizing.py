"""Works back from a `Quantize` to the codes that its input was computed from."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dualnet.ir.expr import F32, call
from dualnet.ir.graph import Node, Value
from dualnet.ops.elementwise import Map
from dualnet.ops.movement import Concat, Pad, Reshape, Transpose
from dualnet.ops.pooling import Pool
from dualnet.ops.quantization import BYTES, Dequantize, Quantize, is_all
from dualnet.passes.integers.codes import as_bytes, as_quantized
from dualnet.passes.integers.tables import as_lookup
from dualnet.passes.rewrite import Rewriter, number, scalar_op

_MODERATE_SCALE = 1e15
"""Scales this close to 1 can be divided by each other."""
_DEEPEST = 6


def requantize(b: Rewriter, node: Node) -> Value | None:
    if node.op != Quantize() or node.output.dtype not in BYTES:
        return None
    x, scale, zero = node.inputs
    step, origin = number(scale), number(zero)
    if step is None or origin is None or not _is_moderate(scale):
        return None
    scale, zero = b.reshape(scale, ()), b.reshape(zero, ())

    def quantized(real: Value) -> Value:
        return b.add(Quantize(), real, scale, zero)

    def code_of(real: float) -> float:
        return b.read(quantized(b.constant(real, F32))).item()

    if (same := as_bytes(b, x)) and (same.codes.dtype, number(same.scale), number(same.zero)) == (
        zero.dtype,
        step,
        origin,
    ):
        return same.codes
    if (limits := _clamping(x)) and [code_of(end) for end in limits[1:]] == [code_of(-np.inf), code_of(np.inf)]:
        return quantized(limits[0])  # saturating does its work
    if x.node and b.uses[x] == 1 and _moves_codes(b, x):
        op = replace(x.op, value=code_of(x.op.value)) if isinstance(x.op, Pad) else x.node.op
        return b.add(op, *map(quantized, x.node.inputs))
    if table := as_lookup(b, node):
        return table
    steps = None if step == 1 else _Steps(b, scale).of(x)
    return steps and b.add(Quantize(), steps, b.constant(1, F32), zero)


def _is_moderate(scale: Value) -> bool:
    if scale.constant is None:
        return False
    scales = scale.constant.array()
    return bool(((scales > 1 / _MODERATE_SCALE) & (scales < _MODERATE_SCALE)).all())


def _moves_codes(b: Rewriter, x: Value, depth: int = _DEEPEST) -> bool:
    """Whether `x` only selects from tensors that come from codes. It can then select from their new codes instead."""
    selects = isinstance(x.op, Transpose | Reshape | Concat | Pad) or (isinstance(x.op, Pool) and x.op.mode == "max")
    if not selects or not x.node or not depth or any(part.dtype != F32 for part in x.node.inputs):
        return False
    unit = b.constant(1, F32)
    return any(_Steps(b, unit).of(part) or _moves_codes(b, part, depth - 1) for part in x.node.inputs)


def _clamping(value: Value) -> tuple[Value, float, float] | None:
    """`(x, low, high)` if the value is `x` held between two numbers."""
    if not value.node or not isinstance(op := value.op, Map) or not op.expr.ops or set(op.expr.ops) - {"min", "max"}:
        return None
    numbers = [number(x) for x in value.node.inputs]
    if numbers.count(None) != 1 or (x := value.node.inputs[numbers.index(None)]).shape != value.shape or x.dtype != F32:
        return None
    low, high = op.expr.evaluate([np.array([-np.inf, np.inf] if n is None else n, F32) for n in numbers]) * np.ones(2)
    return (x, low, high) if low <= high else None


class _Steps:
    """Divides a value by a scale at no cost: within the scales of the codes that it is a linear function of."""

    def __init__(self, b: Rewriter, scale: Value) -> None:
        self.b, self.scale, self.joined = b, scale, False

    def of(self, value: Value, depth: int = _DEEPEST) -> Value | None:
        b, node, name = self.b, value.node, scalar_op(value)
        if not node or not depth or value.dtype != F32:
            return None
        if found := as_quantized(b, value):
            if found.scale.constant and np.abs(b.read(found.scale)).max() >= _MODERATE_SCALE:
                return None
            ratio = b.map("div", found.scale, self.scale)
            if not self.joined and b.uses[value] == 1 and (rounded := self._unstored(found.codes, found.zero)):
                self.joined = True
                return b.map("mul", rounded, ratio)
            return b.add(Dequantize(), found.codes, ratio, found.zero)
        if b.uses[value] != 1:
            return None
        if limits := _clamping(value):
            if not (steps := self.of(limits[0], depth - 1)):
                return None
            for side, end in zip(("max", "min"), limits[1:], strict=True):
                steps = b.map(side, steps, b.map("div", end, self.scale)) if np.isfinite(end) else steps
            return steps
        if name in ("add", "sub") and all(x.dtype == F32 for x in node.inputs):
            sides = [self.of(x, depth - 1) for x in node.inputs]
            divided = (side or b.map("div", x, self.scale) for side, x in zip(sides, node.inputs, strict=True))
            return b.map(name, *divided) if any(sides) else None
        for x, factor in (node.inputs, node.inputs[::-1]) if name == "mul" else ():
            if steps := self.of(x, depth - 1):
                return b.map("mul", steps, factor)
        return None

    def _unstored(self, codes: Value, zero: Value) -> Value | None:
        """`codes - zero` as floats, if nothing else reads them. The layer that makes them then takes the sum that they
        go into as its epilogue. That works for one layer in a sum."""
        b, node = self.b, codes.node
        if not node or b.uses[codes] != 1 or codes.dtype not in BYTES or (origin := number(zero)) is None:
            return None
        if isinstance(node.op, Transpose | Reshape):
            inner = self._unstored(node.inputs[0], zero)
            return inner and b.add(node.op, inner)
        if node.op != Quantize() or not is_all(node.inputs[1], 1) or not is_all(node.inputs[2], origin):
            return None
        low, high = np.iinfo(codes.dtype).min - origin, np.iinfo(codes.dtype).max - origin
        # The comparison gives NaN the lowest code, as `Quantize` does.
        return b.map(
            lambda steps: call("min", call("rint", call("where", steps > low, steps, low)), high), node.inputs[0]
        )

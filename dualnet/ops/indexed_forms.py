"""Decompositions of the scatters and suppressions that have no kernels of their own."""

from __future__ import annotations

from dataclasses import replace

from dualnet.ir.expr import F32, I32, where
from dualnet.ir.graph import Value
from dualnet.ops.builder import Builder
from dualnet.ops.indexing import GatherElements
from dualnet.ops.ordering import Cumulative
from dualnet.ops.proposal import SelectBoxes
from dualnet.ops.scatter import Scatter


def scatter_directly(op: Scatter, b: Builder, data: Value, indices: Value, updates: Value) -> Value | None:
    """Halves are summed as floats, and a mean is a sum over a count."""
    if not updates.size:
        return data
    if op.is_direct(data.dtype) or data.dtype.kind != "f":
        return None
    summing = replace(op, mode="add") if op.mode == "mean" else op
    result = b.add(summing, b.widen(data), indices, b.widen(updates))
    if op.mode == "mean":
        one, shape = b.constant(1, I32), data.shape[: indices.rank]
        counts = b.add(summing, b.broadcast(one, shape), indices, b.broadcast(one, indices.shape))
        result = b.map("div", result, b.cast(b.reshape(counts, shape + (1,) * (data.rank - len(shape))), result.dtype))
    return b.cast(result, data.dtype)


def select_by_suppression(op: SelectBoxes, b: Builder, scores: Value, boxes: Value) -> Value | None:
    if not scores.size:
        return None
    batch = scores.shape[0]
    chosen = b.transpose(b.add(op.suppression, boxes, b.unsqueeze(scores, 1)), (0, 2, 1))
    corners = b.add(GatherElements(1), boxes, b.broadcast(chosen, (batch, op.count, 4)))
    numbers = b.add(Cumulative(0, "sum"), b.broadcast(b.constant(1, F32), (batch, 1, 1)))
    images = b.map(lambda box, number: where(box < 0, 0, number) - 1, chosen, numbers)
    return b.concat([b.cast(images, boxes.dtype), b.map(lambda box, x: where(box < 0, 0, x), chosen, corners)], 2)

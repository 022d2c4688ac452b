"""Gathers and scatters by tuples of indices, and the counting that they build on."""

from __future__ import annotations

import math

import numpy as np

from dualnet.errors import ModelError
from dualnet.ir.constant import Constant
from dualnet.ir.expr import I64
from dualnet.ir.graph import Value
from dualnet.ops.builder import Builder
from dualnet.ops.scatter import Scatter


def iota(b: Builder, count: int) -> Value:
    """The int64 numbers from 0 to `count - 1`."""
    b.limits.check_tensor((count,), I64)
    return b.constant(Constant.derived(("iota", count), [], (count,), I64, lambda: np.arange(count, dtype=I64)))


def checked_offsets(b: Builder, indices: Value, size: int, stride: int) -> Value:
    """`indices * stride`, looked up in a table so that negative indices wrap and those out of range are an error."""
    return b.gather(b.map("mul", iota(b, size), stride), indices, 0)


def _rows(b: Builder, data: Value, indices: Value, batch_axes: int) -> tuple[Value, Value]:
    """The data with its batch axes and indexed axes merged into one, and the row that each index tuple names."""
    depth = indices.shape[-1] if indices.rank else -1
    end, batch = batch_axes + depth, data.shape[:batch_axes]
    if not 0 <= batch_axes < indices.rank or end > data.rank or indices.shape[:batch_axes] != batch:
        raise ModelError(f"the indices {indices} do not suit {data} with {batch_axes} batch axes")
    first_rows = b.map("mul", iota(b, math.prod(batch)), math.prod(data.shape[batch_axes:end]))
    rows = b.broadcast(b.reshape(first_rows, batch + (1,) * (indices.rank - 1 - batch_axes)), indices.shape[:-1])
    for position, axis in enumerate(range(batch_axes, end)):
        column = b.squeeze(b.narrow(indices, -1, position, 1), -1)
        offsets = checked_offsets(b, column, data.shape[axis], math.prod(data.shape[axis + 1 : end]))
        rows = b.map("add", offsets, rows) if axis else offsets
    return b.reshape(data, (math.prod(data.shape[:end]), *data.shape[end:])), rows


def gather_nd(b: Builder, data: Value, indices: Value, batch_axes: int = 0) -> Value:
    """The last axis of `indices` holds tuples that index the axes of `data` after the batch axes."""
    return b.gather(*_rows(b, data, indices, batch_axes), 0)


def scatter_nd(b: Builder, data: Value, indices: Value, updates: Value, mode: str) -> Value:
    """The inverse of `gather_nd`, in one of `SCATTER_MODES`."""
    table, rows = _rows(b, data, indices, 0)
    if updates.shape != rows.shape + table.shape[1:]:
        raise ModelError(f"the updates {updates} do not suit the indices {indices} into {data}")
    flat = b.reshape(rows, (rows.size,)), b.reshape(updates, (rows.size, *table.shape[1:]))
    return b.reshape(b.add(Scatter(mode), table, *flat), data.shape)

"""Primitives that move values or change their type: reorder, reshape, crop and concatenation."""

from __future__ import annotations

from typing import Any

import numpy as np

from dualnet.errors import ModelError, describe_shape
from dualnet.frontends.topology.arguments import axis_index, choice, wholes
from dualnet.frontends.topology.operand import Operand, Result
from dualnet.ir.expr import F32, F64, call, where
from dualnet.ir.graph import Value
from dualnet.ir.layout import DTYPES, PACKED_FEATURES, PLAIN_FORMATS, Layout, axis_order, dtype_name
from dualnet.ops.builder import Builder
from dualnet.ops.movement import Transpose

MEAN_MODES = {"subtract": "sub", "mul": "mul", "div": "div"}


def reorder(b: Builder, x: Operand, mean: Operand | None, dtype: Any, format: str | None, mean_mode: str) -> Result:
    operation = MEAN_MODES[choice("mean_mode", mean_mode, MEAN_MODES)]
    dtype = x.layout.dtype if dtype is None else dtype_name(dtype)
    if format is None:
        format = "bfyx" if x.layout.format == PACKED_FEATURES and dtype != "bin" else x.layout.format
    value = x.value
    if x.is_bits and (mean or dtype not in ("bin", "bool")):
        value = b.map(lambda is_set: where(is_set, 1, -1), value)
    if mean:
        value = b.cast(value, F64 if value.dtype == F64 else F32)
        value = b.map(operation, value, mean.spread(b, value))
    if dtype != "bin":
        return Result(_saturating_cast(b, value, DTYPES[dtype]), format)
    return Result(value if value.dtype.kind == "b" else b.map("lt", 0, value), format, bits=True)


def _saturating_cast(b: Builder, x: Value, dtype: np.dtype) -> Value:
    """The core's cast saturates floats, but wraps integers."""
    if x.dtype.kind not in "iu" or dtype.kind not in "iu" or np.can_cast(x.dtype, dtype):
        return b.cast(x, dtype)
    source, target = np.iinfo(x.dtype), np.iinfo(dtype)
    low, high = max(source.min, target.min), min(source.max, target.max)
    return b.map(lambda v: call("min", call("max", v, low), high).cast(dtype), x)


def reshape(b: Builder, x: Operand, shape: Any) -> Value:
    if x.layout.format not in PLAIN_FORMATS:
        raise ModelError(f"its {x.role} has the blocked format {x.layout.format}; reorder it to a plain one first")
    sizes = wholes("shape", shape, -1)
    if 0 in sizes[len(x.shape) :]:
        raise ModelError(f"the 0 in {sizes} copies an axis that the input ({describe_shape(x.shape)}) lacks")
    target = b.reshape(x.value, [size or x.shape[axis] for axis, size in enumerate(sizes)]).shape
    order = axis_order(Layout(target, "f32", x.layout.format))
    in_memory_order = b.reshape(b.transpose(x.value, axis_order(x.layout)), [target[axis] for axis in order])
    return b.transpose(in_memory_order, Transpose(order).inverse)


def crop(b: Builder, x: Operand, shape: Any, offset: Any) -> Value:
    rank = len(x.shape)
    starts = wholes("offset", offset, 0)
    starts = wholes("offset", starts, 0, rank) if any(starts) else (0,) * rank
    return b.crop(x.value, starts, wholes("shape", shape, 1, rank))


def concatenation(b: Builder, *inputs: Operand, axis: str | int) -> Value:
    if not inputs:
        raise ModelError("it needs at least one input")
    model = next((x for x in inputs if x.literal is None), inputs[0])
    index = axis_index(axis, len(model.shape))
    sizes = [*model.shape[:index], None, *model.shape[index + 1 :]]
    values = []
    for x in inputs:
        adapts = x.literal is not None and model.value.dtype.kind != "b"
        if x.layout.dtype != model.layout.dtype and not adapts:
            raise x.misfit(f"of type {model.layout.dtype}, like its {model.role}")
        if len(x.shape) != len(sizes) or [*x.shape[:index], None, *x.shape[index + 1 :]] != sizes:
            raise x.misfit(f"of shape {describe_shape(tuple(sizes))}, like its {model.role}")
        values.append(b.cast(x.beside(b, model.value), model.value.dtype) if adapts else x.value)
    return b.concat(values, index)

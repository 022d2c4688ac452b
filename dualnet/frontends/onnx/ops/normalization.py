"""Normalisation layers. float16 tensors are widened for their statistics."""

from __future__ import annotations

import math
from typing import Literal

from dualnet.errors import require
from dualnet.frontends.onnx.ops.common import along, keeping_shape, require_rank
from dualnet.frontends.onnx.ops.reductions import sum_of_squares
from dualnet.frontends.onnx.registry import MICROSOFT, Ints, op
from dualnet.ir.expr import F32, F64, call, compute_dtype, where
from dualnet.ir.graph import Value
from dualnet.ops.builder import Builder, normalize_axis
from dualnet.ops.lrn import lrn
from dualnet.ops.reduction import Normalize

Stash = Literal[1, 11]
"""The least precision for statistics: float32 or float64."""


def _moments(b: Builder, x: Value, axes: Ints | range) -> tuple[Value, Value]:
    mean = b.reduce(b.widen(x), "mean", axes)
    return mean, b.reduce(b.map(lambda v, m: (v - m) * (v - m), x, mean), "mean", axes)


@op("BatchNormalization", since=7)
def batch_norm(
    b: Builder,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: bool = True,
    training_mode: bool = False,
) -> tuple[Value, ...]:
    image = b.unsqueeze(x, 1) if x.rank == 1 else x
    dtype, running = compute_dtype(x.dtype), [mean, variance]
    scale, bias, mean, variance = (
        along(b, b.cast(v, dtype), image) if spatial else b.cast(v, dtype) for v in (scale, bias, mean, variance)
    )
    if training_mode:
        mean, variance = _moments(b, image, (0, *range(2, image.rank)))
        for index, (old, new) in enumerate(zip(running, (mean, variance), strict=True)):
            blend = b.map(lambda o, n: o.cast(dtype) * momentum + n * (1 - momentum), old, b.reshape(new, old.shape))
            running[index] = b.cast(blend, old.dtype)
    factor = b.map(lambda s, v: s / call("sqrt", v + epsilon), scale, variance)
    offset = b.map(lambda c, m, f: c - m * f, bias, mean, factor)
    y = b.reshape(b.cast(keeping_shape(b, "add", keeping_shape(b, "mul", image, factor), offset), x.dtype), x.shape)
    return (y, *running) if training_mode else (y,)


def _normalized(b: Builder, x: Value, first_axis: int, epsilon: float, stash: int = 1, centred: bool = True) -> Value:
    wide = b.cast(x, F64) if stash == 11 else x
    axes = range(normalize_axis(first_axis, x.rank), x.rank)
    return b.cast(b.along_axes(wide, axes, lambda axis: Normalize(axis, epsilon, centred)), x.dtype)


def _affine(b: Builder, x: Value, scale: Value, bias: Value | None) -> Value:
    return keeping_shape(b, "add", keeping_shape(b, "mul", x, scale), bias)


@op("LayerNormalization")
def layer_norm(
    b: Builder,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Stash = 1,
    outputs: int,
) -> tuple[Value, ...]:
    y = _affine(b, _normalized(b, x, axis, epsilon, stash_type), scale, bias)
    if outputs < 2:
        return (y,)
    mean, variance = _moments(b, b.cast(x, F64 if stash_type == 11 else F32), range(axis % x.rank, x.rank))
    return y, mean, b.map(lambda v: 1 / call("sqrt", v + epsilon), variance)


@op("RMSNormalization")
@op("SimplifiedLayerNormalization")
def rms_norm(
    b: Builder, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: Stash = 1
) -> Value:
    return _affine(b, b.cast(_normalized(b, x, axis, epsilon, stash_type, centred=False), scale.dtype), scale, None)


@op("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_norm(
    b: Builder,
    x: Value,
    skip: Value,
    scale: Value,
    offset: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
    outputs: int,
) -> tuple[Value, ...]:
    """The sum is float32, since halves may not hold it."""
    total = keeping_shape(b, "add", keeping_shape(b, "add", b.widen(x), bias), skip)
    y, *statistics = layer_norm(b, total, scale, offset, epsilon=epsilon, outputs=outputs)
    return b.cast(y, x.dtype), *statistics, *([b.cast(total, x.dtype)] if outputs > 3 else [])


@op("InstanceNormalization")
def instance_norm(b: Builder, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    require_rank(x, 3)
    return _affine(b, _normalized(b, x, 2, epsilon), along(b, scale, x), along(b, bias, x))


@op("GroupNormalization")
def group_norm(
    b: Builder,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: Stash = 1,
    version: int,
) -> Value:
    require_rank(x, 2)
    require(num_groups > 0 and x.shape[1] % num_groups == 0, f"{x} does not divide into {num_groups} groups")
    grouped = b.reshape(x, (x.shape[0], num_groups, math.prod(x.shape[1:]) // num_groups))
    y = _normalized(b, grouped, 2, epsilon, stash_type)
    y = y if version < 21 else b.reshape(y, x.shape)  # the scale was once for each group, not each channel
    return b.reshape(_affine(b, y, along(b, scale, y), along(b, bias, y)), x.shape)


@op("MeanVarianceNormalization")
def mean_variance_norm(b: Builder, x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    mean, variance = _moments(b, x, axes or range(x.rank))
    return b.cast(b.map(lambda v, m, spread: (v - m) / (call("sqrt", spread) + epsilon), x, mean, variance), x.dtype)


@op("LpNormalization")
def lp_norm(b: Builder, x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    norm = b.map("sqrt", sum_of_squares(b, x, [axis])) if p == 2 else b.reduce(b.map("abs", b.widen(x)), "sum", [axis])
    return b.cast(b.map(lambda v, n: v / where(call("eq", n, 0), 1, n), x, norm), x.dtype)


@op("LRN")
def local_response_norm(
    b: Builder, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    return lrn(b, x, [1], size, bias, alpha, beta)

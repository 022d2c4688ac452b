"""Resize and Upsample, as tables of source positions and weights for each axis."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

import numpy as np

from dualnet.errors import require
from dualnet.frontends.onnx.ops.common import along, distinct_axes, read_ints
from dualnet.frontends.onnx.registry import Floats, Ints, op
from dualnet.ir.expr import F32, F64, I32, call
from dualnet.ir.graph import Type, Value
from dualnet.ir.sizes import deferred
from dualnet.ops.builder import Builder
from dualnet.ops.pooling import Resample
from dualnet.ops.sampling import cubic_weight

Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Taps = tuple[np.ndarray, np.ndarray]
"""Source indices and their weights, each of shape (output size, taps)."""

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_TIE_DECIMALS = 8
"""Coarser than float64's error in a position, and finer than the distance from a tie to any other position."""


def _unrounded(number: float) -> float:
    """The simple fraction that a file's float32 stands for, if there is one."""
    fraction = float(Fraction(number).limit_denominator(1000))
    return fraction if np.float32(fraction) == number else number


@dataclass(frozen=True)
class _Axis:
    source: int
    target: int
    scale: float
    start: float = 0.0
    end: float = 1.0

    def positions(self, coordinates: str, dtype: np.dtype) -> np.ndarray:
        """Where each output cell lies in the input."""
        at, scale, last = np.arange(self.target, dtype=dtype), dtype.type(self.scale), self.source - 1
        if coordinates == "align_corners":
            return at * last / max(self.target - 1, 1)
        if coordinates == "tf_crop_and_resize":
            start, end = dtype.type(self.start), dtype.type(self.end)
            return (
                start * last + at * (end - start) * last / (self.target - 1)
                if self.target > 1
                else at + (start + end) / 2 * last
            )
        if coordinates == "asymmetric" or (coordinates == "pytorch_half_pixel" and self.target == 1):
            return at / scale
        if coordinates == "half_pixel_symmetric":
            return self.source / 2 * (1 - self.target / (scale * self.source)) + (at + 0.5) / scale - 0.5
        return (at + 0.5) / scale - (0 if coordinates == "tf_half_pixel_for_nn" else 0.5)


@dataclass(frozen=True)
class _Method:
    mode: str
    coordinates: str
    rounding: str
    cubic_a: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False
    by_scales: bool = True

    def _nearest_positions(self, axis: _Axis) -> np.ndarray:
        if self.by_scales and self.rounding in ("floor", "ceil"):  # as the frameworks divide by a float32 scale
            return axis.positions(self.coordinates, F32)
        scale = _unrounded(axis.scale) if self.by_scales else axis.scale
        exact = _Axis(axis.source, axis.target, scale, _unrounded(axis.start), _unrounded(axis.end))
        return exact.positions(self.coordinates, F64).round(_TIE_DECIMALS)

    def reach(self, axis: _Axis) -> int:
        """Half the number of taps, in the modes that interpolate."""
        return math.ceil((2 if self.mode == "cubic" else 1) / (min(axis.scale, 1) if self.antialias else 1))

    def tables(self, b: Builder, axis: _Axis) -> tuple[Value, Value]:
        shape = (axis.target, 1 if self.mode == "nearest" else 2 * self.reach(axis))
        b.limits.check_tensor(shape, F64)
        return b.table(Type(shape, I32), _tap_table, self, axis, 0), b.table(
            Type(shape, F32), _tap_table, self, axis, 1
        )

    def taps(self, axis: _Axis) -> Taps:
        if self.mode == "nearest":
            nearest = _ROUNDINGS[self.rounding](self._nearest_positions(axis))
            return nearest.clip(0, axis.source - 1).astype(I32)[:, None], np.ones((axis.target, 1))
        shrink, reach = min(axis.scale, 1) if self.antialias else 1, self.reach(axis)
        at = axis.positions(self.coordinates, F64)[:, None]
        cells = np.floor(at) + np.arange(1 - reach, reach + 1)
        distance = np.abs(cells - at) * shrink
        if self.mode == "cubic":
            weights = np.select([distance <= 1, distance < 2], cubic_weight(distance, self.cubic_a))
        else:
            weights = (1 - distance).clip(0)
        if self.exclude_outside:
            weights = weights * ((cells >= 0) & (cells < axis.source))
        total = weights.sum(1, keepdims=True)
        taps = cells.clip(0, axis.source - 1).astype(I32), weights / np.where(total == 0, 1, total)
        return _without_idle_taps(*taps) if shrink < 1 or self.exclude_outside else taps


def _tap_table(method: _Method, axis: _Axis, which: int) -> np.ndarray:
    return method.taps(axis)[which]


def _without_idle_taps(cells: np.ndarray, weights: np.ndarray) -> Taps:
    """Taps that only fill the table share the heaviest one's work, since zero times NaN or infinity is NaN."""
    heaviest = np.abs(weights).argmax(1, keepdims=True)
    sharing = (weights == 0) | (np.arange(weights.shape[1]) == heaviest)
    share = np.take_along_axis(weights, heaviest, 1) / sharing.sum(1, keepdims=True)
    return np.where(sharing, np.take_along_axis(cells, heaviest, 1), cells), np.where(sharing, share, weights)


def _resample(b: Builder, x: Value, tables: dict[int, tuple[Value, Value]]) -> Value:
    """Two axes at a time. The others become the batch and the features."""
    pending = sorted(tables)
    while pending:
        pair, pending = pending[-2:], pending[:-2]
        others = [axis for axis in range(x.rank) if axis not in pair]
        kept, sizes = [x.shape[axis] for axis in others], [x.shape[axis] for axis in pair]
        image = (math.prod(kept[:1]), math.prod(kept[1:]), *(1, *sizes)[-2:])
        down, across = [(b.constant([[0]], I32), b.constant([[1]], F32)), *(tables[axis] for axis in pair)][-2:]
        y = b.add(Resample(), b.reshape(b.transpose(x, others + pair), image), *down, *across)
        x = b.transpose(b.reshape(y, (*kept, *y.shape[-len(pair) :])), np.argsort(others + pair))
    return x


def _resize(b: Builder, x: Value, axes: dict[int, _Axis], methods: dict[int, _Method]) -> Value:
    shape = tuple(axes[index].target if index in axes else size for index, size in enumerate(x.shape))
    require(all(size >= 0 for size in shape) and (x.size or 0 in shape), f"cannot resize {x} to {list(shape)}")
    b.limits.check_tensor(shape, x.dtype)
    if 0 in shape:
        return b.zeros(Type(shape, x.dtype))
    changed = {index: axis for index, axis in axes.items() if axis != _Axis(axis.source, axis.source, 1)}
    tables = {index: methods[index].tables(b, axis) for index, axis in changed.items()}
    if x.dtype.kind == "f":
        return _resample(b, x, tables)
    if all(method.mode == "nearest" for method in methods.values()):
        for index, (cells, _) in tables.items():
            x = b.gather(x, b.squeeze(cells, 1), index)
        return x
    real = _resample(b, b.cast(x, F32 if x.dtype.itemsize <= 2 else F64), tables)
    return b.map(lambda v: call("rint", v).cast(x.dtype), real)


def _by_scales(x: Value, chosen: list[int], scales: Floats) -> list[_Axis]:
    require(len(scales) == len(chosen), f"it needs {len(chosen)} scales, but has {len(scales)}")
    require(all(0 < scale < 1 << 31 for scale in scales), f"its scales {list(scales)} must be positive and finite")
    sizes = [x.shape[index] for index in chosen]
    return [_Axis(n, _scaled(n, scale), scale) for n, scale in zip(sizes, scales, strict=True)]


def _scaled(size: int, scale: float) -> int:
    """The product is taken in float32, which is exact for the usual scales."""
    numerator, denominator = float(scale).as_integer_ratio()
    if scale == 1 or (denominator <= 64 and size * numerator < 1 << 24):
        return size * numerator // denominator
    return deferred(_rounded_product)(size, scale)


def _rounded_product(size: int, scale: float) -> int:
    return int(np.float32(size) * np.float32(scale))


def _by_sizes(x: Value, chosen: list[int], targets: Ints, policy: str) -> list[_Axis]:
    require(len(targets) == len(chosen), f"it needs {len(chosen)} sizes, but has {len(targets)}")
    axes = [_Axis(x.shape[index], n, n / max(x.shape[index], 1)) for index, n in zip(chosen, targets, strict=True)]
    if policy == "stretch":
        return axes
    scale = (min if policy == "not_larger" else max)(axis.scale for axis in axes)
    return [_Axis(axis.source, math.floor(axis.source * scale + 0.5), scale) for axis in axes]


def _read_floats(b: Builder, value: Value) -> Floats:
    require(value.rank == 1 and value.size <= 2 * b.limits.rank, f"{value.name!r} must be a short list, not {value}")
    return tuple(b.read(value).tolist())


@op("Upsample", since=7)
def upsample(b: Builder, x: Value, *, scales: Floats, mode: Literal["nearest", "linear"] = "nearest") -> Value:
    axes = dict(enumerate(_by_scales(x, list(range(x.rank)), scales)))
    methods = {i: _Method(mode, "asymmetric", "ceil" if axis.scale < 1 else "floor") for i, axis in axes.items()}
    return _resize(b, x, axes, methods)


@op("Upsample", since=9)
@op("Resize")
def upsample_by_input(b: Builder, x: Value, scales: Value, *, mode: Literal["nearest", "linear"] = "nearest") -> Value:
    return upsample(b, x, scales=_read_floats(b, scales), mode=mode)


@op("Resize", since=11)
def resize(
    b: Builder,
    x: Value,
    region: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: bool = False,
    axes: Ints = (),
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Value:
    chosen, coordinates = distinct_axes(axes or range(x.rank), x.rank), coordinate_transformation_mode
    factors, targets = _read_floats(b, scales) if scales else (), read_ints(b, sizes) if sizes and sizes.size else ()
    require(bool(factors) != bool(targets), "it needs either scales or sizes")
    changes = _by_scales(x, chosen, factors) if factors else _by_sizes(x, chosen, targets, keep_aspect_ratio_policy)
    if coordinates == "tf_crop_and_resize":
        edges = _read_floats(b, region) if region else ()
        require(len(edges) == 2 * len(chosen) and np.isfinite(edges).all(), "its roi needs two numbers for each axis")
        changes = [_Axis(a.source, a.target, a.scale, *edges[i :: len(chosen)]) for i, a in enumerate(changes)]
    method = _Method(mode, coordinates, nearest_mode, cubic_coeff_a, antialias, exclude_outside, bool(factors))
    y = _resize(b, x, dict(zip(chosen, changes, strict=True)), dict.fromkeys(chosen, method))
    for index, axis in zip(chosen, changes, strict=True):
        if coordinates == "tf_crop_and_resize" and y.size:
            at = axis.positions(coordinates, F32)
            if (outside := (at < 0) | (at > axis.source - 1)).any():
                y = b.map("where", along(b, b.constant(outside), y, index), extrapolation_value, y)
    return y

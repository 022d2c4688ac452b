"""What a primitive's lowering receives and returns, and the checks that many of them share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dualnet.errors import ModelError, describe_shape
from dualnet.ir.expr import compute_dtype, convert
from dualnet.ir.graph import Shape, Value
from dualnet.ir.layout import Layout
from dualnet.ops.builder import Builder


class Result(NamedTuple):
    """An output whose format or type a lowering chooses. A plain `Value` gets the first input's format."""

    value: Value
    format: str
    bits: bool = False
    """The value is a mask, and the declared type is "bin"."""


@dataclass(frozen=True)
class Operand:
    role: str
    """How errors speak of it, such as "weights 'w1'"."""
    value: Value
    """In logical order and without margins. Bits are a mask, true for +1."""
    layout: Layout
    words: Value | None = None
    """The same bits as they are packed in b_fs_yx_32fp, if that is the format."""
    literal: np.ndarray | None = None
    """The array that stood in place of an id. Its type is no declaration, so it adapts to the other operands."""

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def is_bits(self) -> bool:
        return self.layout.dtype == "bin"

    def misfit(self, wanted: str) -> ModelError:
        return ModelError(f"its {self.role} must be {wanted}, not {self.layout.dtype}[{describe_shape(self.shape)}]")

    def numbers(self) -> Value:
        if self.value.dtype.kind == "b":
            raise self.misfit("reordered to a number type first")
        return self.value

    def floats(self) -> Value:
        if self.value.dtype.kind != "f":
            raise self.misfit("reordered to a float type first")
        return self.value

    def image(self) -> Operand:
        if len(self.shape) != 4:
            raise self.misfit("a tensor of four axes (b, f, y, x)")
        return self

    def beside(self, b: Builder, x: Value) -> Value:
        """The value in a type that computes with `x`. Integers may join floats, but nothing is truncated."""
        value = self.numbers()
        wanted = compute_dtype(x.dtype)
        if compute_dtype(value.dtype) == wanted:
            return value
        if wanted.kind == "f":
            return b.cast(value, wanted) if self.literal is None else b.constant(self.literal, wanted)
        if self.literal is None or not np.array_equal(convert(self.literal, wanted), self.literal):
            raise self.misfit(f"of type {x.dtype}, like the other operands")
        return b.constant(self.literal, wanted)

    def per_feature(self, b: Builder, x: Value, shared: bool = False) -> Value:
        """One value for each feature of `x`, on any one axis, shaped to broadcast. With `shared`, one serves all."""
        if x.rank < 2:
            raise ModelError(f"its input {x} has no feature axis")
        count = self.value.size
        if count != max(self.shape, default=1) or count not in (x.shape[1], 1 if shared else None):
            raise self.misfit(f"{x.shape[1]} values on one axis, one for each feature")
        return b.reshape(self.beside(b, x), (1, count) + (1,) * (x.rank - 2))

    def spread(self, b: Builder, x: Value) -> Value:
        """The value ready to broadcast over `x`: each axis is 1 or the size of `x`, or it is one value a feature."""
        if self.value.size == 1:
            return b.reshape(self.beside(b, x), ())
        if len(self.shape) == 1 < x.rank:
            return self.per_feature(b, x)
        if len(self.shape) != x.rank or any(
            size not in (1, full) for size, full in zip(self.shape, x.shape, strict=True)
        ):
            raise self.misfit(f"of size 1 or the input's ({describe_shape(x.shape)}) on each axis")
        return self.beside(b, x)

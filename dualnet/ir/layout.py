"""Data types, formats and padding: how a tensor that a user sees lies in memory."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from dualnet.errors import InputError, describe_shape
from dualnet.support.integers import ceil_div, round_up

DTYPES: dict[str, np.dtype] = {
    "bool": np.dtype(np.bool_),
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
PLAIN_FORMATS = ("bfyx", "byxf", "yxfb", "fyxb")
PACKED_FEATURES = "b_fs_yx_32fp"
PACKED_WEIGHTS = "ioo4i4"
WORD_BITS = 32

Margins = tuple[tuple[int, ...], tuple[int, ...]]


def dtype_name(dtype: Any) -> str:
    """Our name for a type that is given by that name or in any way that numpy understands."""
    if isinstance(dtype, str) and (dtype in DTYPES or dtype == "bin"):
        return dtype
    # NumPy's own short names count bytes where ours count bits, so that its "i4" and "f8" would only mislead.
    if dtype is not None and not (isinstance(dtype, str) and dtype[1:].isdigit()):
        with contextlib.suppress(TypeError, ValueError, KeyError):
            return DTYPE_NAMES[np.dtype(dtype).newbyteorder("=")]
    raise InputError(f"unknown data type {dtype!r}; choose from {', '.join(DTYPES)} or bin")


def whole_numbers(values: Any, what: str) -> tuple[int, ...]:
    try:
        return tuple(operator.index(value) for value in values)
    except TypeError:
        raise InputError(f"{what} must be a sequence of whole numbers, not {values!r}") from None


def pack_bits(bits: np.ndarray, axis: int) -> np.ndarray:
    """Booleans to uint32 words along an axis, lowest bit first. Unused bits are clear."""
    bits = np.moveaxis(bits, axis, -1)
    whole_words = np.pad(bits, [(0, 0)] * (bits.ndim - 1) + [(0, -bits.shape[-1] % WORD_BITS)])
    return np.moveaxis(np.ascontiguousarray(np.packbits(whole_words, -1, bitorder="little")).view("<u4"), -1, axis)


def unpack_bits(words: np.ndarray, axis: int, count: int) -> np.ndarray:
    octets = np.ascontiguousarray(np.moveaxis(words, axis, -1), "<u4").view(np.uint8)
    return np.moveaxis(np.unpackbits(octets, -1, count=count, bitorder="little").view(np.bool_), -1, axis)


@dataclass(frozen=True, init=False, eq=False)
class Layout:
    """A shape, a data type, a format and a padding.

    The shape is `(b, f, y, x)` whatever the format; tensors of other ranks are plain C-order arrays. `padding` is
    `(lower, upper)` with four counts each, or one list for both sides. Margin cells hold `fill`.
    """

    __module__ = "dualnet"  # for pickles
    shape: tuple[int, ...]
    dtype: str
    format: str
    padding: Margins | None
    fill: float

    def __init__(
        self, shape: Sequence[int], dtype: Any = "f32", format: str = "bfyx", padding: Any = None, fill: float = 0
    ) -> None:
        margins = _margins(padding)
        fields = {"shape": whole_numbers(shape, "a shape"), "dtype": dtype_name(dtype), "format": format}
        vars(self).update(fields, padding=margins, fill=fill if margins else 0)
        self._validate()

    def _validate(self) -> None:
        if min(self.shape, default=0) < 0:
            raise InputError(f"a shape cannot have negative sizes: {self.shape}")
        formats = (*PLAIN_FORMATS, PACKED_FEATURES, PACKED_WEIGHTS)
        if not isinstance(self.format, str) or self.format not in formats:
            raise InputError(f"unknown format {self.format!r}; choose from {', '.join(formats)}")
        if len(self.shape) != 4 and (self.format != "bfyx" or self.padding):
            raise InputError(f"formats and padding need four axes, but the shape is {describe_shape(self.shape)}")
        if self.dtype == "bin" and self.format not in ("bfyx", PACKED_FEATURES):
            raise InputError(f"type bin needs format {PACKED_FEATURES} or bfyx, not {self.format}")
        if self.format == PACKED_FEATURES and self.dtype != "bin":
            raise InputError(f"format {PACKED_FEATURES} needs type bin, not {self.dtype}")
        if self.format == PACKED_WEIGHTS and (self.shape[2:] != (1, 1) or self.padding):
            raise InputError(f"format {PACKED_WEIGHTS} holds unpadded weights of shape (out, in, 1, 1)")
        if not isinstance(self.fill, Real):
            raise InputError(f"the fill must be a number, not {self.fill!r}")
        if self.dtype[0] in "iu":
            bounds = np.iinfo(DTYPES[self.dtype])
            if not bounds.min <= self.fill <= bounds.max or self.fill != int(self.fill):
                raise InputError(f"type {self.dtype} cannot hold the fill {self.fill}")

    def _identity(self) -> tuple[object, ...]:
        return self.shape, self.dtype, self.format, self.padding, None if math.isnan(self.fill) else self.fill

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    @property
    def size(self) -> int:
        """The number of elements, without margins."""
        return math.prod(self.shape)

    @property
    def buffer_shape(self) -> tuple[int, ...]:
        """The shape with its margins."""
        return tuple(map(sum, zip(self.shape, *self.padding, strict=True))) if self.padding else self.shape

    @property
    def nbytes(self) -> int:
        return math.prod(memory_shape(self)) * memory_dtype(self).itemsize


def _margins(padding: Any) -> Margins | None:
    if padding is None:
        return None
    try:
        sides = [whole_numbers(side, "") for side in (padding if len(padding) == 2 else (padding, padding))]
    except (InputError, TypeError):
        sides = [(), ()]
    if any(len(side) != 4 or min(side) < 0 for side in sides):
        raise InputError(f"padding is (lower, upper), each four counts of 0 or more, not {padding!r}")
    return (sides[0], sides[1]) if any(sides[0] + sides[1]) else None


def axis_order(layout: Layout) -> tuple[int, ...]:
    """The logical axes of a plain format, slowest first."""
    if layout.format in PLAIN_FORMATS[1:]:
        return tuple("bfyx".index(letter) for letter in layout.format)
    return tuple(range(len(layout.shape)))


def memory_dtype(layout: Layout) -> np.dtype:
    return DTYPES["u32" if layout.dtype == "bin" else layout.dtype]


def memory_shape(layout: Layout) -> tuple[int, ...]:
    """The buffer, seen as a C-order array."""
    shape = layout.buffer_shape
    if layout.format == PACKED_FEATURES:
        return (shape[0], ceil_div(shape[1], WORD_BITS), *shape[2:])
    if layout.format == PACKED_WEIGHTS:
        return (ceil_div(shape[1], 4), round_up(shape[0], 4), 4)
    if layout.dtype == "bin":
        return (ceil_div(math.prod(shape), WORD_BITS),)
    return tuple(shape[axis] for axis in axis_order(layout))


def to_memory(layout: Layout, logical: np.ndarray) -> np.ndarray:
    """An array in logical order as the layout's buffer. It may share memory with its argument."""
    fill = layout.fill
    if layout.dtype == "bin":
        logical, fill = logical > 0, fill > 0
    if layout.padding:
        logical = np.pad(logical, list(zip(*layout.padding, strict=True)), constant_values=fill)
    if layout.format == PACKED_FEATURES:
        logical = pack_bits(logical, 1)
    elif layout.format == PACKED_WEIGHTS:
        matrix = np.pad(logical[:, :, 0, 0], [(0, -size % 4) for size in layout.shape[:2]])
        logical = matrix.reshape(len(matrix), -1, 4).transpose(1, 0, 2)
    elif layout.dtype == "bin":
        logical = pack_bits(logical.ravel(), 0)
    else:
        logical = logical.transpose(axis_order(layout))
    return np.asarray(logical, memory_dtype(layout), order="C")


def from_memory(layout: Layout, memory: np.ndarray) -> np.ndarray:
    """The inverse of `to_memory`. Bits come back as int8 +1 and -1."""
    memory, shape = memory.reshape(memory_shape(layout)), layout.buffer_shape
    if layout.format == PACKED_FEATURES:
        logical = unpack_bits(memory, 1, shape[1])
    elif layout.format == PACKED_WEIGHTS:
        logical = memory.transpose(1, 0, 2).reshape(memory.shape[1], -1, 1, 1)[: shape[0], : shape[1]]
    elif layout.dtype == "bin":
        logical = unpack_bits(memory, 0, math.prod(shape)).reshape(shape)
    else:
        order = axis_order(layout)
        logical = memory.transpose([order.index(axis) for axis in range(len(order))])
    if layout.padding:
        logical = logical[tuple(slice(at, at + size) for at, size in zip(layout.padding[0], layout.shape, strict=True))]
    if layout.dtype == "bin":
        logical = np.where(logical, np.int8(1), np.int8(-1))
    return np.asarray(logical, order="C")

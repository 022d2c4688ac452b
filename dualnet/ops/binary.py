"""Ops on packed bits, where a set bit stands for +1 and a clear one for -1.

An image of bits is uint32 (batch, words, y, x). Feature `c` is bit `c % 32` of word `c // 32`, and spare bits are
clear. An image may have several planes, whose words alternate, and then stands for their sum. That is how the three
values of a sign are held: one plane says "positive", the other "not negative", and for zero they cancel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dualnet.errors import InputError, ModelError
from dualnet.ir.expr import BOOL, F32, I32, compute_dtype
from dualnet.ir.graph import Op, Shape, Type, Value
from dualnet.ir.layout import WORD_BITS, pack_bits, unpack_bits
from dualnet.ops.convolution import Conv
from dualnet.ops.pooling import Pool
from dualnet.ops.window import Window
from dualnet.support.integers import ceil_div

U32 = np.dtype(np.uint32)
MAX_TERMS = 1 << 24
"""float32 holds every sum of up to so many signs."""


def word_count(bits: int) -> int:
    return ceil_div(bits, WORD_BITS)


def _check_words(words: Value, what: str) -> None:
    if words.dtype != U32 or words.rank != 4:
        raise ModelError(f"{what} must be uint32 words on four axes, not {words}")


def _pack_planes(planes: np.ndarray) -> np.ndarray:
    """Booleans (batch, features, planes, y, x) as an image of bits."""
    words = pack_bits(planes, 1)
    return words.reshape(len(words), words.shape[1] * words.shape[2], *words.shape[3:])


class NoSignError(InputError):
    """A NaN, or a number beyond a limit, was to become a bit. The runner then takes the plan that keeps to floats."""


def no_sign() -> NoSignError:
    return NoSignError("a bit cannot hold NaN")


@dataclass(frozen=True)
class PackBits(Op):
    """Compares a float image with bounds `low` and `high` of shape (planes, features).

    A bit is set where `low <= x <= high`, or, in a plane that is marked `outside`, everywhere else: so also for NaN.
    """

    outside: tuple[bool, ...] = (False,)
    refuses_nan: bool = False
    """The bits stand for floats that would pass a NaN on, so one raises `NoSignError`."""
    limit: float | None = None
    """If it refuses NaN, it also refuses magnitudes above this."""

    def infer(self, x: Value, *bounds: Value) -> Type:
        if x.rank != 4 or compute_dtype(x.dtype) != F32:
            raise ModelError(f"only a float image of four axes can be packed, not {x}")
        planes = len(self.outside)
        if [(bound.shape, bound.dtype) for bound in bounds] != [((planes, x.shape[1]), F32)] * 2:
            raise ModelError(f"packing {x} needs two float32 bounds for each of {planes} planes and each feature")
        return Type((x.shape[0], word_count(x.shape[1]) * planes, *x.shape[2:]), U32)

    @property
    def largest(self) -> float:
        return np.inf if self.limit is None else self.limit

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        x, (low, high) = arrays[0][:, :, None], (bound.T[:, :, None, None] for bound in arrays[1:])
        if self.refuses_nan and not (np.abs(x) <= F32.type(self.largest)).all():
            raise no_sign()
        return _pack_planes(((low <= x) & (x <= high)) ^ np.array(self.outside)[:, None, None])


@dataclass(frozen=True)
class UnpackBits(Op):
    """The first `features` bits of an image of one plane, as booleans."""

    features: int

    def infer(self, words: Value) -> Type:
        _check_words(words, "packed bits")
        if not 0 <= self.features <= words.shape[1] * WORD_BITS:
            raise ModelError(f"{words.shape[1]} words do not hold {self.features} bits")
        return Type((words.shape[0], self.features, *words.shape[2:]), BOOL)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return unpack_bits(x, 1, self.features)


@dataclass(frozen=True)
class PoolBits(Op):
    """Max pooling on bits: the OR of each window's words, as `Pool` places them."""

    window: Window
    size: Shape

    def infer(self, *inputs: Value) -> Type:
        _check_words(inputs[0], "packed bits")
        return Pool("max", self.window, self.size).infer(*inputs)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return np.bitwise_or.reduce([cells for _, cells in self.window.taps(x, self.size, 0)])


@dataclass(frozen=True)
class BinaryConv(Op):
    """Convolves an image of bits with weight bits (out, words, y, x), and gives the exact sums as float32.

    Each group has `depth` features and starts a new word. Outside the image, each plane reads as `pad_value`.
    """

    window: Window
    depth: int
    groups: int = 1
    pad_value: int = 0
    planes: int = 1

    def infer(self, words: Value, weights: Value) -> Type:
        _check_words(words, "the input")
        _check_words(weights, "the weights")
        self.window.validate(words.shape)
        if self.pad_value not in (-1, 0, 1):
            raise ModelError(f"the pad value must be -1, 0 or 1, not {self.pad_value!r}")
        if self.groups < 1 or weights.shape[0] % self.groups:
            raise ModelError(f"{weights.shape[0]} output channels do not divide into {self.groups} groups")
        count = word_count(self.depth)
        if weights.shape[1:] != (count, *self.window.size) or words.shape[1] != count * self.groups * self.planes:
            raise ModelError(f"{words} and the weights {weights} do not hold {self.groups} groups of {self.depth} bits")
        if self.terms() > MAX_TERMS:
            raise ModelError(f"a sum of {self.terms()} signs is not exact in float32")
        return Type((words.shape[0], weights.shape[0], *self.window.positions(words.shape[2:])), F32)

    def reference(self, words: np.ndarray, weights: np.ndarray) -> np.ndarray:
        batch, _, *image = words.shape
        grouped = words.reshape(batch, self.groups, word_count(self.depth), self.planes, *image)
        x = 2 * unpack_bits(grouped, 2, self.depth).sum(3, np.int8) - self.planes
        margins = [(0, 0), (0, 0), *zip(self.window.before, self.window.after, strict=True)]
        x = x.reshape(batch, self.groups * self.depth, *image)
        x = np.pad(x, margins, constant_values=self.pad_value * self.planes)
        return self.unpadded.reference(x, np.where(unpack_bits(weights, 1, self.depth), np.int8(1), np.int8(-1)))

    @property
    def unpadded(self) -> Conv:
        return Conv(replace(self.window, before=(0, 0), after=(0, 0)), self.groups, direct=True)

    def terms(self, *inputs: Value) -> int:
        return self.depth * self.planes * math.prod(self.window.size)

    def flops(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> int:
        batch, _, *image = outputs[0].shape
        return 2 * self.terms() * batch * inputs[1].shape[0] * math.prod(image)


@dataclass(frozen=True)
class BinaryConvToBits(Op):
    """`conv`, and then an image of bits that says which sums reach their int32 thresholds (planes, features)."""

    conv: BinaryConv

    def infer(self, words: Value, weights: Value, thresholds: Value) -> Type:
        batch, features, *image = self.conv.infer(words, weights).shape
        if thresholds.dtype != I32 or thresholds.shape[1:] != (features,):
            raise ModelError(f"each plane needs {features} int32 thresholds, but they are {thresholds}")
        return Type((batch, word_count(features) * thresholds.shape[0], *image), U32)

    def reference(self, words: np.ndarray, weights: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        return _pack_planes(self.conv.reference(words, weights)[:, :, None] >= thresholds.T[:, :, None, None])

    def flops(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> int:
        return self.conv.flops(inputs, outputs)

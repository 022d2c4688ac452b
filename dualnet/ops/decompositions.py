"""Each op that can be, in terms of simpler ones, for a backend that has no kernel for it."""

from __future__ import annotations

import math
from functools import singledispatch

import numpy as np

from dualnet.ir.expr import F32, Term, call, where
from dualnet.ir.graph import Op, Value
from dualnet.ir.layout import WORD_BITS
from dualnet.ops.attention import Attention, Rotate
from dualnet.ops.attention_parts import attention_in_parts, rotate_in_parts
from dualnet.ops.binary import U32, BinaryConv, BinaryConvToBits, PackBits, UnpackBits, word_count
from dualnet.ops.builder import Builder
from dualnet.ops.chirp import by_chirps, by_frames
from dualnet.ops.convolution import Conv, ConvTranspose
from dualnet.ops.elementwise import Fused
from dualnet.ops.excitation import Excitation
from dualnet.ops.fourier import Fourier, ShortTimeFourier
from dualnet.ops.gated import Gated
from dualnet.ops.indexed_forms import scatter_directly, select_by_suppression
from dualnet.ops.log_sum_exp import LogSoftmax, log_softmax_in_parts
from dualnet.ops.movement import Pad
from dualnet.ops.overlap_add import overlap_add
from dualnet.ops.phases import by_phases
from dualnet.ops.pooling import Pool
from dualnet.ops.prologues import Prefaced, TakeRows
from dualnet.ops.proposal import SelectBoxes
from dualnet.ops.scatter import Scatter


@singledispatch
def decompose(op: Op, b: Builder, *inputs: Value) -> Value | list[Value] | None:
    """None if the op has no simpler form for these inputs."""
    return None


@decompose.register
def _fused(op: Fused, b: Builder, *inputs: Value) -> Value:
    return b.add(op.epilogue, b.add(op.core, *inputs[: op.arity]), *inputs[op.arity :])


@decompose.register
def _prefaced(op: Prefaced, b: Builder, *inputs: Value) -> Value:
    own, others = op.split(inputs)
    return b.add(op.core, b.add(op.prologue, *own), *others)


@decompose.register
def _gated(op: Gated, b: Builder, *inputs: Value) -> Value:
    first, second, operands = op.split(inputs)
    return b.add(op.join, b.add(op.core, *first), b.add(op.core, *second), *operands)


@decompose.register
def _take_rows(op: TakeRows, b: Builder, matrix: Value, rows: Value) -> Value:
    last = b.constant(matrix.shape[0] - 1, rows.dtype)
    return b.gather(matrix, b.map("min", b.map("max", rows, 0), last), 0)


@decompose.register
def _excitation(op: Excitation, b: Builder, x: Value, first: Value, second: Value, *operands: Value) -> Value:
    hidden = b.add(op.hidden, b.matmul(b.reduce(x, "mean", [2], keep_axes=False), first), *operands)
    return b.reshape(b.matmul(hidden, second), op.shape)


@decompose.register
def _pad(op: Pad, b: Builder, x: Value) -> Value:
    fill = b.constant(op.value, x.dtype)
    for axis in reversed(range(x.rank)):
        shapes = [(*x.shape[:axis], side[axis], *x.shape[axis + 1 :]) for side in (op.before, op.after)]
        x = b.concat([b.broadcast(fill, shapes[0]), x, b.broadcast(fill, shapes[1])], axis)
    return x


decompose.register(Attention, attention_in_parts)
decompose.register(Rotate, rotate_in_parts)


@decompose.register
def _conv(op: Conv, b: Builder, x: Value, weights: Value) -> Value | None:
    if op.window.rank == 1:
        flat = b.add(Conv(op.window.along(None, 0), op.groups), b.unsqueeze(x, 2), b.unsqueeze(weights, 2))
        return b.squeeze(flat, 2)
    return _plane_by_plane(op, b, x, weights) if op.window.rank > 2 else None


def _plane_by_plane(op: Conv, b: Builder, x: Value, weights: Value) -> Value:
    """The first sliding axis joins the batch, and its taps join the channels."""
    window, rest = op.window, range(3, x.rank)
    batch, depth = x.shape[0], window.positions(x.shape[2:])[0]
    before, after = ([0, 0, side[0]] + [0] * len(rest) for side in (window.before, window.after))
    x = b.pad(x, before, after)
    starts = range(0, window.span[0], window.dilation[0])
    planes = [b.unsqueeze(b.narrow(x, 2, start, depth, window.stride[0]), 2) for start in starts]
    stacked = b.transpose(b.concat(planes, 2), (0, 3, 1, 2, *(axis + 1 for axis in rest)))
    result = b.add(
        Conv(window.along(*range(1, window.rank)), op.groups),
        b.reshape(stacked, (batch * depth, x.shape[1] * len(planes), *x.shape[3:])),
        b.reshape(weights, (weights.shape[0], weights.shape[1] * len(planes), *weights.shape[3:])),
    )
    return b.transpose(b.reshape(result, (batch, depth, *result.shape[1:])), (0, 2, 1, *rest))


@decompose.register
def _conv_transpose(op: ConvTranspose, b: Builder, x: Value, weights: Value) -> Value:
    """The convolutions of phases multiply the weights by zeros around the image, which only finite weights can bear."""
    if weights.constant and weights.constant.is_finite():
        return by_phases(op, b, x, weights)
    (batch, _, *image), (features, depth, *taps) = x.shape, weights.shape
    turned = b.transpose(weights, (0, *range(2, weights.rank), 1))
    rows = b.reshape(turned, (op.groups, features // op.groups * math.prod(taps), depth))
    products = b.matmul(rows, b.reshape(x, (batch, op.groups, depth, math.prod(image))))
    return overlap_add(b, b.reshape(products, (batch, features, *taps, *image)), op.window, op.size)


@decompose.register
def _pool(op: Pool, b: Builder, x: Value) -> Value | None:
    if x.dtype.kind != "f" and x.dtype.itemsize <= 2:  # float32 holds these exactly
        return b.cast(b.add(op, b.cast(x, F32)), x.dtype)
    if op.window.rank == 2:
        return None
    for axis in range(op.window.rank):  # all three modes are separable
        head, size, tail = x.shape[: 2 + axis], x.shape[2 + axis], x.shape[3 + axis :]
        planes = b.reshape(x, (head[0], math.prod(head[1:]), size, math.prod(tail)))
        pooled = b.add(Pool(op.mode, op.window.along(axis, None), (op.size[axis], math.prod(tail))), planes)
        x = b.reshape(pooled, (*head, op.size[axis], *tail))
    return x


decompose.register(LogSoftmax, log_softmax_in_parts)
decompose.register(Scatter, scatter_directly)
decompose.register(SelectBoxes, select_by_suppression)
decompose.register(Fourier, by_chirps)
decompose.register(ShortTimeFourier, by_frames)


@decompose.register
def _pack_bits(op: PackBits, b: Builder, *inputs: Value) -> Value | None:
    if op.refuses_nan:
        return None
    (batch, features, *image), planes = inputs[0].shape, len(op.outside)
    low, high = (b.reshape(b.transpose(bound, (1, 0)), (features, planes, 1, 1)) for bound in inputs[1:])
    outside = b.constant(np.array(op.outside)[:, None, None])
    places = b.constant(np.arange(features)[:, None, None, None] % WORD_BITS, U32)

    def bit(x: Term, low: Term, high: Term, outside: Term, place: Term) -> Term:
        return (((low <= x) & (x <= high)) ^ outside).cast(U32) << place

    bits = b.map(bit, b.unsqueeze(inputs[0], 2), low, high, outside, places)
    bits = b.pad(bits, [0] * 5, [0, -features % WORD_BITS, 0, 0, 0])
    words = b.reduce(b.reshape(bits, (batch, word_count(features), WORD_BITS, -1)), "sum", [2])
    return b.reshape(words, (batch, -1, *image))


@decompose.register
def _unpack_bits(op: UnpackBits, b: Builder, words: Value) -> Value:
    batch, _, *image = words.shape
    masks = b.constant(1 << np.arange(WORD_BITS, dtype=U32)[:, None, None])
    bits = b.map(lambda word, mask: call("ne", word & mask, 0), b.unsqueeze(words, 2), masks)
    return b.narrow(b.reshape(bits, (batch, -1, *image)), 1, 0, op.features)


@decompose.register
def _binary_conv(op: BinaryConv, b: Builder, words: Value, weights: Value) -> Value:
    """A float convolution, which serves weights that are not constant."""

    def signs(words: Value) -> Value:
        return b.map(lambda bit: where(bit, 1.0, -1.0), b.add(UnpackBits(op.depth), words))

    batch, _, *image = words.shape
    rows = b.reshape(words, (batch * op.groups, -1, op.planes, math.prod(image)))
    x = b.reshape(b.reduce(signs(rows), "sum", [2] * (op.planes > 1)), (batch, -1, *image))
    x = b.pad(x, (0, 0, *op.window.before), (0, 0, *op.window.after), op.pad_value * op.planes)
    return b.add(op.unpadded, x, signs(weights))


@decompose.register
def _binary_conv_to_bits(op: BinaryConvToBits, b: Builder, words: Value, weights: Value, thresholds: Value) -> Value:
    low, high = b.cast(thresholds, F32), b.constant(np.full(thresholds.shape, np.inf, F32))
    return b.add(PackBits((False,) * thresholds.shape[0]), b.add(op.conv, words, weights), low, high)

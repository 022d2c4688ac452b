"""Packs floats into an image of bits, and pools such an image."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dualnet.backend.binary_layer import PACKED, key_ranges
from dualnet.backend.strides import Buffer
from dualnet.ir.expr import F32, I32, I64
from dualnet.ir.graph import Node
from dualnet.ir.layout import WORD_BITS
from dualnet.ops.binary import U32, PackBits, PoolBits, no_sign, word_count
from dualnet.schedule import Task
from dualnet.support.integers import ceil_div, round_up
from dualnet_cpu.codegen.emitter import Emitter
from dualnet_cpu.codegen.native import routine
from dualnet_cpu.codegen.vectors import Vec
from dualnet_cpu.kernels.binary.blocks import Geometry, geometry
from dualnet_cpu.kernels.common.families import family
from dualnet_cpu.kernels.common.launch import CpuKernel, Launch, Machine
from dualnet_cpu.kernels.common.sink import Form, loops, make_sink, runs
from dualnet_cpu.kernels.common.sweep import block_of, sweep

_PIECE = 1024
"""So many pixels of a feature are read at a time."""
_FEATURES_AT_ONCE = 4


class _Packing(NamedTuple):
    ranges: Any
    """See `key_ranges`."""
    features: int
    words: int
    source: Any
    """A sink over the output and the input for `pack_pixels`, and the input for `pack_planes`."""
    output: Any = None
    image_stride: int = 0
    feature_stride: int = 0
    area: int = 0
    pieces: int = 0


def _keys(x: Vec) -> Vec:
    bits = x.view(I32)
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


def _range(e: Emitter, p: Any, plane: int, feature: Vec, lanes: int) -> list[Vec]:
    return [e.load(p.ranges + 4 * ((2 * plane + i) * WORD_BITS * p.words + feature), I32, lanes) for i in (0, 1)]


def _used_bits(e: Emitter, p: Any, word: Vec) -> Vec:
    return ((e.constant(1) << e.min(p.features - word * WORD_BITS, WORD_BITS)) - 1).cast(U32)


class _NanWatch:
    """Makes the routine fail if it has loaded a NaN or a number beyond the limit, for an op that refuses them."""

    def __init__(self, e: Emitter, op: PackBits, lanes: int) -> None:
        self._e, self._wanted, self._limit, self._lanes = e, op.refuses_nan, op.limit, lanes
        self._seen = e.variable(e.constant(0, I32, lanes))

    def watch(self, x: Vec) -> Vec:
        for first in range(0, x.lanes * self._wanted, self._lanes):
            part = x.shuffle(range(first, first + self._lanes))
            refused = part.ne(part) if self._limit is None else ~(part.apply("fabs") <= self._limit)
            self._seen.value |= self._e.select(refused, self._e.constant(-1, I32), 0)
        return x

    def report(self) -> None:
        self._e.status = self._seen.value.fold(operator.or_).ne(0).cast(I64)


@routine
def pack_pixels(e: Emitter, form: Form, op: PackBits) -> None:
    """A vector is the features of one pixel."""
    block, outside, lanes = block_of(e), op.outside, e.target.lanes(F32)
    p, nan = e.read(_Packing, block.arguments), _NanWatch(e, op, lanes)
    for top, _, count in runs(e, form, p.source, block.first_row, block.stop_row - block.first_row):
        for row in e.range(0, count):
            cursor = top.down(row)
            for feature, mask in e.vectors(0, p.features, WORD_BITS):
                keys, word = _keys(nan.watch(cursor.load(1, feature, WORD_BITS, mask))), feature >> 5
                for plane, inverted in enumerate(outside):
                    shift, limit = _range(e, p, plane, feature, WORD_BITS)
                    inside = (keys + shift < limit).view(U32)
                    cursor.store(word * len(outside) + plane, inside ^ _used_bits(e, p, word) if inverted else inside)
    nan.report()


@routine
def pack_planes(e: Emitter, dtype: np.dtype, op: PackBits) -> None:
    """A vector is pixels of one feature, and each lane collects the bits of a word."""
    block, lanes, outside, planes = block_of(e), e.target.lanes(F32), op.outside, len(op.outside)
    p, nan = e.read(_Packing, block.arguments), _NanWatch(e, op, lanes)
    collected = [e.stack(4 * (_PIECE + lanes)) for _ in outside]
    for index in e.range(block.first_row, block.stop_row):
        image, piece = index // p.pieces, index % p.pieces
        first, stop = (e.min((p.area * (piece + i) // p.pieces + lanes - 1) & -lanes, p.area) for i in (0, 1))
        source = p.source + image * p.image_stride + first * dtype.itemsize
        for word in e.range(0, p.words):
            used = e.min(p.features - word * WORD_BITS, WORD_BITS)
            for at in e.range(0, stop - first, lanes):
                for bits in collected:
                    e.store(bits + 4 * at, e.constant(0, U32, lanes))
            for bit in e.range(0, used, _FEATURES_AT_ONCE):
                features = [word * WORD_BITS + bit + i for i in range(_FEATURES_AT_ONCE)]
                lines = [source + e.min(feature, p.features - 1) * p.feature_stride for feature in features]
                ranges = [[_range(e, p, plane, feature, 1) for feature in features] for plane in range(planes)]
                masks = [e.constant(1, U32) << (bit + i).cast(U32) for i in range(_FEATURES_AT_ONCE)]
                for at, mask in e.vectors(0, stop - first, lanes):
                    keys = [_keys(nan.watch(e.load(line + at * dtype.itemsize, dtype, lanes, mask))) for line in lines]
                    for line in lines:
                        e.prefetch(line + at * dtype.itemsize + _FEATURES_AT_ONCE * p.feature_stride)
                    for bits, own in zip(collected, ranges, strict=True):
                        so_far = e.load(bits + 4 * at, U32, lanes)
                        for key, (shift, limit), one in zip(keys, own, masks, strict=True):
                            so_far |= e.select(key + shift < limit, one, 0)
                        e.store(bits + 4 * at, so_far)
            output = p.output + 4 * planes * ((image * p.area + first) * p.words + word)
            for at in e.range(0, stop - first):
                for plane, inverted in enumerate(outside):
                    inside = e.load(collected[plane] + 4 * at, U32)
                    target = output + 4 * (at * p.words * planes + plane)
                    e.store(target, inside ^ _used_bits(e, p, word) if inverted else inside)
    nan.report()


@family(PackBits)
def pack_bits(node: Node, machine: Machine) -> Iterator[CpuKernel]:
    op, (low, high) = node.op, (bound.constant for bound in node.inputs[1:])

    def launches(task: Task) -> list[Launch]:
        assert isinstance(op, PackBits) and low and high
        x, output = task.inputs[0], task.outputs[0]
        (batch, features, *image), size = x.shape, x.dtype.itemsize
        ranges = Buffer("constant", 0, constant=key_ranges(low, high))
        area, cycles = math.prod(image), math.prod(x.shape) / 2
        if x.strides[1] != 1 and x.stride_of((2, 3)) == 1 and area >= machine.target.lanes(F32):
            pieces = max(ceil_div(area, _PIECE), min(ceil_div(machine.threads, batch), area // 16))
            pieces = round_up(pieces, machine.threads) if pieces > machine.threads else pieces
            strides = x.strides[0] * size, x.strides[1] * size
            record = _Packing(ranges, features, word_count(features), x, output, *strides, area, pieces)
            launch = sweep(machine, pack_planes.address(x.dtype, op), record, batch * pieces, 1, cycles)
            return [launch._replace(error=no_sign)]
        sink = make_sink([output, x], None, 0, loops([output, x], (0, 2, 3)), (features, (1, x.strides[1])))
        record = _Packing(ranges, features, word_count(features), sink.words)
        return [
            sweep(machine, pack_pixels.address(sink.form, op), record, sink.rows, 1, cycles)._replace(error=no_sign)
        ]

    if low and high:
        yield CpuKernel(name="binary_pack", writes=[PACKED], launches=launches)


class _Pooling(NamedTuple):
    input: Any
    output: Any
    pixel_bytes: int
    geometry: Geometry


@routine
def pool_lines(e: Emitter, lanes: int) -> None:
    block = block_of(e)
    p = e.read(_Pooling, block.arguments)
    g = e.read(Geometry, p.geometry)

    def cells(first: Vec, window: Vec, dilation: Vec, size: Vec) -> tuple[Vec, Vec, Vec]:
        """The range of a window's cells that are inside the image."""
        start = e.variable(first)
        with e.when(first < 0):
            start.value = (first % dilation + dilation) % dilation
        return start.value, e.min(first + window * dilation, size), dilation

    for line in e.range(block.first_row, block.stop_row):
        image = p.input + line // g.out_height * g.height * g.width * p.pixel_bytes
        rows = cells(line % g.out_height * g.stride_y - g.before_y, g.window_y, g.dilation_y, g.height)
        for column in e.range(0, g.out_width):
            columns = cells(column * g.stride_x - g.before_x, g.window_x, g.dilation_x, g.width)
            for at in e.range(0, p.pixel_bytes, 4 * lanes):
                bits = e.variable(e.constant(0, U32, lanes))
                for y in e.range(*rows):
                    for x in e.range(*columns):
                        bits.value |= e.load(image + (y * g.width + x) * p.pixel_bytes + at, U32, lanes)
                e.store(p.output + (line * g.out_width + column) * p.pixel_bytes + at, bits.value)


@family(PoolBits)
def pool_bits(node: Node, machine: Machine) -> Iterator[CpuKernel]:
    assert isinstance(node.op, PoolBits)
    window, (batch, words, height, _) = node.op.window, node.output.shape

    def launches(task: Task) -> list[Launch]:
        (x,), (output,), lanes = task.inputs, task.outputs, math.gcd(words, machine.target.lanes(U32))
        record = _Pooling(x, output, 4 * words, geometry(window, x, output))
        cycles = node.output.size / lanes * 3 * math.prod(window.size)
        return [sweep(machine, pool_lines.address(lanes), record, batch * height, 1, cycles)]

    yield CpuKernel(name="binary_pool", reads=[PACKED], writes=[PACKED], launches=launches)

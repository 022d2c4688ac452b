"""Fourier transforms by Stockham's method, with a line in each lane: every butterfly is whole vectors, in any radix."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dualnet.backend.spectra import arrangements, passes_of, spectra_of, twiddles
from dualnet.backend.strides import Buffer
from dualnet.ir.expr import compute_dtype
from dualnet.ir.graph import Node
from dualnet.ops.fourier import Fourier, ShortTimeFourier
from dualnet.schedule import Task
from dualnet.support.integers import ceil_div
from dualnet_cpu.codegen.emitter import Emitter
from dualnet_cpu.codegen.native import routine
from dualnet_cpu.codegen.vectors import Vec
from dualnet_cpu.kernels.common.families import family
from dualnet_cpu.kernels.common.launch import CpuKernel, Launch, Machine
from dualnet_cpu.kernels.common.sweep import block_of, sweep

Complex = tuple[Vec, Vec]
_LONGEST_IN_LANES = 1 << 14  # beyond this, a vector of lines no longer fits in any cache


class _Lines(NamedTuple):
    """Strides are bytes."""

    address: Any
    outer: Any
    step: Any
    inner: Any
    part: Any


class _Transform(NamedTuple):
    x: Any
    y: Any
    window: Any
    twiddles: Any
    radices: Any
    passes: int
    lines: int
    inner_count: int
    length: Any
    bins: int
    inverse: int


def _times(e: Emitter, a: Complex, b: Complex) -> Complex:
    return e.fma(a[0], b[0], -(a[1] * b[1])), e.fma(a[0], b[1], a[1] * b[0])


def _sum_and_difference(a: Complex, b: Complex) -> list[Complex]:
    return [(a[0] + b[0], a[1] + b[1]), (a[0] - b[0], a[1] - b[1])]


def _butterfly(x: list[Complex]) -> list[Complex]:
    """The forward transform of two or four numbers."""
    if len(x) == 2:
        return _sum_and_difference(*x)
    even, odd = _sum_and_difference(x[0], x[2]), _sum_and_difference(x[1], x[3])
    (first, third), (second, fourth) = map(_sum_and_difference, even, (odd[0], (odd[1][1], -odd[1][0])))
    return [first, second, third, fourth]


class _Passes:
    """Two arrays of complex vectors in scratch space, between which the passes go back and forth."""

    def __init__(self, e: Emitter, t: _Transform, scratch: Vec, dtype: np.dtype, lanes: int) -> None:
        self._e, self._t, self._dtype, self._lanes = e, t, dtype, lanes
        self.half = lanes * dtype.itemsize
        self.source, self._target = e.variable(scratch), e.variable(scratch + t.length * (2 * self.half))

    def load(self, index: Vec) -> Complex:
        at = self.source.value + index * (2 * self.half)
        return self._e.load(at, self._dtype, self._lanes), self._e.load(at + self.half, self._dtype, self._lanes)

    def _store(self, index: Vec, value: Complex) -> None:
        for part in (0, 1):
            self._e.store(self._target.value + index * (2 * self.half) + part * self.half, value[part])

    def _twiddle(self, index: Vec) -> Complex:
        at, size = self._t.twiddles + index * (2 * self._dtype.itemsize), self._dtype.itemsize
        return self._e.load(at, self._dtype), self._e.load(at + size, self._dtype)

    def run(self) -> None:
        """Each pass joins `radix` transforms of length `done` into one."""
        e, done = self._e, self._e.variable(1)
        for number in e.range(0, self._t.passes):
            radix = e.parameter(self._t.radices, number)
            for known in (2, 4):
                with e.when(radix.eq(known)):
                    self._by_butterflies(known, done.value)
            with e.when((radix & 1).eq(1)):
                self._by_sums(radix, done.value)
            done.value *= radix
            self.source.value, self._target.value = self._target.value, self.source.value

    def _by_butterflies(self, radix: int, done: Vec) -> None:
        e, apart = self._e, self._t.length // radix
        turn = apart // done
        for first in e.range(0, apart, done):
            for k in e.range(0, done):
                terms = [self.load(first + k + apart * r) for r in range(radix)]
                terms[1:] = [_times(e, terms[r], self._twiddle(k * turn * r)) for r in range(1, radix)]
                for q, result in enumerate(_butterfly(terms)):
                    self._store(first * radix + k + done * q, result)

    def _by_sums(self, radix: Vec, done: Vec) -> None:
        e, length = self._e, self._t.length
        apart = length // radix
        turn = apart // done
        for first in e.range(0, apart, done):
            for q in e.range(0, radix):
                for k in e.range(0, done):
                    total, angle = [e.variable(part) for part in self.load(first + k)], e.variable(0)
                    for r in e.range(1, radix):
                        turned = angle.value + (k + done * q) * turn
                        angle.value = e.select(turned < length, turned, turned - length)
                        term = _times(e, self.load(first + k + apart * r), self._twiddle(angle.value))
                        for part, value in zip(total, term, strict=True):
                            part.value += value
                    self._store(first * radix + k + done * q, (total[0].value, total[1].value))


@routine
def transform_lines(e: Emitter, types: tuple[np.dtype, np.dtype, np.dtype | None], parts: int, lanes: int) -> None:
    """The inverse is the forward transform with the real and imaginary parts exchanged, on the way in and out."""
    block, (dtype, result_type, window_type) = block_of(e), types
    t, computed = e.read(_Transform, block.arguments), compute_dtype(dtype)
    x, y = e.read(_Lines, t.x), e.read(_Lines, t.y)
    passes = _Passes(e, t, block.scratch, computed, lanes)
    offsets, pitch = [t.inverse * passes.half, (1 - t.inverse) * passes.half], 2 * passes.half
    scale = e.select(t.inverse.ne(0), 1 / t.length.cast(computed), 1)

    def each_line(tensor: _Lines, group: Vec) -> Iterator[tuple[Vec, Vec]]:
        """Where each lane's line is in the tensor, and in the scratch space."""
        for line in e.range(group * lanes, e.min((group + 1) * lanes, t.lines)):
            start = tensor.address + line // t.inner_count * tensor.outer + line % t.inner_count * tensor.inner
            yield start, passes.source.value + line % lanes * computed.itemsize

    for group in e.range(block.first_row, block.stop_row):
        with e.when(((group + 1) * lanes > t.lines) | e.constant(parts).eq(1)):
            for index in e.range(0, t.length):
                e.store(passes.source.value + index * pitch, e.constant(0, computed, 2 * lanes))
        for start, lane in each_line(x, group):
            for index in e.range(0, t.length):
                for part in range(parts):
                    value = e.load(start + index * x.step + x.part * part, dtype)
                    if window_type is not None:
                        value *= e.load(t.window + index * window_type.itemsize, window_type).cast(computed)
                    e.store(lane + index * pitch + offsets[part], value)
        passes.run()
        if parts == 1:  # a rounding error in these imaginary parts would turn a phase of pi into -pi
            for real_bin in (0, e.select((t.length & 1).eq(0), t.length >> 1, 0)):
                e.store(passes.source.value + real_bin * pitch + offsets[1], e.constant(0, computed, lanes))
        for start, lane in each_line(y, group):
            for index in e.range(0, t.bins):
                for part in (0, 1):
                    value = e.load(lane + index * pitch + offsets[part], computed) * scale
                    e.store(start + index * y.step + y.part * part, value, result_type)


@family(Fourier, ShortTimeFourier)
def fourier(node: Node, machine: Machine) -> Iterator[CpuKernel]:
    if (radices := passes_of(node, largest_product=0)) is not None:
        reads, writes = arrangements(node)
        yield CpuKernel(name="fourier", reads=reads, writes=writes, launches=partial(_launches, machine, radices))


def _launches(machine: Machine, radices: list[int], task: Task) -> list[Launch]:
    s = spectra_of(task)
    (outer, length, inner, parts), bins = s.x.shape, s.y.shape[1]
    computed, lines = compute_dtype(s.x.dtype), outer * inner
    lanes = machine.target.lanes(computed) if lines > 1 and length <= _LONGEST_IN_LANES else 1
    x, y = (_Lines(view, *(stride * view.dtype.itemsize for stride in view.strides)) for view in (s.x, s.y))
    table = Buffer("constant", 2 * length * computed.itemsize, constant=twiddles(length, computed))
    record = _Transform(x, y, s.window, table, radices, len(radices), lines, inner, length, bins, int(s.inverse))
    address = transform_lines.address((s.x.dtype, s.y.dtype, s.window and s.window.dtype), parts, lanes)
    groups, scratch = ceil_div(lines, lanes), 4 * length * lanes * computed.itemsize
    return [sweep(machine, address, record, groups, 1, groups * length * (4 * lanes + 2 * sum(radices)), scratch)]

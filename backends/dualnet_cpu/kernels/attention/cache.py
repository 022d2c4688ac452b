"""Rows on their way into attention: queries and new keys are turned, and the past and the new rows fill the cache."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from dualnet.backend.strides import View
from dualnet.ir.expr import F32
from dualnet.ops.attention import Attention, Operands, outside_the_cache
from dualnet.schedule import Task
from dualnet.support.integers import ceil_div
from dualnet_cpu.codegen.emitter import Emitter
from dualnet_cpu.codegen.native import outer_loop, routine
from dualnet_cpu.codegen.primitives import call, clear, inlined, read
from dualnet_cpu.codegen.vectors import Word
from dualnet_cpu.kernels.attention.problem import Problem, Tensor, at, described, operands_of, span
from dualnet_cpu.kernels.common.launch import Launch, Machine, job_count

_CHUNK = 64


class Mover(NamedTuple):
    """A tensor, and the routine that copies its rows and perhaps turns them."""

    routine: int
    source: Any
    cos: Any
    sin: Any
    columns: int
    pairs: int


class _Rows(NamedTuple):
    source: Word
    target: Word
    target_stride: Word
    cos: Word
    sin: Word
    count: Word


class _Side(NamedTuple):
    """Keys or values."""

    present: Any
    past: Any
    new: Any
    row_bytes: int


class Cache(NamedTuple):
    keys: Any
    values: Any
    past: int
    new: int


class _Filling(NamedTuple):
    problem: Any
    cache: Any
    chunks: int
    units: int
    jobs: int


@routine
def move_rows(e: Emitter, source_dtype: np.dtype, target_dtype: np.dtype, angle_dtype: np.dtype, pairing: str) -> None:
    address, *words = e.arguments(1 + len(_Rows._fields))
    mover, rows, lanes = e.read(Mover, address), _Rows(*words), e.target.lanes(F32)
    source, cos, sin = (e.read(Tensor, record) for record in (mover.source, mover.cos, mover.sin))
    size, target_size = source_dtype.itemsize, target_dtype.itemsize
    step, apart = (1, mover.pairs) if pairing == "halves" else (2, 1)
    gaps = [None if step == 1 else e.constant(step * each) for each in (size, target_size)]
    for row in e.range(0, rows.count):
        start, target = rows.source + row * source.row, rows.target + row * rows.target_stride
        for pair, inside in e.vectors(0, mover.pairs, lanes) if pairing else ():
            columns = [pair * step, pair * step + apart]
            first, second = (e.load(start + c * size, source_dtype, lanes, inside, gaps[0]) for c in columns)
            for member, (own, other) in enumerate(((first, -second), (second, first))):
                tables = (rows.cos + member * cos.head + row * cos.row, rows.sin + member * sin.head + row * sin.row)
                c, s = (e.load(table + pair * angle_dtype.itemsize, angle_dtype, lanes, inside) for table in tables)
                e.store(target + columns[member] * target_size, e.fma(own, c, other * s), target_dtype, inside, gaps[1])
        for column, inside in e.vectors(2 * mover.pairs, mover.columns, lanes):
            copied = e.load(start + column * size, source_dtype, lanes, inside)
            e.store(target + column * target_size, copied, target_dtype, inside)


@inlined
def move(mover: int, batch: int, head: int, row: int, count: int, target: int, target_stride: int) -> int:
    m = read(Mover, mover)
    cos, sin = at(read(Tensor, m.cos), batch, 0, row), at(read(Tensor, m.sin), batch, 0, row)
    source = at(read(Tensor, m.source), batch, head, row)
    return call(m.routine, mover, _Rows(source, target, target_stride, cos, sin, count))


@inlined
def _fill_side(side: _Side, batch: int, group: int, start: int, stop: int, place: int, end: int) -> None:
    present = read(Tensor, side.present)
    if start < place and read(Tensor, read(Mover, side.past).source).address != present.address:  # else it is there
        move(side.past, batch, group, start, min(stop, place) - start, at(present, batch, group, start), present.row)
    first = max(start, place)
    if first < min(stop, end):
        move(
            side.new, batch, group, first - place, min(stop, end) - first, at(present, batch, group, first), present.row
        )
    for row in range(max(start, end), stop):
        clear(at(present, batch, group, row), side.row_bytes)


@inlined
def fill(p: Problem, cache: Cache, batch: int, group: int, start: int, stop: int) -> int:
    """Some rows of one group's cache. Returns 1 if the new rows have no place in it."""
    place = span(p, batch)[0] if read(Tensor, p.spans).address else cache.past
    if not 0 <= place <= p.length - cache.new:
        return 1
    _fill_side(read(_Side, cache.keys), batch, group, start, stop, place, place + cache.new)
    _fill_side(read(_Side, cache.values), batch, group, start, stop, place, place + cache.new)
    return 0


@outer_loop
def fill_job(arguments: int, job: int, scratch: int) -> int:
    f = read(_Filling, arguments)
    p, cache = read(Problem, f.problem), read(Cache, f.cache)
    for unit in range(f.units * job // f.jobs, f.units * (job + 1) // f.jobs):
        matrix, start = unit // f.chunks, unit % f.chunks * _CHUNK
        if fill(p, cache, matrix // p.groups, matrix % p.groups, start, min(start + _CHUNK, p.length)):
            return 1
    return 0


def mover_of(source: View, dtype: np.dtype, pairing: str = "", x: Operands[View] | None = None) -> Mover:
    """To rows of this type. With a pairing, they are turned by the angles of `x`."""
    cos, sin = (x.cos, x.sin) if x and pairing else (None, None)
    address = move_rows.address(source.dtype, dtype, cos.dtype if cos else F32, pairing)
    return Mover(
        address, described(source), described(cos), described(sin), source.shape[3], cos.shape[3] if cos else 0
    )


def cache_of(op: Attention, task: Task) -> Cache:
    x = operands_of(op, task)

    def side(present: View, past: View | None, new: View, pairing: str) -> _Side:
        movers = past and mover_of(past, present.dtype), mover_of(new, present.dtype, pairing, x)
        return _Side(described(present), *movers, present.shape[3] * present.dtype.itemsize)

    keys, values = task.outputs[1:]
    sides = side(keys, x.past_keys, x.keys, op.pairing), side(values, x.past_values, x.values, "")
    return Cache(*sides, past=x.past_keys.shape[2] if x.past_keys else 0, new=x.values.shape[2])


def fill_launch(machine: Machine, op: Attention, task: Task, problem: Problem) -> Launch:
    chunks = ceil_div(problem.length, _CHUNK)
    units = task.outputs[0].shape[0] * problem.groups * chunks
    jobs = job_count(machine, units * _CHUNK * (problem.depth + problem.width) // 2, units)
    return Launch(fill_job, _Filling(problem, cache_of(op, task), chunks, units, jobs), jobs, error=outside_the_cache)

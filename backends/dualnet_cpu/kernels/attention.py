"""Attention for one head and a block of queries at a time, so that the scores never leave the cache."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dualnet.backend.strides import Arrangement, View
from dualnet.ir.expr import F16, F32, compute_dtype
from dualnet.ir.graph import Node
from dualnet.ops.elementwise import unfuse
from dualnet.ops.matmul import Attention
from dualnet.schedule import Task
from dualnet.support.integers import ceil_div, round_up
from dualnet_cpu.codegen.emitter import Emitter
from dualnet_cpu.codegen.functions import exp_of_negative
from dualnet_cpu.codegen.native import outer_loop, routine
from dualnet_cpu.codegen.primitives import call, copy, load, read, store
from dualnet_cpu.host.allocation import CACHE_LINE
from dualnet_cpu.kernels.common.families import family
from dualnet_cpu.kernels.common.launch import MAX_JOBS, CpuKernel, Launch, Machine, job_count
from dualnet_cpu.kernels.common.sink import private_sink, sink_of
from dualnet_cpu.kernels.common.strips import Factors, Panel, Place, Tile, pack_panel, ranked_tiles, strip
from dualnet_cpu.kernels.common.widening import widen_rows

_BLOCK_ROWS = 48
_TYPICAL_KEYS = 384  # stands in for the length, so that the tile does not change with it


class _Tensor(NamedTuple):
    """Strides are bytes."""

    address: Any
    batch: int
    head: int
    row: int
    column: int


class _Attention(NamedTuple):
    queries: Any
    keys: Any
    values: Any
    mask: Any
    sink: Any
    score_sink: Any
    query_rows: Any
    score_rows: Any
    widen_queries: int
    pack_keys: int
    pack_values: int
    score: int
    softmax: int
    mix: int
    mix_tail: int
    scale: Any
    heads: int
    height: int
    depth: int
    length: int
    width: int
    key_panel: int
    value_panel: int
    block_rows: int
    blocks: int
    jobs: int
    values_at: int
    scores_at: int
    queries_at: int
    score_stride: int


@routine
def softmax_rows(e: Emitter, mask_dtype: np.dtype | None, zero_masked_rows: bool) -> None:
    """In place, on rows that are padded to whole vectors."""
    scores, stride, rows, length, scale_bits, mask, mask_row, mask_column = e.arguments(8)
    lanes, scale = e.target.lanes(F32), scale_bits.view(F32).lane(0)
    for row in e.range(0, rows):
        start, top = scores + row * stride, e.variable(e.constant(-math.inf, F32, lanes))
        for adjacent in e.either(mask_column.ne(0)) if mask_dtype is not None else (True,):
            for column, inside in e.vectors(0, length, lanes):
                logits = e.load(start + column * 4, F32, lanes) * scale
                if mask_dtype is not None:
                    at = mask + row * mask_row + column * mask_column
                    logits += (e.load(at, mask_dtype, lanes, inside) if adjacent else e.load(at, mask_dtype)).cast(F32)
                logits = logits if inside is None else e.select(inside, logits, -math.inf)
                e.store(start + column * 4, logits)
                top.value = e.max(top.value, logits)
        highest, total = top.value.fold(e.max), e.variable(e.constant(0, F32, lanes))
        for column in e.range(0, length, lanes):
            powers = exp_of_negative(e.load(start + column * 4, F32, lanes) - highest)
            e.store(start + column * 4, powers)
            total.value += powers
        share = 1 / total.value.fold(operator.add)
        for column in e.range(0, length, lanes):
            weights = e.load(start + column * 4, F32, lanes) * share
            e.store(start + column * 4, e.select(share.eq(share), weights, 0) if zero_masked_rows else weights)


@outer_loop
def attention_job(arguments: int, job: int, scratch: int) -> int:
    a = read(_Attention, arguments)
    q, k, v, mask = read(_Tensor, a.queries), read(_Tensor, a.keys), read(_Tensor, a.values), read(_Tensor, a.mask)
    keys, values, scores = scratch + CACHE_LINE, scratch + a.values_at, scratch + a.scores_at
    per_head = (a.height + a.block_rows - 1) // a.block_rows
    for block in range(a.blocks * job // a.jobs, a.blocks * (job + 1) // a.jobs):
        matrix, row = block // per_head, block % per_head * a.block_rows
        batch, head, rows = matrix // a.heads, matrix % a.heads, min(a.block_rows, a.height - row)
        is_new = load(scratch) != matrix + 1
        store(scratch, matrix + 1)
        queries, query_rows = q.address + batch * q.batch + head * q.head + row * q.row, a.query_rows
        if a.widen_queries:
            halves, query_rows, queries = queries, scratch + a.queries_at, scratch + a.queries_at + 8 * a.block_rows
            copy(query_rows, a.query_rows, 8 * rows)
            call(a.widen_queries, queries, halves, query_rows, rows, a.depth)
        for column in range(0, a.length, a.key_panel):
            panel, source = keys + 4 * column * a.depth, k.address + batch * k.batch + head * k.head + column * k.column
            if is_new:
                call(a.pack_keys, panel, source, a.depth, min(a.key_panel, a.length - column), k.row, k.column)
            left = Factors(queries, next=queries, row_offsets=query_rows, term_offsets=0, depth=a.depth)
            place = Place(a.score_sink, shift=scores, first_row=0, rows=rows, column=column, columns=a.key_panel)
            call(a.score, left, Panel(panel, ahead=panel, ahead_bytes=0), place)
        masks = mask.address + batch * mask.batch + head * mask.head + row * mask.row
        call(a.softmax, scores, a.score_stride, rows, a.length, a.scale, masks, mask.row, mask.column)
        for column in range(0, a.width, a.value_panel):
            panel, columns = values + 4 * column * a.length, min(a.value_panel, a.width - column)
            if is_new:
                source = v.address + batch * v.batch + head * v.head + column * v.column
                call(a.pack_values, panel, source, a.length, columns, v.row, v.column)
            mix, first = a.mix if columns == a.value_panel else a.mix_tail, matrix * a.height + row
            left = Factors(scores, next=scores, row_offsets=a.score_rows, term_offsets=0, depth=a.length)
            place = Place(a.sink, shift=0, first_row=first, rows=rows, column=column, columns=columns)
            call(mix, left, Panel(panel, ahead=panel, ahead_bytes=0), place)
    return 0


@family(Attention, fuses=True)
def attention(node: Node, machine: Machine) -> Iterator[CpuKernel]:
    op, (queries, keys, values, *mask), _, _ = unfuse(node)
    assert isinstance(op, Attention)
    if all(compute_dtype(x.dtype) == F32 for x in (queries, keys, values)):
        rows_adjacent = Arrangement(((0,), (2,), (1,), (3,)))  # heads lie side by side, as the next layer reads them
        masks = [Arrangement(tuple((axis,) for axis in range(x.rank))) if x.rank else None for x in mask]
        tiles = (
            ranked_tiles(machine, F32, _TYPICAL_KEYS)[0],
            ranked_tiles(machine, F32, values.shape[3], narrow_tail=False)[0],
        )
        reads, launches = [rows_adjacent, None, None, *masks], partial(_launches, machine, op, *tiles)
        yield CpuKernel(name="attention", reads=reads, writes=[rows_adjacent], launches=launches)


def _described(view: View) -> _Tensor:
    return _Tensor(view, *(stride * view.dtype.itemsize for stride in view.strides))


def _launches(machine: Machine, op: Attention, key_tile: Tile, value_tile: Tile, task: Task) -> list[Launch]:
    queries, keys, values, *mask = task.inputs[: len(unfuse(task.node)[1])]
    (batch, heads, height, depth), (length, width) = queries.shape, values.shape[2:]
    padded = round_up(length, key_tile.width)
    score_stride = 4 * padded + CACHE_LINE
    block_rows = round_up(ceil_div(height, ceil_div(height, _BLOCK_ROWS)), key_tile.rows)
    blocks = batch * heads * ceil_div(height, block_rows)
    cycles = batch * heads * height * length * (depth + width + 30) / (2 * key_tile.lanes)
    jobs = job_count(machine, cycles, min(blocks, MAX_JOBS))
    values_at = round_up(CACHE_LINE + 4 * padded * depth, CACHE_LINE)
    scores_at = round_up(values_at + 4 * length * round_up(width, value_tile.width), CACHE_LINE)
    sink, score_sink = sink_of(task, (0, 1, 2), 3), private_sink(F32, score_stride)
    ragged, queries_at = width % value_tile.width, scores_at + block_rows * score_stride
    record = _Attention(
        queries=_described(queries),
        keys=_described(keys),
        values=_described(values),
        mask=_described(mask[0].broadcast((batch, heads, height, length))) if mask else _Tensor(0, 0, 0, 0, 0),
        sink=sink.words,
        score_sink=score_sink.words,
        query_rows=np.arange(block_rows, dtype=np.int64) * _described(queries).row,
        score_rows=np.arange(block_rows, dtype=np.int64) * score_stride,
        widen_queries=widen_rows.address() if queries.dtype == F16 else 0,
        pack_keys=pack_panel.address(keys.dtype, key_tile),
        pack_values=pack_panel.address(values.dtype, value_tile),
        score=strip.address(F32, key_tile, True, 0, score_sink.form),
        softmax=softmax_rows.address(mask[0].dtype if mask else None, op.zero_masked_rows),
        mix=strip.address(F32, value_tile, True, 0, sink.form),
        mix_tail=strip.address(F32, value_tile, True, value_tile.vectors, sink.form) if ragged else 0,
        scale=np.float32(op.scale),
        heads=heads,
        height=height,
        depth=depth,
        length=length,
        width=width,
        key_panel=key_tile.width,
        value_panel=value_tile.width,
        block_rows=block_rows,
        blocks=blocks,
        jobs=jobs,
        values_at=values_at,
        scores_at=scores_at,
        queries_at=queries_at,
        score_stride=score_stride,
    )
    return [Launch(attention_job, record, jobs, queries_at + (queries.dtype == F16) * block_rows * (8 + 4 * depth))]

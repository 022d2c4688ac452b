"""The launches for a few queries, as in a decoder's step: one, or for a long cache two."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

from dualnet.ir.expr import F32
from dualnet.ir.graph import Value
from dualnet.ir.sizes import is_free, typical
from dualnet.ops.attention import Attention, Operands
from dualnet.schedule import Task
from dualnet.support.integers import ceil_div, round_up
from dualnet_opencl.codegen.launch import Launch
from dualnet_opencl.codegen.tensors import Result, temporary
from dualnet_opencl.device.target import Target
from dualnet_opencl.kernels.attention.arguments import BY_ROWS, Offer, Problem

_MOST_ROWS, _MOST_HEADS = 4, 4
_PART, _LONGEST_WHOLE = 256, 512
"""Keys. Up to there, a second launch would cost more than spreading them over the device gains."""


def variants(op: Attention, x: Operands[Value], target: Target) -> Iterator[Offer]:
    (_, heads, rows, depth), (_, groups, new, width) = x.queries.shape, x.values.shape
    if is_free(rows) or rows > _MOST_ROWS or (op.cache and new > _MOST_ROWS):
        return
    items = min(64 if target.type == "cpu" else 256, target.max_group)
    at_once = ceil_div(heads // groups, ceil_div(heads // groups, _MOST_HEADS))
    local_bytes = 4 * (at_once * (depth + 8 + 7 * items) + _MOST_ROWS * (depth + width + 12))
    if width > 4 * items or local_bytes > target.local_bytes:
        return
    long = op.key_count(new, x.past_keys.shape[2] if x.past_keys else 0) > _LONGEST_WHOLE
    has_unit_for_each = typical(x.queries.size // depth) <= target.compute_units
    for split in (long, not long):
        heads_at_once = 1 if has_unit_for_each and not split else at_once
        yield "attention_few" + "_split" * split, partial(_emit, items, heads_at_once, split)


def _emit(items: int, at_once: int, split: bool, task: Task, target: Target) -> Iterator[Launch]:
    p = Problem.of(task)
    (batch, heads, rows, _), (_, groups, count, width) = p.x.queries.shape, p.values.shape
    parts, tiles = ceil_div(count, _PART) if split else 1, ceil_div(heads // groups, at_once)
    attending = batch * parts * groups * rows * tiles
    launch = p.launch("attention_few", target, weighs=True)
    filling = p.add_inputs(launch)
    launch.define(HEADS=at_once, MOST_FRESH=_MOST_ROWS, SPLIT=split)
    launch.sizes(attending=attending, group_size=heads // groups, part_length=_PART if split else count)
    launch.sizes(stored=p.x.past_keys.shape[2] if p.x.past_keys else count)
    launch.divisors(tiles=tiles, parts=parts)
    launch.over_groups(attending + filling, items)
    if not split:
        launch.result(Result.of(task), BY_ROWS, 4)
        yield launch
        return
    results = math.prod(p.x.queries.shape[:3])
    summaries = temporary((results, parts, 4 + round_up(width, 4)), F32)
    launch.write("summaries", summaries, BY_ROWS[:3], 4)
    yield launch

    merge = p.launch("attention_merge", target)
    merge.read("summaries", summaries, BY_ROWS[:3], 4)
    merge.result(Result.of(task), BY_ROWS, 4)
    merge.sizes(parts=parts)
    merge.divisors(columns=ceil_div(width, 4), queries_each=rows, heads=heads)
    yield merge.over(results * ceil_div(width, 4))

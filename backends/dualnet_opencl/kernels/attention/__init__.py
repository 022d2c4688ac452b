"""Attention with a running softmax, whose scores never reach memory. It may use `codegen`, but no other family."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from dualnet.backend import Refusal
from dualnet.backend.strides import Arrangement
from dualnet.ir.expr import F16, F64
from dualnet.ir.graph import Node
from dualnet.ops.elementwise import unfuse
from dualnet.ops.matmul import Attention
from dualnet.schedule import Task
from dualnet.support.integers import ceil_div, round_up
from dualnet_opencl.codegen.launch import Launch, moves_as_vectors
from dualnet_opencl.codegen.tensors import Result
from dualnet_opencl.device.target import Target
from dualnet_opencl.kernels.registry import Variant, family

_BY_ROWS = ((0,), (1,), (2,), (3,))
_KEYS = ((0,), (1,), (3,), (2,))
_MAX_REGISTERS = 192
"""The portable kernel keeps a query and its result in registers."""
_MAX_MMA_SIZE = 128
_KEYS_AT_ONCE = 8
_GROUPS = ((32, 4), (32, 2), (16, 2))
"""A work-group's queries, and the work-items that share each."""
_MMA_GROUPS = ((4, 32), (7, 64))
"""Warps, and the keys in local memory at a time. Only the first leaves room for wide heads."""
_READS = [Arrangement(groups) for groups in (_BY_ROWS, _KEYS, _BY_ROWS)]


@family(Attention, fuses=True)
def offer(node: Node, target: Target) -> Iterator[Variant]:
    inputs = unfuse(node)[1]
    depth, width = inputs[0].shape[3], inputs[2].shape[3]
    if target.tensor_cores and all(x.dtype == F16 for x in inputs[:3]) and max(depth, width) <= _MAX_MMA_SIZE:
        for warps, block in _MMA_GROUPS if max(depth, width) <= 64 else _MMA_GROUPS[:1]:
            emit = partial(_on_tensor_cores, warps, block)
            yield Variant(name=f"attention_mma_{16 * warps}x{block}", reads=_READS, emit=emit)
    if depth + width > _MAX_REGISTERS or any(x.dtype == F64 for x in inputs):
        raise Refusal("its heads are too wide for registers, or hold float64")
    for queries, shares in _GROUPS[::-1] if target.type == "cpu" else _GROUPS:
        local_bytes = 4 * (_KEYS_AT_ONCE * shares * (depth + width + 6) + queries * (width + 8))
        if queries * shares <= target.max_group and local_bytes <= target.local_bytes:
            yield Variant(name=f"attention_{queries}x{shares}", reads=_READS, emit=partial(_portable, queries, shares))


def _portable(queries: int, shares: int, task: Task, target: Target) -> Iterator[Launch]:
    launch = _launch("attention", task, target, queries, queries * shares, 4)
    launch.define(SHARES=shares, AT_ONCE=_KEYS_AT_ONCE)
    yield launch


def _on_tensor_cores(warps: int, block: int, task: Task, target: Target) -> Iterator[Launch]:
    launch = _launch("attention_mma", task, target, 16 * warps, 32 * warps, 8)
    queries, keys, values = task.inputs[:3]
    aligned = all(moves_as_vectors(*pair, 8) for pair in ((queries, _BY_ROWS), (keys, _KEYS), (values, _BY_ROWS)))
    launch.define(ALIGNED=aligned, BLOCK=block)
    yield launch


def _launch(name: str, task: Task, target: Target, tile: int, threads: int, lanes: int) -> Launch:
    op, inputs, _, _ = unfuse(task.node)
    assert isinstance(op, Attention)
    queries, keys, values, *mask = task.inputs[: len(inputs)]
    (batch, heads, rows, depth), (count, width) = queries.shape, values.shape[2:]
    step = 16 if lanes == 8 else lanes
    launch = Launch(name, target)
    launch.define(QUERIES=tile, DEPTH=round_up(depth, step), WIDTH=round_up(width, step), MASKED=bool(mask))
    launch.read("queries", queries, _BY_ROWS, lanes)
    launch.read("keys", keys, _KEYS, lanes)
    launch.read("values", values, _BY_ROWS, lanes)
    if mask:
        launch.read("mask", mask[0].broadcast((batch, heads, rows, count)), _BY_ROWS)
    launch.result(Result.of(task), _BY_ROWS, 4)
    launch.sizes(rows=rows, count=count, depth=depth, width=width)
    launch.sizes(scale=float(op.scale), zero_masked_rows=op.zero_masked_rows)
    launch.divisors(tiles=ceil_div(rows, tile), heads=heads)
    return launch.over_groups(batch * heads * ceil_div(rows, tile), threads)

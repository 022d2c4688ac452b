"""Ops along one axis, with a team (`team.cl`) for each line. It may use `codegen`, but no other family."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from dualnet.backend import Refusal
from dualnet.backend.strides import View
from dualnet.ir.expr import F64, I32, compute_dtype
from dualnet.ir.graph import Node
from dualnet.ir.sizes import deferred, is_free, largest, smallest, typical
from dualnet.ops.elementwise import unfuse
from dualnet.ops.reduction import ArgReduce, AxisOp, Normalize, Reduce, Softmax
from dualnet.schedule import Task
from dualnet.support.integers import ceil_div, round_up
from dualnet_opencl.codegen.expressions import c_type, extreme
from dualnet_opencl.codegen.launch import Launch
from dualnet_opencl.codegen.tensors import Result, temporary, walking_order
from dualnet_opencl.device.target import Target
from dualnet_opencl.kernels.registry import Variant, family

_COMBINATIONS = {"sum": "a + b", "mean": "a + b", "prod": "a * b", "max": "GREATEST(a, b)", "min": "LEAST(a, b)"}
_MAX_SHARE = 256
"""The most steps that a work-item takes along a line, if its team can grow."""
_MIN_PART = 256
_MAX_PARTS = 256
_MAX_WARP_LINE = 2048


def _whole_or_split(
    name: str, emit: Callable[[int, Task, Target], Iterator[Launch]], node: Node, target: Target
) -> Iterator[Variant]:
    """Lines that are few and long are cut into parts, at the price of a second launch."""
    op, (x,), _, _ = unfuse(node)
    assert isinstance(op, AxisOp)
    length = x.shape[op.axis]
    parts = _parts(length, x.size, target.busy_items)
    variants = [Variant(name=name, emit=partial(emit, 1))]
    if typical(parts) > 1:
        split = Variant(name=f"{name}_split", emit=partial(emit, largest(parts, 2)))
        variants.insert(0 if typical(length) >= 8 * _MIN_PART else 1, split)
    yield from variants


@deferred
def _parts(length: int, size: int, busy_items: int) -> int:
    return min(length // _MIN_PART, _MAX_PARTS, busy_items * length // (8 * size))


@family(Reduce, fuses=True)
def offer_reduce(node: Node, target: Target) -> Iterator[Variant]:
    op, (x,), _, _ = unfuse(node)
    assert isinstance(op, Reduce)
    if op.mode == "mean" and x.dtype.kind != "f" and not target.doubles:
        raise Refusal("the mean of integers needs float64, which the device lacks")
    return _whole_or_split("reduce", _reduce, node, target)


def _reduce(parts: int, task: Task, target: Target) -> Iterator[Launch]:
    op, x = unfuse(task.node)[0], task.inputs[0]
    assert isinstance(op, Reduce)
    total, picks = compute_dtype(x.dtype), op.mode in ("max", "min")
    if x.dtype.kind != "f" and not picks:
        total = F64 if op.mode == "mean" else np.dtype(np.uint64)  # where it wraps
    start = extreme(x.dtype, op.mode == "min") if picks else str(int(op.mode == "prod"))
    groups, lines, length = _lines(x, op.axis)

    def stage(source: View, axis: int, parts: int, is_last: bool) -> Launch:
        launch = _along_lines("reduce", source, axis, parts, 1, target)
        launch.computes_in(total)
        launch.define(COMBINATION=_COMBINATIONS[op.mode], START=start, MEAN=is_last and op.mode == "mean")
        launch.define(stored=c_type(x.dtype if is_last else total))
        launch.sizes(terms=length)
        return launch

    source, axis = x, op.axis
    if parts > 1:
        source, axis = temporary((lines, _cut(length, parts)[0]), total), 1
        first = stage(x, op.axis, parts, is_last=False)
        first.result(Result(source), [(0,), (1,)])
        yield first
    last = stage(source, axis, 1, is_last=True)
    last.result(Result.of(task), groups)
    yield last


@family(ArgReduce)
def offer_arg_reduce(node: Node, target: Target) -> Iterator[Variant]:
    return _whole_or_split("arg_reduce", _arg_reduce, node, target)


def _arg_reduce(parts: int, task: Task, target: Target) -> Iterator[Launch]:
    op, (x,) = task.node.op, task.inputs
    assert isinstance(op, ArgReduce)
    groups, lines, length = _lines(x, op.axis)
    computed = I32 if x.dtype.kind != "f" and x.dtype.itemsize < 4 else compute_dtype(x.dtype)

    def stage(phase: str, source: View, axis: int, parts: int) -> Launch:
        launch = _along_lines("arg_reduce", source, axis, parts, 1, target)
        launch.computes_in(computed)
        launch.define(PHASE=phase, BEYOND=">" if op.mode == "max" else "<")
        return launch

    if parts == 1:
        last = stage("WHOLE", x, op.axis, 1)
    else:
        bests, places = (temporary((lines, _cut(length, parts)[0]), dtype) for dtype in (computed, I32))
        first, last = stage("SUMMARISE", x, op.axis, parts), stage("MERGE", bests, 1, 1)
        first.write("bests", bests, [(0,), (1,)])
        first.write("places", places, [(0,), (1,)])
        last.read("places", places, [(0,), (1,)])
        yield first
    last.result(Result.of(task), groups)
    yield last


@family(Softmax, Normalize, fuses=True)
def offer_normalize(node: Node, target: Target) -> Iterator[Variant]:
    return _whole_or_split(type(unfuse(node)[0]).__name__.lower(), _normalize, node, target)


def _normalize(parts: int, task: Task, target: Target) -> Iterator[Launch]:
    op, x = unfuse(task.node)[0], task.inputs[0]
    assert isinstance(op, Softmax | Normalize)
    groups, lines, length = _lines(x, op.axis)
    summaries = temporary((lines, _cut(length, parts)[0], 2), compute_dtype(x.dtype))
    for phase in ("WHOLE",) if parts == 1 else ("SUMMARISE", "MERGE"):
        launch = _along_lines("softmax" if isinstance(op, Softmax) else "normalize_lines", x, op.axis, parts, 4, target)
        launch.define(PHASE=phase)
        launch.computes_in(x.dtype, 4)
        if phase != "WHOLE":
            (launch.read if phase == "MERGE" else launch.write)("summaries", summaries, [(0,), (1,), (2,)])
        if phase != "SUMMARISE":
            launch.result(Result.of(task), groups, 4)
        if isinstance(op, Normalize):
            rounded = float(np.float32(op.epsilon))  # the rest counts in float64
            launch.sizes(epsilon=rounded, epsilon_rest=op.epsilon - rounded, centred=op.centred)
        yield launch


@family(Normalize, fuses=True, priority=1)
def offer_normalize_warp(node: Node, target: Target) -> Iterator[Variant]:
    op, (x,), _, _ = unfuse(node)
    assert isinstance(op, Normalize)
    # The length shapes the code. That of a layer norm is the model's own, unlike that of an instance norm.
    length, is_layer_norm = x.shape[op.axis], op.axis == x.rank - 1 and not is_free(x.shape[op.axis])
    if target.tensor_cores and x.dtype != F64 and is_layer_norm and length % 4 == 0 and 64 <= length <= _MAX_WARP_LINE:
        yield Variant(name="normalize_warp", emit=_normalize_warp)


def _normalize_warp(task: Task, target: Target) -> Iterator[Launch]:
    op, x = unfuse(task.node)[0], task.inputs[0]
    assert isinstance(op, Normalize)
    groups, lines, length = _lines(x, op.axis)
    launch = Launch("normalize_warp", target)
    launch.define(VECTORS=ceil_div(length, 4 * 32))
    launch.read("input", x, groups, 4)
    launch.result(Result.of(task), groups, 4)
    launch.sizes(lines=lines, length=length, epsilon=float(op.epsilon), centred=op.centred)
    yield launch.over(32 * lines)


def _lines(x: View, axis: int) -> tuple[list[list[int]], int, int]:
    """The coordinates (line, position in it), and their sizes."""
    others = [other for other in walking_order(x) if other != axis]
    return [others, [axis]], math.prod(x.shape) // x.shape[axis], x.shape[axis]


@deferred
def _cut(length: int, parts: int) -> tuple[int, int]:
    """The number and the length of a line's parts, which start on whole vectors and are never empty."""
    part_length = round_up(ceil_div(length, parts), 4)
    return ceil_div(length, part_length), part_length


def _along_lines(name: str, x: View, axis: int, parts: int, lanes: int, target: Target) -> Launch:
    groups, lines, length = _lines(x, axis)
    parts, part_length = _cut(length, parts)
    # The members of a team are neighbours if the elements of a line are. Otherwise neighbours take neighbouring lines.
    adjacent = walking_order(x)[-1] == axis
    team = _team(
        lines, parts, ceil_div(smallest(part_length, length), lanes), adjacent, target.busy_items, target.group
    )
    launch = Launch(name, target, stable_alignment=False)
    launch.read("input", x, groups, lanes)
    launch.sizes(lines=lines, length=length, part_length=part_length)
    launch.sizes(team=team, spacing=1 if adjacent else target.group // team)
    launch.divisors(parts=parts)
    return launch.over_groups(parts * ceil_div(lines, target.group // team), target.group)


@deferred
def _team(lines: int, parts: int, steps: int, adjacent: bool, busy_items: int, group: int) -> int:
    wanted = max(busy_items // (lines * parts), steps // _MAX_SHARE, 32 if adjacent else 1)
    most = group if adjacent else max(group // min(lines, 16), 1)
    return 1 << min(wanted, most, steps).bit_length() - 1

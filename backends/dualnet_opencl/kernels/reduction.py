"""Ops along one axis. A team of work-items shares each line of the tensor."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from dualnet.backend import Refusal
from dualnet.expr import F64, compute_dtype
from dualnet.graph import Node
from dualnet.ops.elementwise import unfuse
from dualnet.ops.reduction import ArgReduce, AxisOp, Normalize, Reduce, Softmax
from dualnet.schedule import Task
from dualnet.strides import View
from dualnet_opencl.expressions import c_type
from dualnet_opencl.kernels.pooling import extreme
from dualnet_opencl.launch import Launch, ceil_div
from dualnet_opencl.registry import Variant, family
from dualnet_opencl.target import Target
from dualnet_opencl.tensors import Result, walking_order

_COMBINATIONS = {"sum": "a + b", "mean": "a + b", "prod": "a * b", "max": "GREATEST(a, b)", "min": "LEAST(a, b)"}
_BUSY_ITEMS_PER_UNIT = 1024
_MAX_SHARE = 256


@family(Reduce, fuses=True)
def offer_reduce(node: Node, target: Target) -> Iterator[Variant]:
    op, (x,), _, _ = unfuse(node)
    assert isinstance(op, Reduce)
    if op.mode == "mean" and x.dtype.kind != "f" and not target.doubles:
        raise Refusal("the mean of integers needs float64, which the device lacks")
    yield Variant(name="reduce", emit=_reduce)


def _reduce(task: Task, target: Target) -> Iterator[Launch]:
    op, x = unfuse(task.node)[0], task.inputs[0]
    assert isinstance(op, Reduce)
    total = compute_dtype(x.dtype)
    if x.dtype.kind != "f" and op.mode not in ("max", "min"):
        total = F64 if op.mode == "mean" else np.dtype(np.uint64)  # where it wraps
    launch = _along_lines("reduce", task, target, 1)
    launch.computes_in(total)
    start = extreme(x.dtype, op.mode == "min") if op.mode in ("max", "min") else str(int(op.mode == "prod"))
    launch.define(COMBINATION=_COMBINATIONS[op.mode], START=start, MEAN=op.mode == "mean", stored=c_type(x.dtype))
    yield launch


@family(ArgReduce)
def offer_arg_reduce(node: Node, target: Target) -> Iterator[Variant]:
    yield Variant(name="arg_reduce", emit=_arg_reduce)


def _arg_reduce(task: Task, target: Target) -> Iterator[Launch]:
    assert isinstance(task.node.op, ArgReduce)
    launch = _along_lines("arg_reduce", task, target, 1)
    launch.computes_in(task.inputs[0].dtype)
    launch.define(BEYOND=">" if task.node.op.mode == "max" else "<")
    yield launch


@family(Softmax, Normalize, fuses=True)
def offer_normalize(node: Node, target: Target) -> Iterator[Variant]:
    yield Variant(name=type(unfuse(node)[0]).__name__.lower(), emit=_normalize)


def _normalize(task: Task, target: Target) -> Iterator[Launch]:
    op = unfuse(task.node)[0]
    launch = _along_lines("softmax" if isinstance(op, Softmax) else "normalize_lines", task, target, 4)
    launch.computes_in(task.inputs[0].dtype, 4)
    if isinstance(op, Normalize):
        high = float(np.float32(op.epsilon))
        launch.sizes(epsilon=high, epsilon_rest=op.epsilon - high, centred=op.centred)
    yield launch


def _along_lines(name: str, task: Task, target: Target, lanes: int) -> Launch:
    """The coordinates are (line, position in it), and `team.cl` says who takes which."""
    op, x = unfuse(task.node)[0], task.inputs[0]
    assert isinstance(op, AxisOp)
    groups = [[axis for axis in walking_order(x) if axis != op.axis], [op.axis]]
    lines, length = math.prod(x.shape) // x.shape[op.axis], x.shape[op.axis]
    team, adjacent = _team(x, op.axis, lines, ceil_div(length, lanes), target)
    launch = Launch(name, target, stable_alignment=False)
    launch.read("input", x, groups, lanes)
    launch.result(Result.of(task), groups, lanes)
    launch.sizes(lines=lines, length=length, team=team, spacing=1 if adjacent else target.group // team)
    return launch.over_groups(ceil_div(lines, target.group // team), target.group)


def _team(x: View, axis: int, lines: int, steps: int, target: Target) -> tuple[int, bool]:
    """How many work-items share a line, and whether they are neighbours, as they should be if its elements are."""
    adjacent = walking_order(x)[-1] == axis
    wanted = max(target.compute_units * _BUSY_ITEMS_PER_UNIT // lines, steps // _MAX_SHARE, 32 if adjacent else 1)
    most = target.group if adjacent else max(target.group // min(lines, 16), 1)
    return 1 << min(wanted, most, steps).bit_length() - 1, adjacent

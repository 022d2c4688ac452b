"""The ops that start by sorting: `TopK`, `Suppress` and `Scatter`."""

from __future__ import annotations

from collections.abc import Iterator

from dualnet.backend.lines import around, counts
from dualnet.ir.expr import F32
from dualnet.ir.graph import Node
from dualnet.ir.sizes import smallest
from dualnet.ops.ordering import TopK
from dualnet.ops.scatter import Scatter
from dualnet.ops.suppression import Suppress
from dualnet.schedule import Task
from dualnet_opencl.codegen.launch import Launch
from dualnet_opencl.codegen.tensors import as_bits, temporary
from dualnet_opencl.device.target import Target
from dualnet_opencl.kernels.elementwise import copy_launch
from dualnet_opencl.kernels.ordering.sorting import Keys, sort_lines
from dualnet_opencl.kernels.ordering.totals import combination
from dualnet_opencl.kernels.registry import Variant, family

_SUPPRESSING_GROUP = 512


def _launch_on(name: str, keys: Keys, target: Target) -> Launch:
    launch = Launch(name, target, stable_alignment=False)
    launch.define(WIDE=keys.wide)
    keys.give_to(launch)
    return launch


@family(TopK)
def offer_top_k(node: Node, target: Target) -> Iterator[Variant]:
    yield Variant(name="top_k", emit=_top_k)


def _top_k(task: Task, target: Target) -> Iterator[Launch]:
    op, (x,), (values, indices) = task.node.op, task.inputs, task.outputs
    assert isinstance(op, TopK)
    groups = around(op.axis, len(x.shape))
    outer, _, inner = counts(x.shape, groups)
    keys = yield from sort_lines(target, x, groups, op.k, "LARGEST" if op.largest else "SMALLEST")
    launch, (x, values) = _launch_on("top_k", keys, target), as_bits([x, values])
    launch.read("input", x, groups)
    launch.write("values", values, groups)
    launch.write("indices", indices, groups)
    launch.divisors(wanted=op.k, inner=inner)
    yield launch.over(outer * inner * op.k)


@family(Suppress)
def offer_suppress(node: Node, target: Target) -> Iterator[Variant]:
    yield Variant(name="suppress", emit=_suppress)


def _suppress(task: Task, target: Target) -> Iterator[Launch]:
    op, (boxes, scores), (chosen,) = task.node.op, task.inputs, task.outputs
    assert isinstance(op, Suppress)
    batch, classes, size = scores.shape
    candidates = size if op.candidates is None else smallest(max(op.candidates, 0), size)
    keys = yield from sort_lines(target, scores, [[0, 1], [2], []], max(candidates, 1), "SCORE")
    launch = _launch_on("suppress", keys, target)
    launch.define(INCLUSIVE=op.inclusive)
    launch.read("boxes", boxes, [[0], [1], [2]])
    launch.write("chosen", chosen, [[0, 1], [2]])
    launch.pointer("room", temporary((*chosen.shape, 4), F32), writes=True)
    launch.sizes(candidates=candidates, most=op.most, takes_all=op.least is None)
    launch.sizes(overlap=float(op.overlap), least=float(op.least or 0))
    launch.divisors(classes=classes)
    largest = min(_SUPPRESSING_GROUP, 1 << target.max_group.bit_length() - 1)
    yield launch.over_groups(batch * classes, largest if target.type == "gpu" else target.group)


@family(Scatter)
def offer_scatter(node: Node, target: Target) -> Iterator[Variant]:
    assert isinstance(node.op, Scatter)
    if node.op.is_direct(node.output.dtype):
        yield Variant(name="scatter", emit=_scatter)


def _scatter(task: Task, target: Target) -> Iterator[Launch]:
    op, (data, indices, updates), (output,) = task.node.op, task.inputs, task.outputs
    assert isinstance(op, Scatter)
    axis = op.axis or 0
    before, along, _ = groups = around(axis, len(data.shape))
    outer, length, inner = counts(updates.shape, groups)
    shares_indices = not any(indices.strides[axis + 1 :])
    index_groups = [before, along, []] if shares_indices else groups
    yield copy_launch(data, output, target)
    keys = yield from sort_lines(target, indices, index_groups, length, "PLACE", data.shape[axis])
    launch = _launch_on("scatter", keys, target)
    launch.computes_in(output.dtype)
    if op.mode != "none":
        launch.define(COMBINE=combination(op.mode_for(output.dtype), output.dtype, "total", "update"))
        launch.read("data", data, groups)
    launch.read("updates", updates, groups)
    launch.write("output", output, groups)
    launch.sizes(shares_indices=shares_indices)
    launch.divisors(length=length, inner=inner)
    yield launch.over(outer * length * inner)

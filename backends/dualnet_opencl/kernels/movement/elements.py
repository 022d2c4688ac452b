"""`GatherElements` and `FlatIndex`."""

from __future__ import annotations

from collections.abc import Iterator

from dualnet.backend.lines import around, counts
from dualnet.ir.graph import Node
from dualnet.ir.sizes import deferred
from dualnet.ops.indexing import FlatIndex, GatherElements
from dualnet.ops.movement import out_of_range
from dualnet.schedule import Task
from dualnet_opencl.codegen.launch import Launch
from dualnet_opencl.codegen.tensors import as_bits
from dualnet_opencl.device.target import Target
from dualnet_opencl.kernels.registry import Variant, family


@family(GatherElements)
def offer_gather_elements(node: Node, target: Target) -> Iterator[Variant]:
    yield Variant(name="gather_elements", emit=_gather_elements)


def _gather_elements(task: Task, target: Target) -> Iterator[Launch]:
    op, (data, output) = task.node.op, as_bits([task.inputs[0], task.outputs[0]])
    assert isinstance(op, GatherElements)
    groups = around(op.axis, len(data.shape))
    outer, picks, inner = counts(output.shape, groups)
    launch = Launch("gather_elements", target, stable_alignment=False)
    launch.read("data", data, groups)
    launch.read("indices", task.inputs[1], groups)
    launch.write("output", output, groups)
    launch.sizes(choices=data.shape[op.axis])
    launch.divisors(picks=picks, inner=inner)
    launch.may_fail(deferred(out_of_range)(data.shape[op.axis]))
    yield launch.over(outer * picks * inner)


@family(FlatIndex)
def offer_flat_index(node: Node, target: Target) -> Iterator[Variant]:
    yield Variant(name="flat_index", emit=_flat_index)


def _flat_index(task: Task, target: Target) -> Iterator[Launch]:
    op, (indices,), (output,) = task.node.op, task.inputs, task.outputs
    assert isinstance(op, FlatIndex)
    launch = Launch("flat_index", target, stable_alignment=False)
    launch.read("indices", indices, [[0], [1], [2]])
    launch.write("output", output, [[0], [1]])
    launch.define(WRAPS=op.wraps, EACH_AXIS=" ".join(f"AXIS({i}, n.size{i})" for i in range(len(op.sizes))))
    launch.sizes(**{f"size{axis}": size for axis, size in enumerate(op.sizes)})
    launch.divisors(tuples=output.shape[1])
    launch.may_fail(deferred(FlatIndex.error)(op))
    yield launch.over(output.shape[0] * output.shape[1])

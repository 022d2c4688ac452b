"""Squeeze-and-excite's mean and two layers, with one work-group for each image."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from dualnet.backend import Refusal
from dualnet.backend.strides import Arrangement, View
from dualnet.ir.expr import F32
from dualnet.ir.graph import Node, Value
from dualnet.ir.sizes import deferred, is_free
from dualnet.ops.elementwise import unfuse
from dualnet.ops.excitation import Excitation
from dualnet.schedule import Task
from dualnet.support.integers import ceil_div, round_up
from dualnet_opencl.codegen.launch import Launch
from dualnet_opencl.codegen.tensors import Result, packed, temporary
from dualnet_opencl.device.target import Target
from dualnet_opencl.kernels.registry import Variant, family

_PIXELS = ((0,), (2,), (1,))
_MOST_SHARES = 64
_MOST_LOADS = 48
"""Of pixels, by one work-item. A larger image is quicker with a launch that sums its parts on the whole device."""
_MOST_PARTS = 64


def _group(target: Target) -> int:
    """One group does all of an image's work, so only its size keeps many loads in flight."""
    if target.type == "cpu":
        return min(target.group, 32)
    return min(1024 if target.ptx else 256, 1 << target.max_group.bit_length() - 1)


def _room(first: Value) -> int:
    """Vectors of local memory for the means, and as many for the hidden layer. Few sizes make for few programs."""
    return round_up(ceil_div(max(first.shape), 4), 512)


@family(Excitation, fuses=True)
def offer(node: Node, target: Target) -> Iterator[Variant]:
    x, first, second = node.inputs[:3]
    if not first.constant or not second.constant:
        raise Refusal("its weights are not constant")
    if 16 * (_group(target) + 2 * _room(first)) > target.local_bytes:
        raise Refusal("its layers are too wide for local memory")
    _, features, pixels = x.shape
    is_small = not is_free(pixels) and pixels <= _MOST_LOADS * _deal(features, _group(target))[1]
    reads = [Arrangement(_PIXELS)]
    if is_small:
        yield Variant(name="excitation", reads=reads, emit=partial(_emit, False))
    yield Variant(name="excitation_split", reads=reads, emit=partial(_emit, True))


def _deal(columns: int, group: int) -> tuple[int, int]:
    """How many work-items stand side by side across a matrix, and how many such rows of them share its rows."""
    across = min(ceil_div(columns, 4), group)
    return across, min(group // across, _MOST_SHARES)


@deferred
def _cut(pixels: int, images: int, units: int) -> tuple[int, int]:
    """The number and the length of an image's parts."""
    length = ceil_div(pixels, min(_MOST_PARTS, ceil_div(2 * units, images)))
    return ceil_div(pixels, length), length


def _emit(splits: bool, task: Task, target: Target) -> Iterator[Launch]:
    op, inputs, _, _ = unfuse(task.node)
    assert isinstance(op, Excitation)
    x, group = task.inputs[0], _group(target)
    (images, features, pixels), (width, columns) = x.shape, inputs[2].shape

    def start(source: View, whole: bool) -> Launch:
        launch = Launch("excitation", target)
        launch.registers = 64
        launch.define(WHOLE=whole, ROOM=_room(inputs[1]))
        launch.read("input", source, _PIXELS, 4)
        for name, size in (("features", features), ("width", width), ("columns", columns)):
            across, shares = _deal(size, group)
            launch.sizes(**{name: size, f"{name}_shares": shares})
            launch.divisors(**{f"{name}_across": across})
        launch.sizes(rows=source.shape[2])
        return launch

    if splits:
        parts, length = _cut(pixels, images, target.compute_units)
        sums = temporary((images, parts, round_up(features, 4)), F32).transposed((0, 2, 1))
        summing = start(x, whole=False)
        summing.write("sums", sums, _PIXELS, 4)
        summing.sizes(part_length=length)
        summing.divisors(parts=parts)
        yield summing.over_groups(images * parts, group)
        x = sums
    launch = start(x, whole=True)
    launch.sizes(pixels=pixels)
    launch.read("first", _in_vectors(inputs[1]), [(0,), (1,)], 4)
    launch.read("second", _in_vectors(inputs[2]), [(0,), (1,)], 4)
    launch.mapping("hidden", op.hidden, task.inputs[3 : len(inputs)], [(0,)], 4)
    launch.result(Result.of(task).reshaped((images, columns)), [(0,), (1,)], 4)
    yield launch.over_groups(images, group)


def _in_vectors(weights: Value) -> View:
    """With its rows filled up to whole vectors."""
    assert weights.constant is not None
    rows, columns = weights.shape
    margins = [(0, 0), (0, -columns % 4)]
    shape = (rows, round_up(columns, 4))
    return packed(weights.constant, "vectors", shape, weights.dtype, lambda array: np.pad(array, margins))

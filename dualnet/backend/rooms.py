"""Outputs that are an input with rows added, and memory in which such an array grows without moving.

Only who owns an array alone may put it into a room, as a `Generator` does with its cache: the longer array shares its
memory. Whatever runs a plan needs to know nothing of this, since of all runs on one array only the first gets the room.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dualnet.backend.strides import View
from dualnet.ir.graph import Graph, Shape
from dualnet.ir.sizes import same
from dualnet.ir.tensor import AnyArray
from dualnet.ops.attention import Attention

if TYPE_CHECKING:
    from dualnet.schedule import Task


class Room:
    """The `base` of the arrays that lie at its start. For one thread at a time."""

    capacity: int
    _filled = 0

    def array(self, shape: Shape, dtype: np.dtype) -> AnyArray:
        raise NotImplementedError

    def hold(self, shape: Shape, dtype: np.dtype) -> AnyArray:
        """Its first bytes as an array, which alone may grow from now on."""
        self._filled = math.prod(shape) * dtype.itemsize
        return self.array(shape, dtype)

    def grow(self, array: AnyArray, shape: Shape) -> AnyArray | None:
        """None if there is no space, or if another array has taken the space behind this one."""
        held, wanted = (math.prod(each) * array.dtype.itemsize for each in (array.shape, shape))
        return self.hold(shape, array.dtype) if held == self._filled and wanted <= self.capacity else None


def room_of(array: AnyArray) -> Room | None:
    base = getattr(array, "base", None)
    return base if isinstance(base, Room) else None


def grow_outputs(
    growing: Mapping[int, int],
    inputs: Sequence[AnyArray],
    types: Sequence[tuple[Shape, np.dtype]],
    allocate: Callable[[Shape, np.dtype], Any],
) -> list[Any]:
    """A run's outputs. Those of `growing_outputs` start with their input's very memory, if that has the room."""
    outputs = []
    for number, (shape, dtype) in enumerate(types):
        room = room_of(past := inputs[growing[number]]) if number in growing else None
        outputs.append(allocate(shape, dtype) if room is None or (grown := room.grow(past, shape)) is None else grown)
    return outputs


def growing_outputs(graph: Graph, tasks: Sequence[Task]) -> dict[int, int]:
    """For each output that may share its first rows with an input, that input's index.

    All that writes such an output, or reads that input, is attention whose past lies where its present does. Its
    kernels see that, and write only the new rows.
    """
    pairs: dict[int, set[int | None]] = defaultdict(set)
    read_otherwise: set[int] = set()
    for task in tasks:
        op, pasts = task.node.op, {}
        if isinstance(op, Attention) and op.cache == "growing":
            pasts = {1: 3, 2: 4}  # from its outputs to its inputs
        for number, present in enumerate(task.outputs):
            if present.buffer.role == "output":
                past = task.inputs[pasts[number]] if number in pasts else None
                pairs[present.buffer.index].add(past.buffer.index if past and _extends(graph, past, present) else None)
        kept = {pasts[number] for number in pasts if task.outputs[number].buffer.role == "output"}
        others = (view.buffer for number, view in enumerate(task.inputs) if number not in kept)
        read_otherwise.update(buffer.index for buffer in others if buffer.role == "input")
    only = {output: next(iter(inputs)) for output, inputs in pairs.items() if len(inputs) == 1}
    return {output: index for output, index in only.items() if index is not None and index not in read_otherwise}


def _extends(graph: Graph, past: View, present: View) -> bool:
    if past.buffer.role != "input" or past.dtype != present.dtype or not same(past.offset, present.offset):
        return False
    shorter, longer = graph.inputs[past.buffer.index].shape, graph.outputs[present.buffer.index].shape
    row = math.prod(longer[1:])
    strides = (*past.strides[:2], row if same(past.shape[2], 1) else past.strides[2], past.strides[3])
    rows_are_rows = same((shorter[:1], longer[:1], present.strides[2]), (past.shape[2:3], present.shape[2:3], row))
    return rows_are_rows and same(shorter[1:], longer[1:]) and same(strides, present.strides)

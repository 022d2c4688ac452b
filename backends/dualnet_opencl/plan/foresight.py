"""Compiles ahead for a model that is fed sequences of many lengths, so that no later length waits for the compiler."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from dualnet.backend import Refusal
from dualnet.errors import UnsupportedError
from dualnet.ir.graph import Node, Value, make_node
from dualnet.ops.elementwise import unfuse
from dualnet.ops.matmul import MatMul
from dualnet.schedule import Task
from dualnet_opencl.codegen.launch import Launch
from dualnet_opencl.device.target import Target
from dualnet_opencl.kernels import registry
from dualnet_opencl.kernels.products.ranking import ROW_CLASSES

_SHAPES_THAT_SHOW_CHANGE = 3
"""Two could be a warm-up and the one shape that follows it."""


class Foresight:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._shapes: dict[Hashable, set[Hashable]] = defaultdict(set)

    def launches(self, tasks: Sequence[Task]) -> Iterator[Launch]:
        """What the products among these tasks would launch at other lengths, once it shows that theirs change."""
        products = [task for task in tasks if _multiplies_sequences(task.node)]
        seen = self._shapes[tuple(task.node.sources for task in products)]
        if len(seen) == _SHAPES_THAT_SHOW_CHANGE:
            return
        seen.add(tuple(task.node.output.shape for task in products))
        if len(seen) == _SHAPES_THAT_SHOW_CHANGE:
            for task, rows in itertools.product(products, (1, *ROW_CLASSES)):
                with contextlib.suppress(Refusal, UnsupportedError):  # too large for the device
                    yield from self._at(task, rows)

    def _at(self, task: Task, rows: int) -> Iterator[Launch]:
        """A program holds no sizes, so the variant for so many rows can be written out on the task's own tensors."""
        node = task.node
        left, result = (Value((*[1] * (x.rank - 2), rows, x.shape[-1]), x.dtype) for x in (node.inputs[0], node.output))
        resized = make_node(node.op, [left, *node.inputs[1:]], [result], node.sources)
        variant = next(registry.variants(resized, self._target))
        yield from variant.emit(replace(task, kernel=variant), self._target)


def _multiplies_sequences(node: Node) -> bool:
    op, inputs, _, _ = unfuse(node)
    return isinstance(op, MatMul) and inputs[0].rank > 2 and inputs[1].rank == 2

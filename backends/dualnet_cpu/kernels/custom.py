"""The numba kernels of users' ops."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from dualnet.backend import Refusal
from dualnet.backend.strides import Arrangement
from dualnet.ir.graph import Node
from dualnet.ops.custom import Custom, CustomOp
from dualnet.schedule import Task
from dualnet.support.locks import importing
from dualnet_cpu.kernels.common.families import family
from dualnet_cpu.kernels.common.launch import CpuKernel, HostLaunch, Machine

_dispatchers: WeakKeyDictionary[CustomOp, Any] = WeakKeyDictionary()


@family(Custom)
def custom(node: Node, machine: Machine) -> Iterator[CpuKernel]:
    op = node.op
    assert isinstance(op, Custom)
    if op.definition.cpu is None:
        raise Refusal(f"the custom op {op.label!r} has no CPU kernel")

    def launches(task: Task) -> list[HostLaunch]:
        with node.blamed(), op.calling("CPU kernel"):
            kernel, scalars = _compile(op, node), op.scalars.values()

        def run(inputs: list[np.ndarray], outputs: list[np.ndarray]) -> None:
            with op.calling("CPU kernel"):
                kernel(outputs[0].reshape(-1), *map(_flat_and_read_only, inputs), *scalars)

        return [HostLaunch(run)]

    reads, writes = ([Arrangement.dense(x.rank) for x in values] for values in (node.inputs, node.outputs))
    yield CpuKernel(name="custom", reads=reads, writes=writes, launches=launches)


def _flat_and_read_only(array: np.ndarray) -> np.ndarray:
    flat = array.reshape(-1)
    flat.flags.writeable = False
    return flat


def _compile(op: Custom, node: Node) -> Callable[..., None]:
    """A plain function gets bounds checks. One that the user has decorated is taken as it is."""
    with importing:
        import numba

    definition = op.definition
    if definition.cpu is not None and numba.extending.is_jitted(definition.cpu):
        return definition.cpu
    if definition not in _dispatchers:
        _dispatchers[definition] = numba.njit(definition.cpu, nogil=True, boundscheck=True, error_model="numpy")
    inputs = (_flat_and_read_only(np.empty(2, value.dtype)) for value in node.inputs)
    examples = (np.empty(2, node.output.dtype), *inputs, *op.scalars.values())
    _dispatchers[definition].compile(tuple(map(numba.typeof, examples)))
    return _dispatchers[definition]

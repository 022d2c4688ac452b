"""`GatherWeights`, from the panels that the matrix product reads."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dualnet.backend.strides import Arrangement
from dualnet.ir.expr import I64
from dualnet.ir.graph import Node
from dualnet.ops.movement import out_of_range
from dualnet.ops.tied import GatherWeights
from dualnet.schedule import Task
from dualnet_cpu.codegen.emitter import Emitter
from dualnet_cpu.codegen.native import routine
from dualnet_cpu.kernels.common.families import family
from dualnet_cpu.kernels.common.launch import CpuKernel, Launch, Machine
from dualnet_cpu.kernels.common.products import packed
from dualnet_cpu.kernels.common.storage import load_stored
from dualnet_cpu.kernels.common.strips import Tile, ranked_tiles
from dualnet_cpu.kernels.common.sweep import block_of, sweep

_CYCLES = 8  # for each element, which may have a cache line to itself


class _Tied(NamedTuple):
    weights: Any
    indices: Any
    output: Any
    depth: int
    columns: int


@routine
def gather_weights(e: Emitter, axis: int, tile: Tile, stored: np.dtype, index_type: np.dtype, dtype: np.dtype) -> None:
    """Swept over the indices."""
    swept = block_of(e)
    g, failed = e.read(_Tied, swept.arguments), e.variable(0)
    choices, length = (g.columns, g.depth) if axis else (g.depth, g.columns)
    for row in e.range(swept.first_row, swept.stop_row):
        index = e.load(g.indices + row * index_type.itemsize, index_type).cast(I64)
        index = e.select(index < 0, index + choices, index)
        for inside in e.either((index >= 0) & (index < choices)):
            if not inside:
                failed.value = e.constant(1)
            for position in e.range(0, length) if inside else ():
                term, column = (position, index) if axis else (index, position)
                first = column - column % tile.width
                width = e.min(g.columns - first + tile.lanes - 1 & -tile.lanes, tile.width)
                place = g.weights + (first * g.depth + term * width + column - first) * stored.itemsize
                e.store(g.output + (row * length + position) * dtype.itemsize, load_stored(e, place, stored), dtype)
    e.status = failed.value


@family(GatherWeights)
def tied(node: Node, machine: Machine) -> Iterator[CpuKernel]:
    op, (weights, indices), output = node.op, node.inputs, node.output
    assert isinstance(op, GatherWeights)

    def launches(task: Task) -> list[Launch]:
        assert weights.constant is not None
        depth, columns = weights.shape
        tile = ranked_tiles(machine, weights.dtype, columns)[0]
        panels = packed(machine, weights.constant, tile, "matrices", columns, lambda w: w[None], may_narrow=True).data
        rows = gather_weights.address(op.axis, tile, panels.dtype, indices.dtype, output.dtype)
        record = _Tied(panels, task.inputs[1], task.outputs[0], depth, columns)
        launch = sweep(machine, rows, record, indices.size, 1, _CYCLES * output.size)
        return [launch._replace(error=lambda: out_of_range(weights.shape[op.axis]))]

    if weights.constant:
        reads, writes = [None, Arrangement.dense(indices.rank)], [Arrangement.dense(output.rank)]
        yield CpuKernel(name="gather_weights", reads=reads, writes=writes, launches=launches)

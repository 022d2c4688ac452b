"""`BlockGather`, from the panels that a product with the same weights reads."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dualnet.backend.blocks import has_constant_matrix
from dualnet.backend.strides import Arrangement
from dualnet.ir.expr import F32, I32, I64
from dualnet.ir.graph import Node
from dualnet.ops.blocks import BlockGather
from dualnet.ops.movement import out_of_range
from dualnet.schedule import Task
from dualnet_cpu.codegen.emitter import Emitter
from dualnet_cpu.codegen.native import routine
from dualnet_cpu.kernels.blocks.panels import U32, Format, packed_panels
from dualnet_cpu.kernels.common.families import family
from dualnet_cpu.kernels.common.launch import CpuKernel, Launch, Machine
from dualnet_cpu.kernels.common.sweep import block_of, sweep


class _Lookup(NamedTuple):
    weights: Any
    indices: Any
    output: Any
    choices: int
    depth: int
    panel_bytes: int


@routine
def look_up_rows(e: Emitter, format: Format, index_type: np.dtype, dtype: np.dtype, lenient: bool) -> None:
    """Swept over the indices. A word of codes makes one vector."""
    swept, lanes = block_of(e), format.word_terms
    g, failed = e.read(_Lookup, swept.arguments), e.variable(0)
    shifts = e.constant(list(range(0, 32, format.bits)), U32)
    for row in e.range(swept.first_row, swept.stop_row):
        index = e.load(g.indices + row * index_type.itemsize, index_type).cast(I64)
        index = e.select(index < 0, index + g.choices, index)
        inside = (index >= 0) & (index < g.choices)
        index, failed.value = e.select(inside, index, 0), e.select(inside, failed.value, int(not lenient))
        panel, column = g.weights + index // format.width * g.panel_bytes, index % format.width
        for term, mask in e.vectors(0, g.depth, lanes):
            block = panel + term // format.block * format.block_bytes
            word = format.words(e, block + format.codes_at, term % format.block // lanes, column, 1)
            codes = (word >> shifts & (1 << format.bits) - 1).view(I32).cast(F32)
            weights = (codes - format.zeros(e, block, column, 1)) * format.scales(e, block, column, 1)
            e.store(g.output + (row * g.depth + term) * dtype.itemsize, e.select(inside, weights, 0), dtype, mask)
    e.status = failed.value


@family(BlockGather)
def lookup(node: Node, machine: Machine) -> Iterator[CpuKernel]:
    op, (indices, *matrix), output = node.op, node.inputs, node.output
    assert isinstance(op, BlockGather)

    def launches(task: Task) -> list[Launch]:
        (weights, format), choices = packed_panels(machine, op, matrix), matrix[0].shape[0]
        record = _Lookup(weights, task.inputs[0], task.outputs[0], choices, op.depth, op.blocks * format.block_bytes)
        rows = look_up_rows.address(format, indices.dtype, output.dtype, op.lenient)
        launch = sweep(machine, rows, record, indices.size, 1, 2 * output.size)
        return [launch._replace(error=lambda: out_of_range(choices))]

    if has_constant_matrix(node):
        reads, writes = ([Arrangement.dense(x.rank)] for x in (indices, output))
        yield CpuKernel(name=f"gather_blocks_{op.bits}bit", reads=reads, writes=writes, launches=launches)

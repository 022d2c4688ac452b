"""Matrix products. A fully connected layer takes all its leading axes as rows of one matrix."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache, partial

import numpy as np

from dualnet.backend.strides import Arrangement, View, dense_strides
from dualnet.ir.constant import Constant
from dualnet.ir.graph import Node, Shape
from dualnet.ir.layout import DTYPE_NAMES
from dualnet.ir.sizes import deferred
from dualnet.ops.elementwise import unfuse
from dualnet.ops.matmul import MatMul
from dualnet.schedule import Task
from dualnet_cpu.kernels.common.families import family
from dualnet_cpu.kernels.common.launch import MAX_JOBS, CpuKernel, Launch, Machine, grid_offsets
from dualnet_cpu.kernels.common.products import Left, Right, Rows, Spans, multiply, packed
from dualnet_cpu.kernels.common.sink import sink_of
from dualnet_cpu.kernels.common.strips import Tile, ranked_tiles

_TYPICAL_SIZE = 384  # stands in for the width of a live matrix, so that the tile does not change with it


@cache
def _rows_adjacent(rank: int, merge_batch: bool = False) -> Arrangement:
    batch = [tuple(range(rank - 2))] if merge_batch else [(axis,) for axis in range(rank - 2)]
    return Arrangement((*batch, (rank - 2,), (rank - 1,)))


@family(MatMul, fuses=True)
def matmul(node: Node, machine: Machine) -> Iterator[CpuKernel]:
    _, (a, b), _, _ = unfuse(node)
    columns = b.shape[-1] if b.constant else _TYPICAL_SIZE
    reads = [_rows_adjacent(a.rank, merge_batch=b.rank == 2), Arrangement.dense(b.rank) if b.constant else None]
    writes = [_rows_adjacent(node.output.rank)]
    for tile in ranked_tiles(machine, a.dtype, columns):
        name = f"matmul_{DTYPE_NAMES[a.dtype]}_{tile}"
        yield CpuKernel(name=name, reads=reads, writes=writes, launches=partial(_launches, machine, tile))


def _packed(machine: Machine, tile: Tile, weights: Constant) -> Right:
    shape = (-1, *weights.shape[-2:])
    return packed(machine, weights, tile, "matrices", shape[2], lambda w: w.reshape(shape), may_narrow=True)


@deferred
def _span_table(batch: Shape, a_strides: Shape, b_strides: Shape, height: int, first: int) -> np.ndarray:
    a_offsets, b_offsets = (grid_offsets(batch, (0,) * (len(batch) - len(x)) + x) for x in (a_strides, b_strides))
    table = np.stack([a_offsets, b_offsets, np.arange(len(a_offsets)) * height, 0 * a_offsets], 1)
    return table[first : first + MAX_JOBS]


def _right(machine: Machine, tile: Tile, b: View) -> tuple[Right, Shape]:
    """With the bytes between its matrices along each axis."""
    if b.buffer.constant is None:
        *between, row_stride, column_stride = (stride * b.dtype.itemsize for stride in b.strides)
        return Right(b, b.shape[-1], 0, row_stride, column_stride), tuple(between)
    right = _packed(machine, tile, b.buffer.constant)
    return right, tuple(stride * right.matrix_stride for stride in dense_strides(b.shape[:-2]))


def _launches(machine: Machine, tile: Tile, task: Task) -> list[Launch]:
    (a, b, *_), (output,) = task.inputs, task.outputs
    (height, depth), size, rank = a.shape[-2:], a.dtype.itemsize, len(output.shape)
    shared = len(b.shape) == 2
    batch = () if shared else output.shape[:-2]
    matrices = math.prod(a.shape[:-2]) if shared else 1
    matrix_stride = (a.stride_of(range(rank - 2)) or 0) * size if shared else 0
    left = Left(a, Rows(1, 0, matrices, matrix_stride, height, a.strides[-2] * size), depth)
    right, b_strides = _right(machine, tile, b)
    right = right._replace(stays_cached=task.all_weights <= 2 * machine.threads * machine.l2_bytes)  # as in a loop
    a_strides = () if shared else tuple(stride * size for stride in a.strides[:-2])
    sink, total = sink_of(task, range(rank - 1), rank - 1), math.prod(batch)
    parts = (
        Spans(_span_table(batch, a_strides, b_strides, height, first), min(total - first, MAX_JOBS))
        for first in range(0, MAX_JOBS if total <= MAX_JOBS else total, MAX_JOBS)
    )
    return [multiply(machine, tile, left, right, spans, sink) for spans in parts]

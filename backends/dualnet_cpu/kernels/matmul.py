"""Matrix products. A fully connected layer takes all its leading axes as rows of one matrix."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache, partial

import numpy as np

from dualnet.backend.strides import Arrangement, View, dense_strides
from dualnet.ir.constant import Constant
from dualnet.ir.graph import Node
from dualnet.ir.layout import DTYPE_NAMES
from dualnet.ops.elementwise import unfuse
from dualnet.ops.matmul import MatMul
from dualnet.schedule import Task
from dualnet_cpu.kernels.common.families import family
from dualnet_cpu.kernels.common.launch import MAX_JOBS, CpuKernel, Launch, Machine
from dualnet_cpu.kernels.common.products import Left, Right, Rows, multiply, packed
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


def _offsets(batch: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    """The offset of each matrix, where `strides` broadcast to the batch."""
    offsets = np.zeros((), np.int64)
    for size, stride in zip(batch, (0,) * (len(batch) - len(strides)) + strides, strict=True):
        offsets = offsets[..., None] + np.arange(size) * stride
    return offsets.ravel()


def _packed(machine: Machine, tile: Tile, weights: Constant) -> Right:
    shape = (-1, *weights.shape[-2:])
    return packed(machine, weights, tile, "matrices", shape[2], lambda w: w.reshape(shape), may_narrow=True)


def _right(machine: Machine, tile: Tile, b: View, batch: tuple[int, ...]) -> tuple[Right, np.ndarray]:
    columns, size = b.shape[-1], b.dtype.itemsize
    if b.buffer.constant is None:
        right = Right(b, columns, 0, b.strides[-2] * size, b.strides[-1] * size)
        return right, _offsets(batch, b.strides[:-2]) * size
    right = _packed(machine, tile, b.buffer.constant)
    return right, _offsets(batch, dense_strides(b.shape[:-2])) * right.matrix_stride


def _launches(machine: Machine, tile: Tile, task: Task) -> list[Launch]:
    (a, b, *_), (output,) = task.inputs, task.outputs
    (height, depth), size, rank = a.shape[-2:], a.dtype.itemsize, len(output.shape)
    shared = len(b.shape) == 2
    batch = () if shared else output.shape[:-2]
    matrices = math.prod(a.shape[:-2]) if shared else 1
    matrix_stride = (a.stride_of(range(rank - 2)) or 0) * size if shared else 0
    left = Left(a, Rows(1, 0, matrices, matrix_stride, height, a.strides[-2] * size), depth)
    right, b_offsets = _right(machine, tile, b, batch)
    a_offsets = _offsets(batch, () if shared else a.strides[:-2]) * size
    spans = np.stack([a_offsets, b_offsets, np.arange(len(a_offsets)) * height, 0 * a_offsets], 1)
    sink = sink_of(task, range(rank - 1), rank - 1)
    return [multiply(machine, tile, left, right, spans[i : i + MAX_JOBS], sink) for i in range(0, len(spans), MAX_JOBS)]

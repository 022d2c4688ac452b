"""Integer convolutions and matrix products, as the two sides of a product."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from functools import partial

import numpy as np

from dualnet.backend.strides import CHANNELS_LAST, Arrangement, View, coalesce, dense_strides
from dualnet.ir.graph import Node, Value
from dualnet.ops.elementwise import unfuse
from dualnet.ops.integer import IntegerConv, IntegerMatMul
from dualnet.ops.quantization import is_symmetric
from dualnet.ops.window import is_planar
from dualnet.schedule import Task
from dualnet_cpu.host.amx import may_use_amx
from dualnet_cpu.kernels.common.families import family
from dualnet_cpu.kernels.common.launch import MAX_JOBS, CpuKernel, Launch, Machine
from dualnet_cpu.kernels.common.sink import sink_of
from dualnet_cpu.kernels.integer.methods import CHUNK_COLUMNS, Instruction, instructions, method_of
from dualnet_cpu.kernels.integer.panels import Columns, Panels, pack, share_of_extra_steps
from dualnet_cpu.kernels.integer.products import Left, Right, Spans, multiply
from dualnet_cpu.kernels.integer.staging import Axis, Image, image_under, reach_of

_MOST_WIDENED_WEIGHTS = 1 << 19  # a small layer keeps them as int16, which saves one instruction in thirteen
# Up to these shares of extra steps, "pairs" beats "words". Zen's two multipliers limit both alike.
_MOST_EXTRA_STEPS, _MOST_EXTRA_STEPS_ON_ZEN = 0.25, 0.1


def _offer(
    node: Node, machine: Machine, kind: str, launches: Callable[..., list[Launch]], **layouts: list[Arrangement | None]
) -> Iterator[CpuKernel]:
    op, inputs, _, _ = unfuse(node)
    depth = op.terms(*inputs) if _is_fixed(inputs) else None
    for instruction in instructions(machine.target, depth, may_use_amx(machine.target)):
        name = f"{kind}_int8_{instruction}"
        yield CpuKernel(
            name=name,
            launches=partial(launches, machine, instruction),
            reads=layouts["reads"],
            writes=layouts["writes"],
        )


def _is_fixed(inputs: tuple[Value, ...]) -> bool:
    """Whether the weights can be packed ahead."""
    return inputs[1].constant is not None and inputs[3].constant is not None


@family(IntegerConv, accepts=is_planar, fuses=True)
def convolution(node: Node, machine: Machine) -> Iterator[CpuKernel]:
    reads: list[Arrangement | None] = [CHANNELS_LAST, Arrangement(((0,), (2, 3, 1)))]
    return _offer(node, machine, "conv", _convolve, reads=reads, writes=[CHANNELS_LAST])


@family(IntegerMatMul, fuses=True)
def matmul(node: Node, machine: Machine) -> Iterator[CpuKernel]:
    _, (a, b, *_), _, _ = unfuse(node)
    *batch, rows, terms = ((axis,) for axis in range(a.rank))
    left = Arrangement((*([tuple(range(a.rank - 2))] if b.rank == 2 else batch), rows, terms))
    result = Arrangement(tuple((axis,) for axis in range(node.output.rank)))
    if b.rank == 2 or math.prod(node.output.shape[:-2]) <= MAX_JOBS:
        yield from _offer(node, machine, "matmul", _multiply, reads=[left], writes=[result])


def _right(
    machine: Machine,
    instruction: Instruction,
    task: Task,
    live: Columns,
    how: Hashable,
    matrices: Callable[[np.ndarray], np.ndarray],
) -> Right:
    """`live` describes the first matrix as it lies. `matrices` makes (matrix, depth, column) of constant weights."""
    inputs, target, columns = task.node.inputs, machine.target, live.count
    weights, zeros = inputs[1].constant, inputs[3].constant
    has_zeros = not is_symmetric(inputs[3])
    if weights is None or zeros is None:  # its width may change with the input's shape, which must not change the code
        return Right(live, method_of(target, instruction, CHUNK_COLUMNS, wide_weights=True), columns, has_zeros)

    def packed(array: np.ndarray) -> Panels:
        whole, method = matrices(array), method_of(target, instruction, columns)
        most = _MOST_EXTRA_STEPS_ON_ZEN if target.cpu.startswith("znver") else _MOST_EXTRA_STEPS
        if instruction == "words" or (instruction == "pairs" and share_of_extra_steps(whole, method) > most):
            method = method_of(target, "words", columns, wide_weights=whole.size <= _MOST_WIDENED_WEIGHTS)
        return pack(machine.slabs, whole, zeros.array().reshape(-1, columns if zeros.shape else 1), method)

    panels = machine.weights.get(weights, (how, instruction, zeros.key), packed)
    return Right(panels, panels.method, columns, has_zeros)


def _zero_stride(zeros: View) -> int:
    return zeros.strides[0] if zeros.shape else 0


def _convolve(machine: Machine, instruction: Instruction, task: Task) -> list[Launch]:
    op, (x, weights, x_zero, zeros, *_), (output,) = unfuse(task.node)[0], task.inputs, task.outputs
    assert isinstance(op, IntegerConv)
    window, groups = op.window, op.groups
    features, depth = weights.shape[0] // groups, math.prod(weights.shape[1:])
    windowed = window.size != (1, 1) or any(window.before + window.after)
    row_stride = None if windowed or window.stride != (1, 1) else x.stride_of((0, 2, 3))
    rows = output.shape[0] * output.shape[2] * output.shape[3]
    left = Left(image_under(window, x, x_zero, output, groups), rows, depth, windowed, row_stride)
    live = Columns(weights, depth, features, 1, weights.strides[0], zeros, _zero_stride(zeros))
    right = _right(
        machine, instruction, task, live, groups, lambda w: w.transpose(0, 2, 3, 1).reshape(groups, features, depth).mT
    )
    matrix_stride = right.data.strides[0] if isinstance(right.data, Panels) else features * weights.strides[0]
    spans = Spans([(groups, weights.shape[1], matrix_stride)], side_by_side=True)
    return [multiply(machine, left, right, spans, sink_of(task, (0, 2, 3), 1))]


def _multiply(machine: Machine, instruction: Instruction, task: Task) -> list[Launch]:
    (a, b, a_zero, zeros, *_), (output,) = task.inputs, task.outputs
    (height, depth), columns, rank, shared = a.shape[-2:], b.shape[-1], len(output.shape), len(b.shape) == 2
    matrices = math.prod(a.shape[:-2]) if shared else 1
    down = Axis(matrices, (a.stride_of(range(rank - 2)) or 0) if shared else 0, matrices)
    image = Image(a, reach_of(a), 0, depth, a_zero, down, Axis(height, a.strides[-2], height))
    left = Left(image, matrices * height, depth, False, a.stride_of(range(rank - 1)) if shared else a.strides[-2])
    live = Columns(b, depth, columns, b.strides[-2], b.strides[-1], zeros, _zero_stride(zeros))
    right = _right(machine, instruction, task, live, "matrices", lambda w: w.reshape(-1, depth, columns))
    b_strides = b.strides[:-2]
    if isinstance(right.data, Panels):
        b_strides = tuple(stride * right.data.strides[0] for stride in dense_strides(b.shape[:-2]))
    strides = [(0,) * (rank - 2 - len(own)) + own for own in (a.strides[:-2], b_strides)]
    loops = [] if shared else [(count, step, other) for count, (step, other) in coalesce(output.shape[:-2], strides)]
    return [multiply(machine, left, right, Spans(loops, side_by_side=False), sink_of(task, range(rank - 1), rank - 1))]

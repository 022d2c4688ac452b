"""Measures the most arithmetic and memory traffic that the threads reach together."""

from __future__ import annotations

import operator
from functools import reduce

import numpy as np

from dualnet.ir.expr import F32
from dualnet.ir.graph import Graph, Node, Op
from dualnet.schedule import Schedule, Task
from dualnet_cpu.codegen.emitter import Emitter
from dualnet_cpu.codegen.native import routine
from dualnet_cpu.kernels.common.launch import CpuKernel, Launch, Machine
from dualnet_cpu.kernels.common.sweep import block_of, sweep
from dualnet_cpu.plan.executable import CpuExecutable
from dualnet_cpu.plan.workspace import Workspaces

_CHAINS = 12  # enough to fill two FMA units of any latency
_ROUNDS = 1 << 21
_STREAMED_BYTES = 1 << 27
_LINE = 256


@routine
def multiply_registers(e: Emitter) -> None:
    block, lanes = block_of(e), e.target.lanes(F32)
    factor = e.parameter(block.arguments, 0, F32).splat(lanes)
    chains = [e.variable(factor + index) for index in range(_CHAINS)]
    for _ in e.range(block.first_row, block.stop_row):
        for chain in chains:
            chain.value = e.fma(chain.value, factor, factor)
    e.store(block.scratch, reduce(operator.add, [chain.value for chain in chains]))


@routine
def read_memory(e: Emitter) -> None:
    block = block_of(e)
    start, total = e.parameter(block.arguments), e.variable(e.constant(0, F32, _LINE // 4))
    for line in e.range(block.first_row, block.stop_row):
        total.value += e.load(start + line * _LINE, F32, _LINE // 4)
    e.store(block.scratch, total.value)


def measure_peak(machine: Machine, workspaces: Workspaces) -> tuple[float, float]:
    """FLOP a second in registers, and bytes a second from main memory. Steps that stay in cache can beat the latter."""
    rounds, memory = _ROUNDS * machine.threads, np.ones(_STREAMED_BYTES // 4, F32)
    launches = [
        sweep(machine, multiply_registers.address(), [np.float32(0.5)], rounds, 1, rounds * _CHAINS / 2, _LINE),
        sweep(machine, read_memory.address(), [memory], _STREAMED_BYTES // _LINE, 1, _STREAMED_BYTES / 4, _LINE),
    ]

    def task(launch: Launch) -> Task:
        return Task(Node(Op(), (), (), ()), CpuKernel(name="peak", launches=lambda _: [launch]), (), (), (), 0)

    executable = CpuExecutable(Graph([], [], []), Schedule(list(map(task, launches)), []), machine, workspaces)
    arithmetic, streaming = np.min([executable.profile([]) for _ in range(5)], axis=0)
    return float(rounds * _CHAINS * 2 * machine.target.lanes(F32) / arithmetic), float(_STREAMED_BYTES / streaming)

"""A scheduled graph as a native table of steps."""

from __future__ import annotations

import ctypes
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dualnet.backend import Executable, Observation
from dualnet.backend.strides import View
from dualnet.errors import BackendError
from dualnet.ir.graph import Graph
from dualnet.ir.tensor import AnyArray
from dualnet.memory import assign_offsets
from dualnet.schedule import Schedule
from dualnet.support.progress import progress
from dualnet_cpu.host.allocation import CACHE_LINE
from dualnet_cpu.kernels.common.launch import MAX_JOBS, CpuKernel, HostLaunch, Launch, Machine
from dualnet_cpu.plan.bands import chain_launch, find_chains
from dualnet_cpu.plan.linker import FIRST_TENSOR, Linker
from dualnet_cpu.plan.workspace import Needs, Workspace, Workspaces
from dualnet_cpu.threads import loops
from dualnet_cpu.threads.loops import CANCEL, PAUSED, RESUME, START, Leg
from dualnet_cpu.threads.team import TEAM, callable_from_python


class _Part(NamedTuple):
    """Consecutive launches that run natively, or one that runs in Python."""

    first: int
    leg: np.ndarray | None
    address: int


class CpuExecutable(Executable):
    def __init__(self, graph: Graph, schedule: Schedule, machine: Machine, workspaces: Workspaces) -> None:
        self._machine, self._workspaces, self._tasks = machine, workspaces, schedule.tasks
        self._inputs = [(value.shape, value.dtype) for value in graph.inputs]
        self._outputs = [(value.shape, value.dtype) for value in graph.outputs]
        self.steps = [(task.node, task.kernel) for task in schedule.tasks]
        chains = {chain.start: chain for chain in find_chains(schedule.tasks, machine)}
        self.arena_bytes = sum(assign_offsets(schedule.arena_buffers, CACHE_LINE))
        self._linker = Linker(machine.weights, len(graph.inputs))
        self._launches: list[Launch | HostLaunch] = []
        self._owners: list[int] = []
        for index, task in enumerate(progress(self._tasks, len(self._tasks), "compiling CPU kernels", delay=2)):
            assert isinstance(task.kernel, CpuKernel)
            launches = task.kernel.launches(task)
            self._launches += launches
            self._owners += [index] * len(launches)
        self._stepwise = range(len(self._launches))
        shipped = self._add_banded(chains) if chains else self._stepwise
        self._link()
        native = [launch for launch in self._launches if isinstance(launch, Launch)]
        self._seats = min(machine.threads, max((launch.jobs for launch in native), default=1))
        scratch_bytes = max((launch.scratch for launch in native), default=0)
        bases = FIRST_TENSOR + len(graph.inputs) + len(graph.outputs)
        self._needs = Needs(self.arena_bytes, scratch_bytes, len(self._template), bases)
        self._parts = self._cut(shipped)
        self._lead = callable_from_python(loops.lead)
        TEAM.provide(workspaces.owner, self._seats - 1)

    def _add_banded(self, chains: Mapping[int, range]) -> range:
        """List the launches again, with one for each chain. `profile` and `observe` go on using the first list."""
        chained = {index for chain in chains.values() for index in chain}
        for launch, owner in list(zip(self._launches, self._owners, strict=True)):
            if owner in chains or owner not in chained:
                tasks = [self._tasks[index] for index in chains.get(owner, ())]
                self._launches.append(chain_launch(tasks, self._machine) if tasks else launch)
                self._owners.append(owner)
        return range(len(self._stepwise), len(self._launches))

    def _link(self) -> None:
        linker, end = self._linker, 0
        table: list[Any] = []
        for launch, owner in zip(self._launches, self._owners, strict=True):
            if isinstance(launch, Launch):
                assert 0 < launch.jobs <= MAX_JOBS
                end += launch.jobs
                table += [launch.loop.address(), launch.arguments, launch.jobs, end]
            else:
                table += [0, 0, 0, end]
                for view in self._tasks[owner].inputs:
                    linker.resolve(view)  # keeps its constants
        self._table = linker.add(table)
        self._template, self._slots = linker.finish()
        self._launches = [x._replace(arguments=()) if isinstance(x, Launch) else x for x in self._launches]

    def _cut(self, numbers: Sequence[int]) -> list[_Part]:
        parts = []
        words = self._template.ctypes.data, self._slots.ctypes.data, len(self._template), self._table
        for native, group in itertools.groupby(numbers, lambda number: isinstance(self._launches[number], Launch)):
            members = list(group)
            if native:
                leg = np.array(Leg(*words, members[0], members[-1] + 1, self._seats), np.int64)
                parts.append(_Part(members[0], leg, leg.ctypes.data))
            else:
                parts += [_Part(number, None, 0) for number in members]
        return parts

    def run(self, inputs: Sequence[AnyArray]) -> list[AnyArray]:
        workspace, outputs = self._begin(inputs)
        try:
            for part in self._parts:
                self._run_part(part, workspace)
        finally:
            self._workspaces.give_back(workspace)
        return outputs

    def profile(self, inputs: Sequence[AnyArray]) -> list[float]:
        workspace, _outputs = self._begin(inputs)
        seconds = np.zeros(len(self._stepwise))
        try:
            for part in self._cut(self._stepwise):
                times, start = np.zeros(len(seconds) + 1, np.int64), time.perf_counter()
                workspace.note_times_in(times)
                self._run_part(part, workspace)
                spans = np.diff(np.sort(times[times != 0])) / 1e9 if part.address else [time.perf_counter() - start]
                seconds[part.first : part.first + len(spans)] = spans
        finally:
            workspace.note_times_in(None)
            self._workspaces.give_back(workspace)
        return np.bincount(np.array(self._owners[: len(seconds)], int), seconds, len(self._tasks)).tolist()

    def observe(self, inputs: Sequence[AnyArray]) -> Iterator[Observation]:
        workspace, _outputs = self._begin(inputs)
        try:
            for owner, numbers in itertools.groupby(self._stepwise, self._owners.__getitem__):
                task = self._tasks[owner]
                read = [None if x.buffer.constant else self._array(x, workspace).copy("K") for x in task.inputs]
                for part in self._cut(list(numbers)):
                    self._run_part(part, workspace)
                yield Observation(read, [self._array(view, workspace).copy("K") for view in task.outputs])
        finally:
            self._workspaces.give_back(workspace)

    def _begin(self, inputs: Sequence[Any]) -> tuple[Workspace, list[Any]]:
        for array, (shape, dtype) in zip(inputs, self._inputs, strict=True):  # the kernels check nothing
            if array.shape != shape or array.dtype != dtype or not array.flags.c_contiguous:
                raise BackendError(f"the plan needs a dense {dtype} {shape}, but got {array.dtype} {array.shape}")
        TEAM.provide(self._workspaces.owner, self._seats - 1)
        try:
            outputs = [np.empty(shape, dtype) for shape, dtype in self._outputs]
            workspace = self._workspaces.borrow(self._needs)
        except MemoryError as error:
            raise BackendError(f"there is not enough memory for this run: {error}") from error
        workspace.bases[FIRST_TENSOR : self._needs.bases] = [array.ctypes.data for array in (*inputs, *outputs)]
        return workspace, outputs

    def _run_part(self, part: _Part, workspace: Workspace) -> None:
        if not part.address:
            launch, task = self._launches[part.first], self._tasks[self._owners[part.first]]
            assert isinstance(launch, HostLaunch)
            with task.node.blamed():
                launch.function(*([self._array(x, workspace) for x in side] for side in (task.inputs, task.outputs)))
            return
        try:
            status = self._lead(workspace.address, part.address, START)
            while status == PAUSED:  # Python handles signals here
                status = self._lead(workspace.address, part.address, RESUME)
        except BaseException:
            self._lead(workspace.address, part.address, CANCEL)
            raise
        if status:
            launch = self._launches[status - 1]
            with self._tasks[self._owners[status - 1]].node.blamed():
                raise launch.error() if isinstance(launch, Launch) and launch.error else BackendError("a kernel failed")

    def _array(self, view: View, workspace: Workspace) -> np.ndarray:
        """The tensor where it lies."""
        slot, offset = self._linker.resolve(view.buffer)
        memory: Any = (ctypes.c_byte * view.buffer.nbytes).from_address(workspace.bases[slot] + offset)
        return view.read_from(memory)

"""A scheduled graph as a native table of steps."""

from __future__ import annotations

import copy
import ctypes
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dualnet.backend import Executable, Observation, Repetition
from dualnet.backend.rooms import grow_outputs, growing_outputs
from dualnet.backend.strides import View
from dualnet.errors import BackendError
from dualnet.ir.graph import Graph
from dualnet.ir.sizes import Binding, evaluator, holds_symbols, largest, pinned, same
from dualnet.ir.tensor import AnyArray
from dualnet.memory import assign_offsets
from dualnet.schedule import Schedule
from dualnet_cpu.codegen.native import compiled_together
from dualnet_cpu.host.allocation import CACHE_LINE
from dualnet_cpu.kernels.common.launch import MAX_JOBS, CpuKernel, HostLaunch, Launch, Machine
from dualnet_cpu.plan.bands import chain_launch, chain_pays, find_chains
from dualnet_cpu.plan.linker import FIRST_TENSOR, Linker
from dualnet_cpu.plan.turnover import Turnover
from dualnet_cpu.plan.workspace import Needs, Workspace, Workspaces
from dualnet_cpu.threads import loops, turns
from dualnet_cpu.threads.loops import CANCEL, PAUSED, RESUME, START, Leg, Step
from dualnet_cpu.threads.team import TEAM, callable_from_python


class _Part(NamedTuple):
    """Consecutive launches that run natively, or one that runs in Python."""

    first: int
    leg: np.ndarray | None
    address: int


class CpuExecutable(Executable):
    def __init__(self, graph: Graph, schedule: Schedule, machine: Machine, workspaces: Workspaces) -> None:
        self._machine, self._workspaces, self._tasks = machine, workspaces, schedule.tasks
        self.steps = [(task.node, task.kernel) for task in schedule.tasks]
        self._growing = growing_outputs(graph, schedule.tasks)
        chains = {chain.start: chain for chain in find_chains(schedule.tasks, machine)}
        self.arena_bytes = sum(assign_offsets(schedule.arena_buffers, CACHE_LINE))
        self._launches: list[Launch | HostLaunch]
        self._linker = Linker(machine.weights, len(graph.inputs))
        self._launches, self._shipped = compiled_together(partial(self._list_launches, chains))
        scratch_bytes = largest(0, *(launch.scratch for launch in self._launches if isinstance(launch, Launch)))
        self._link()
        ports = [[(value.shape, value.dtype) for value in side] for side in (graph.inputs, graph.outputs)]
        self._measure = evaluator([*ports, self.arena_bytes, scratch_bytes])
        self._lead = callable_from_python(loops.lead)
        if not self._template.free_places.size and not holds_symbols([*ports, self.arena_bytes, scratch_bytes]):
            self._bind(Binding(()))

    def at(self, binding: Binding) -> Executable:
        bound = copy.copy(self)
        bound._bind(binding)
        return bound

    def _bind(self, binding: Binding) -> None:
        self._binding = binding
        self._inputs, self._outputs, self.arena_bytes, scratch_bytes = self._measure(binding)
        self._words, self._arrays = self._template.fill(binding)
        steps = self._words[self._table // 8 :].reshape(-1, len(Step._fields))
        jobs = steps[:, Step._fields.index("jobs")]
        np.cumsum(jobs, out=steps[:, Step._fields.index("end")])
        assert jobs.max(initial=0) <= MAX_JOBS
        self._seats = min(self._machine.threads, int(jobs.max(initial=1)))
        self._last_shared = int(np.flatnonzero(jobs > 1).max(initial=0))
        bases = FIRST_TENSOR + len(self._inputs) + len(self._outputs)
        self._needs = Needs(self.arena_bytes, scratch_bytes, len(self._words), bases)
        self._parts = self._cut(self._shipped)

    def _list_launches(self, chains: Mapping[int, range]) -> tuple[list[Launch | HostLaunch], range]:
        """All launches, and the numbers of those that `run` takes.

        The launches hold the packed weights. `compiled_together` keeps a first result while it builds the second, which
        therefore packs nothing again.
        """
        self._launches = []
        self._owners: list[int] = []
        for index, task in enumerate(self._tasks):
            assert isinstance(task.kernel, CpuKernel)
            launches = task.kernel.launches(task)
            self._launches += launches
            self._owners += [index] * len(launches)
        self._stepwise = range(len(self._launches))
        shipped = self._add_banded(chains) if chains else self._stepwise
        team = loops.lead, loops.work, loops.serve, loops.dismiss
        for loop in {*team, *(x.loop for x in self._launches if isinstance(x, Launch))}:
            loop.address()
        return self._launches, shipped

    def _add_banded(self, chains: Mapping[int, range]) -> range:
        """List the launches again, with one for each chain. `profile` and `observe` go on using the first list."""
        chain_of = {index: chain for chain in chains.values() for index in chain}
        banded = {
            chain: chain_pays([self._tasks[index] for index in chain], self._machine) for chain in chains.values()
        }
        for launch, owner in list(zip(self._launches, self._owners, strict=True)):
            ways = [(launch, 1 - banded[chain_of[owner]] if owner in chain_of else 1)]
            if owner in chains:
                tasks = [self._tasks[index] for index in chains[owner]]
                ways.append((chain_launch(tasks, self._machine), banded[chains[owner]]))
            for way, taken in ways:  # a request's sizes take one way, and leave the other without jobs
                if not same(taken, 0):
                    self._launches.append(way._replace(jobs=way.jobs * taken) if isinstance(way, Launch) else way)
                    self._owners.append(owner)
        return range(len(self._stepwise), len(self._launches))

    def _link(self) -> None:
        table: list[Any] = []
        for launch, owner in zip(self._launches, self._owners, strict=True):
            if isinstance(launch, Launch):
                table += [launch.loop.address(), launch.arguments, launch.jobs, 0]
            else:
                table += [0, 0, 0, 0]
                node = self._tasks[owner].node
                pinned((node.op, [value.shape for value in node.inputs + node.outputs]))  # its function may hold them
                for view in self._tasks[owner].inputs:
                    self._linker.resolve(view)  # keeps its constants
        self._table = self._linker.add(table)
        self._template, self._slots = self._linker.finish()
        self._launches = [x._replace(arguments=()) if isinstance(x, Launch) else x for x in self._launches]
        self._in_python = [number for number, x in enumerate(self._launches) if not isinstance(x, Launch)]

    def _cut(self, numbers: range) -> list[_Part]:
        parts, first = [], numbers.start
        words = self._words.ctypes.data, self._slots.ctypes.data, len(self._words), self._table
        for stop in [*(number for number in self._in_python if number in numbers), numbers.stop]:
            if first < stop:
                leg = np.array(Leg(*words, first, stop, self._seats, self._last_shared), np.int64)
                parts.append(_Part(first, leg, leg.ctypes.data))
            if stop < numbers.stop:
                parts.append(_Part(stop, None, 0))
            first = stop + 1
        return parts

    def run(self, inputs: Sequence[AnyArray]) -> list[AnyArray]:
        workspace, outputs = self._begin(inputs)
        try:
            for part in self._parts:
                self._run_part(part, workspace)
        finally:
            self._workspaces.give_back(workspace)
        return outputs

    def repeat(self, inputs: Sequence[Any], repetition: Repetition) -> tuple[list[AnyArray], int] | None:
        if len(self._parts) != 1 or not self._parts[0].address:
            return None
        turn = Turnover(inputs, self._outputs, repetition, loops.lead.address())
        workspace, _ = self._begin(turn.first_inputs, turn.outputs)
        lead_turns, leg = callable_from_python(turns.lead_turns), self._parts[0].address
        try:
            self._drive(lambda request: lead_turns(workspace.address, leg, turn.address, request))
        finally:
            self._workspaces.give_back(workspace)
        return turn.results()

    def profile(self, inputs: Sequence[AnyArray]) -> list[float]:
        workspace, _outputs = self._begin(inputs)
        seconds = np.zeros(len(self._stepwise))
        try:
            for part in self._cut(self._stepwise):
                times, start = np.zeros(len(seconds) + 1, np.int64), time.perf_counter()
                workspace.note_times_in(times)
                self._run_part(part, workspace)
                ends = np.maximum.accumulate(times[part.first :])  # a launch without jobs notes no time
                spans = np.diff(ends) / 1e9 if part.address else [time.perf_counter() - start]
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
                own = list(numbers)
                for part in self._cut(range(own[0], own[-1] + 1)):
                    self._run_part(part, workspace)
                yield Observation(read, [self._array(view, workspace).copy("K") for view in task.outputs])
        finally:
            self._workspaces.give_back(workspace)

    def _begin(self, inputs: Sequence[Any], outputs: list[Any] | None = None) -> tuple[Workspace, list[Any]]:
        for array, (shape, dtype) in zip(inputs, self._inputs, strict=True):  # the kernels check nothing
            if array.shape != shape or array.dtype != dtype or not array.flags.c_contiguous:
                raise BackendError(f"the plan needs a dense {dtype} {shape}, but got {array.dtype} {array.shape}")
        TEAM.provide(self._workspaces.owner, self._seats - 1)
        try:
            outputs = outputs or grow_outputs(self._growing, inputs, self._outputs, np.empty)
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
        self._drive(partial(self._lead, workspace.address, part.address))

    def _drive(self, lead: Callable[[int], int]) -> None:
        try:
            status = lead(START)
            while status < 0:  # Python handles signals here
                status = lead(RESUME if status == PAUSED else START)
        except BaseException:
            lead(CANCEL)
            raise
        if status:
            launch = self._launches[status - 1]
            with self._tasks[self._owners[status - 1]].node.blamed():
                error = self._binding.resolve(launch.error) if isinstance(launch, Launch) else None
                raise error() if error else BackendError("a kernel failed")

    def _array(self, view: View, workspace: Workspace) -> np.ndarray:
        """The tensor where it lies."""
        (slot, offset), nbytes = self._binding.resolve((self._linker.resolve(view.buffer), view.buffer.nbytes))
        memory: Any = (ctypes.c_byte * nbytes).from_address(workspace.bases[slot] + offset)
        return self._binding.resolve(view).read_from(memory)

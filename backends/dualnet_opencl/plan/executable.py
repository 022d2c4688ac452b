"""A graph as a table of launches, with its weights on the device."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import numpy as np
import pyopencl as cl

from dualnet.backend import Executable, Kernel, KernelFailure, Observation, Repetition
from dualnet.backend.rooms import grow_outputs, growing_outputs
from dualnet.backend.strides import Buffer, View, dense_strides
from dualnet.backend.words import Words
from dualnet.errors import BackendError, DualnetError, UnsupportedError
from dualnet.ir.constant import WeightStore
from dualnet.ir.graph import Graph, Node
from dualnet.ir.sizes import Binding, evaluator, holds_symbols, whole
from dualnet.ir.tensor import AnyArray
from dualnet.limits import Limits
from dualnet.memory import assign_offsets
from dualnet.schedule import Task, schedule
from dualnet_opencl.codegen.images import geometry
from dualnet_opencl.codegen.launch import MAX_ELEMENTS, Launch
from dualnet_opencl.device.probe import create_image
from dualnet_opencl.device.target import Target
from dualnet_opencl.driver.forks import keep_in_children
from dualnet_opencl.driver.native import LaunchTable
from dualnet_opencl.driver.runtime import Allocation, ClArray, Runtime, driver_call
from dualnet_opencl.kernels.elementwise import copier, copy_launch
from dualnet_opencl.plan.building import build_steps
from dualnet_opencl.plan.foresight import Foresight
from dualnet_opencl.plan.workspace import Workspace, WorkspacePool

_ALIGNMENT, _VECTOR_BYTES = 256, 16
_MAX_ARENA_BYTES = 1 << 31
_BRIEF_SECONDS = 0.2
"""A run that will be this quick is enqueued whole. Others go launch by launch, so that Ctrl-C can stop them."""
_QUICK_SECONDS = 0.01
"""Up to there, starting the next run early gains more than is lost when the last of them proves needless."""
_Port = tuple[str, int]
"""An input, an output or an arena, and its index: memory that may differ from one run to the next."""
_ImageSlot = tuple[str, tuple[int, ...], int, int]
"""Storage, extent, bytes of a channel, and a number among the images that are alike."""


@dataclass(frozen=True)
class Resources:
    """What all the plans of one network share."""

    runtime: Runtime
    target: Target
    limits: Limits
    share_buffers: bool
    weights: WeightStore
    workspaces: WorkspacePool
    foresight: Foresight


@dataclass(frozen=True)
class _Kernels:
    table: LaunchTable
    images: dict[_ImageSlot, Any]
    serials: dict[_Port, int] = field(default_factory=dict)
    """Of the allocations that its ports are set to."""


@dataclass(eq=False)
class _Pace:
    """The last run of an executable, or of any that `at` has made of it."""

    seconds: float = math.inf
    touched_bytes: int = 0


class ClExecutable(Executable):
    _arena_sizes: list[int]

    def __init__(self, resources: Resources, graph: Graph, kernels: Mapping[Node, Kernel]) -> None:
        self._resources, self._runtime, self._pool = resources, resources.runtime, resources.workspaces
        self._tasks = schedule(graph, kernels, copier, resources.share_buffers).tasks
        self.steps = [(task.node, task.kernel) for task in self._tasks]
        self._growing = growing_outputs(graph, self._tasks)
        self._launches: list[Launch] = []
        self._programs: list[Any] = []
        self._launches_of: list[range] = []
        self._step_of: list[int] = []
        with driver_call("building a plan's kernels"):
            for step, built in enumerate(build_steps(self._tasks, resources.target, self._runtime.programs)):
                self._launches += [launch for launch, _ in built]
                self._programs += [program for _, program in built]
                self._launches_of.append(range(len(self._step_of), len(self._launches)))
                self._step_of += [step] * len(built)
        arguments = [(i, k, view) for i, launch in enumerate(self._launches) for k, view in enumerate(launch.views)]
        self._plan_memory([(self._step_of[i], view) for i, _, view in arguments])
        self._ports: dict[_Port, list[tuple[int, int]]] = {}
        for number, index, view in arguments:
            if view.buffer.role != "constant" and view.storage == "buffer":
                self._ports.setdefault((view.buffer.role, view.buffer.index), []).append((number, index))
        self._may_fail = any(launch.error is not None for launch in self._launches)
        with driver_call("preparing a plan"):
            self._runtime.programs.get(list(resources.foresight.launches(self._tasks)))
            self._weights = {view.buffer: self._upload(view) for _, _, view in arguments if view.buffer.constant}
        self._pace = _Pace()
        self._template = _words_of(self._launches)
        port_bytes = sum(value.nbytes for value in graph.inputs + graph.outputs)
        sizes = [[(x.shape, x.dtype) for x in graph.outputs], self._arena_sizes, self.arena_bytes, port_bytes]
        self._measure = evaluator(sizes)
        if not self._template.free_places.size and not holds_symbols(sizes):
            self._set_sizes(Binding(()))
        keep_in_children(self)

    def at(self, binding: Binding) -> Executable:
        bound = self.__copy__()
        bound._set_sizes(binding)
        return bound

    def _set_sizes(self, binding: Binding) -> None:
        self._sizes = binding
        self._output_types, self._arena_sizes, self.arena_bytes, port_bytes = self._measure(binding)
        self._touched_bytes = self.arena_bytes + port_bytes
        try:
            self._words = self._template.fill(binding)[0]
        except OverflowError as error:
            raise _too_many(error) from None

    @property
    def _is_brief(self) -> bool:
        return self._ends_within(_BRIEF_SECONDS)

    @property
    def is_quick(self) -> bool:
        return self._ends_within(_QUICK_SECONDS)

    def _ends_within(self, seconds: float) -> bool:
        """A run's time may grow with the square of its sizes, as attention's does."""
        return self._pace.seconds * self._touched_bytes**2 < seconds * self._pace.touched_bytes**2

    def _plan_memory(self, uses: list[tuple[int, View]]) -> None:
        for step, view in uses:
            if view.buffer.first < 0:  # a temporary
                view.buffer.first = view.buffer.last = step
        uses = uses + [(step, view) for step, task in enumerate(self._tasks) for view in task.inputs + task.outputs]
        activations = {view.buffer: view for _, view in uses if view.buffer.role == "arena"}
        plain = [buffer for buffer in activations if buffer.storage == "buffer"]
        capacity = min(self._resources.target.max_buffer_bytes, _MAX_ARENA_BYTES)
        self._arena_sizes = assign_offsets(plain, _ALIGNMENT, capacity)
        self._image_slots = _assign_images(view for view in activations.values() if view.storage != "buffer")
        images = {slot: buffer.nbytes for buffer, slot in self._image_slots.items()}
        self.arena_bytes = sum(self._arena_sizes) + sum(images.values())
        self._resources.limits.check("memory", self.arena_bytes, "the byte size of a plan's activations")

    def _upload(self, view: View) -> Allocation:
        def upload(array: np.ndarray) -> Allocation:
            allocation = Allocation(self._runtime, max(view.buffer.nbytes, 1))
            self._runtime.write(allocation.buffer, array)
            return allocation

        assert view.buffer.constant is not None
        return self._resources.weights.get(view.buffer.constant, "buffer", upload)

    def run(self, inputs: Sequence[AnyArray]) -> list[AnyArray]:
        with driver_call("running a plan"), self._pool.seat(), self._pool.take() as workspace:
            kernels, outputs = self._begin(workspace, inputs)
            start = time.perf_counter()
            if self._is_brief:
                kernels.table.run(workspace.queue, waits=not self._may_fail)
            else:
                self._run_watched(workspace, workspace.queue, kernels.table, range(len(self._launches)))
            failure = workspace.take_failure() if self._may_fail else None
            self._pace.seconds, self._pace.touched_bytes = time.perf_counter() - start, self._touched_bytes
        self._raise(failure)
        return list(outputs)

    def enqueue(self, workspace: Workspace, inputs: Sequence[AnyArray]) -> list[ClArray]:
        """`run` without the wait, and without a look at the workspace's failure."""
        kernels, outputs = self._begin(workspace, inputs)
        kernels.table.run(workspace.queue, waits=False)
        return outputs

    def repeat(self, inputs: Sequence[AnyArray], repetition: Repetition) -> tuple[list[AnyArray], int] | None:
        """The host enqueues turn after turn without waiting. That rules out a condition, which it must read."""
        turns, piled = repetition.turns, repetition.piled
        types = [((turns,) * (i in piled) + shape, dtype) for i, (shape, dtype) in enumerate(self._output_types)]
        moving = {("input", i): (inputs[i].shape, inputs[i].dtype) for i in repetition.scanned}
        moving |= {("output", index): types[index] for index in piled}
        strides = self._strides_of_words({port: math.prod(shape[1:]) for port, (shape, _) in moving.items()})
        is_too_long = any(math.prod(shape) > MAX_ELEMENTS for shape, _ in moving.values())
        if repetition.condition is not None or strides is None or is_too_long:
            return None
        with driver_call("running a loop"), self._pool.seat(), self._pool.take() as workspace:
            kernels, outputs = self._begin(workspace, inputs, types)
            table = kernels.table
            spares = {output: ClArray(self._runtime, *types[output]) for output in repetition.carried}
            workspace.tensors = (inputs, outputs, spares)
            patience, start = 1, time.perf_counter()
            for turn in range(turns):
                if turn:
                    for output, index in repetition.carried.items():
                        outputs[output], spares[output] = spares[output], outputs[output]
                        self._set_port(kernels, ("input", index), spares[output].allocation)
                        self._set_port(kernels, ("output", output), outputs[output].allocation)
                    table.set_sizes(self._words + turn * strides)
                waits = turn + 1 in (patience, turns)  # now and then, for Ctrl-C to be heard
                table.run(workspace.queue, waits)
                if waits:
                    patience += max(1, int(patience * _BRIEF_SECONDS / (time.perf_counter() - start)))
            failure = workspace.take_failure() if self._may_fail else None
        self._raise(failure)
        return list(outputs), turns

    def _strides_of_words(self, elements: Mapping[_Port, int]) -> np.ndarray | None:
        """What a turn adds to each word, if these ports move by so many elements. None if vectors would misalign."""
        strides = [np.zeros(len(self._launches), np.int32)]
        for launch in self._launches:
            strides.append(np.zeros(launch.word_count, np.int32))
            for place, view in launch.offsets:
                step = strides[-1][place] = elements.get((view.buffer.role, view.buffer.index), 0)
                if step * view.dtype.itemsize % _VECTOR_BYTES and place not in launch.by_elements:
                    return None
        return np.concatenate(strides)

    def _set_port(self, kernels: _Kernels, port: _Port, allocation: Allocation) -> None:
        if kernels.serials.pop(port, None) != allocation.serial:
            for launch, argument in self._ports.get(port, ()):
                kernels.table.set_memory(launch, argument, allocation.buffer)
        kernels.serials[port] = allocation.serial

    def profile(self, inputs: Sequence[AnyArray]) -> list[float]:
        seconds = [0.0] * len(self.steps)
        with driver_call("profiling a plan"), self._pool.seat(), self._pool.take() as workspace:
            table, queue = self._begin(workspace, inputs)[0].table, workspace.timing_queue
            events = self._run_watched(workspace, queue, table, range(len(self._launches)))
            for step, launches in enumerate(self._launches_of):  # the gaps between a step's launches count too
                seconds[step] = (events[launches[-1]].profile.end - events[launches[0]].profile.start) * 1e-9
            failure = workspace.take_failure() if self._may_fail else None
        self._raise(failure)
        return seconds

    def observe(self, inputs: Sequence[AnyArray]) -> Iterator[Observation]:
        with driver_call("running a plan"), self._pool.take() as workspace:
            kernels, outputs = self._begin(workspace, inputs)
            ports = {"input": inputs, "output": outputs}

            def read(view: View) -> np.ndarray:
                buffer = view.buffer
                if buffer.role in ports:
                    return self._read(
                        workspace, view, cast(ClArray, ports[buffer.role][buffer.index]).allocation.buffer
                    )
                return self._read(workspace, view, self._memory(buffer, workspace, kernels.images))

            for step, task in enumerate(self._tasks):
                before = _read_inputs(task, read)
                self._run_watched(workspace, workspace.queue, kernels.table, self._launches_of[step])
                self._raise(workspace.take_failure() if self._may_fail else None)
                yield Observation(before, [read(view) for view in task.outputs])

    def _begin(
        self, workspace: Workspace, inputs: Sequence[AnyArray], types: Sequence[Any] = ()
    ) -> tuple[_Kernels, list[ClArray]]:
        workspace.reserve(self._arena_sizes)
        kernels = workspace.kernels.get(self._pace) or self._bind(workspace)
        kernels.table.set_sizes(self._words)
        allocate = partial(ClArray, self._runtime)
        outputs = grow_outputs({} if types else self._growing, inputs, types or self._output_types, allocate)
        workspace.tensors = (inputs, outputs)
        arrays: dict[str, Any] = {"input": inputs, "output": outputs}
        for port in self._ports:
            role, index = port
            self._set_port(kernels, port, arrays[role][index].allocation if role in arrays else workspace.arenas[index])
        return kernels, outputs

    def _bind(self, workspace: Workspace) -> _Kernels:
        """Every argument but the sizes and the ports is set here, once."""
        table = _launch_table(self._programs, self._launches)
        images = {slot: create_image(self._runtime.context, *slot[:3]) for slot in set(self._image_slots.values())}
        for number, launch in enumerate(self._launches):
            for index, view in enumerate(launch.views):
                if view.buffer.role == "constant" or view.storage != "buffer":
                    table.set_memory(number, index, self._memory(view.buffer, workspace, images))
            if launch.error is not None:
                table.set_memory(number, len(launch.views), workspace.failure)
        kernels = workspace.kernels[self._pace] = _Kernels(table, images)
        return kernels

    def _memory(self, buffer: Buffer, workspace: Workspace, images: Mapping[_ImageSlot, Any]) -> Any:
        if buffer.role == "constant":
            return self._weights[buffer].buffer
        return (
            workspace.arenas[buffer.index].buffer
            if buffer.storage == "buffer"
            else images[self._image_slots[buffer]][0]
        )

    def _run_watched(
        self, workspace: Workspace, queue: cl.CommandQueue, table: LaunchTable, launches: Iterable[int]
    ) -> list[cl.Event]:
        """Checks each launch's own status, where some drivers report failures that they report nowhere else."""
        ahead = len(self._launches) if self._is_brief else 1
        events: list[cl.Event] = []
        for launch in launches:
            try:
                events.append(table.enqueue(queue, launch))
            except BackendError as error:
                raise KernelFailure(str(error), [self.steps[self._step_of[launch]]]) from error
            if len(events) > ahead:
                workspace.wait(queue, events[-1 - ahead])
        for event in events[-ahead:]:
            workspace.wait(queue, event)
        return events

    def _raise(self, failed_launch: int | None) -> None:
        if failed_launch is not None:
            node, pattern = (
                self.steps[self._step_of[failed_launch]][0],
                self._sizes.resolve(self._launches[failed_launch].error),
            )
            assert isinstance(pattern, DualnetError)
            with node.blamed():
                raise type(pattern)(*pattern.args)  # once Dask is imported, `copy.copy` shares an error's attributes

    def _read(self, workspace: Workspace, view: View, memory: Any) -> np.ndarray:
        view, nbytes, offset = self._sizes.resolve((view, view.buffer.nbytes, view.buffer.offset))
        view = replace(view, buffer=replace(view.buffer, nbytes=nbytes, offset=offset))
        if view.storage == "buffer":
            content = np.empty(nbytes, np.uint8)
            if content.size:
                cl.enqueue_copy(workspace.queue, content, memory, src_offset=offset)
            return view.read_from(content)
        array = ClArray(self._runtime, view.shape, view.dtype)
        dense = View(Buffer("output", view.buffer.nbytes), view.dtype, view.shape, dense_strides(view.shape))
        launch = copy_launch(view, dense, self._resources.target)
        (program,) = self._runtime.programs.get([launch])
        if isinstance(program, BackendError):
            raise program
        table = _launch_table([program.handle], [launch])
        for index, argument in enumerate(launch.views):
            table.set_memory(0, index, array.allocation.buffer if argument is dense else memory)
        table.set_sizes(_words_of([launch]).fill(self._sizes)[0])
        table.run(workspace.queue)
        return array.download()


def _read_inputs(task: Task, read: Any) -> list[np.ndarray | None]:
    return [None if value.constant else read(view) for value, view in zip(task.node.inputs, task.inputs, strict=True)]


def _launch_table(programs: Sequence[Any], launches: Sequence[Launch]) -> LaunchTable:
    return LaunchTable(
        [
            (program, x.name, x.group_size, len(x.views) + (x.error is not None), x.word_count)
            for program, x in zip(programs, launches, strict=True)
        ]
    )


def _words_of(launches: Sequence[Launch]) -> Words:
    """Each launch's number of groups, and then each one's argument `n`."""
    arguments = (word for number, launch in enumerate(launches) for word in launch.words(number))
    try:
        return Words([*(whole(launch.group_count) for launch in launches), *arguments], np.int32)
    except OverflowError as error:
        raise _too_many(error) from None


def _too_many(error: OverflowError) -> UnsupportedError:
    return UnsupportedError(f"an OpenCL kernel cannot count that far with 32 bits: {error}")


def _assign_images(views: Iterable[View]) -> dict[Buffer, _ImageSlot]:
    """Images have no offsets, so tensors of one extent and type take turns in whole images."""
    busy_until: dict[_ImageSlot, int] = {}
    slots = {}
    for view in sorted(views, key=lambda view: view.buffer.first):
        kind, number = (view.storage, geometry(view.shape, view.storage).extent, view.dtype.itemsize), 0
        while busy_until.get((*kind, number), -1) >= view.buffer.first:
            number += 1
        slots[view.buffer], busy_until[*kind, number] = (*kind, number), view.buffer.last
    return slots

"""A graph as a table of launches, with its weights on the device."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import pyopencl as cl

from dualnet.backend import Executable, Kernel, KernelFailure, Observation
from dualnet.backend.strides import Buffer, View, dense_strides
from dualnet.errors import BackendError
from dualnet.ir.constant import WeightStore
from dualnet.ir.graph import Graph, Node
from dualnet.ir.tensor import AnyArray
from dualnet.limits import Limits
from dualnet.memory import assign_offsets
from dualnet.schedule import Task, schedule
from dualnet_opencl.codegen.images import geometry
from dualnet_opencl.codegen.launch import Launch
from dualnet_opencl.device.probe import create_image
from dualnet_opencl.device.target import Target
from dualnet_opencl.driver.forks import keep_in_children
from dualnet_opencl.driver.native import LaunchTable
from dualnet_opencl.driver.runtime import Allocation, ClArray, Runtime, driver_call
from dualnet_opencl.kernels.elementwise import copier, copy_launch
from dualnet_opencl.plan.building import build_steps
from dualnet_opencl.plan.foresight import Foresight
from dualnet_opencl.plan.workspace import Workspace, WorkspacePool

_ALIGNMENT = 256
_MAX_ARENA_BYTES = 1 << 31
_BRIEF_SECONDS = 0.2
"""A plan that has run this quickly is enqueued whole. Others go launch by launch, so that Ctrl-C can stop them."""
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
class _Binding:
    table: LaunchTable
    images: dict[_ImageSlot, Any]


class ClExecutable(Executable):
    def __init__(self, resources: Resources, graph: Graph, kernels: Mapping[Node, Kernel]) -> None:
        self._resources, self._runtime, self._pool = resources, resources.runtime, resources.workspaces
        self._output_types = [(value.shape, value.dtype) for value in graph.outputs]
        self._tasks = schedule(graph, kernels, copier, resources.share_buffers).tasks
        self.steps = [(task.node, task.kernel) for task in self._tasks]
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
        self._ports = [(i, k, view.buffer) for i, k, view in arguments if view.buffer.role in ("input", "output")]
        self._may_fail = any(launch.error for launch in self._launches)
        self._plan_memory([(self._step_of[i], view) for i, _, view in arguments])
        with driver_call("preparing a plan"):
            self._runtime.programs.get(list(resources.foresight.launches(self._tasks)))
            self._weights = {view.buffer: self._upload(view) for _, _, view in arguments if view.buffer.constant}
        self._is_brief = False
        keep_in_children(self)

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
        with driver_call("running a plan"), self._pool.seat(), self._pool.borrow() as workspace:
            binding, outputs = self._begin(workspace, inputs)
            start = time.perf_counter()
            if self._is_brief:
                binding.table.run(workspace.queue)
            else:
                self._run_watched(workspace, workspace.queue, binding.table, range(len(self._launches)))
            self._is_brief = time.perf_counter() - start < _BRIEF_SECONDS
            failure = workspace.take_failure() if self._may_fail else None
        self._raise(failure)
        return list(outputs)

    def profile(self, inputs: Sequence[AnyArray]) -> list[float]:
        seconds = [0.0] * len(self.steps)
        with driver_call("profiling a plan"), self._pool.seat(), self._pool.borrow() as workspace:
            table, queue = self._begin(workspace, inputs)[0].table, workspace.timing_queue
            events = self._run_watched(workspace, queue, table, range(len(self._launches)))
            for step, launches in enumerate(self._launches_of):  # the gaps between a step's launches count too
                seconds[step] = (events[launches[-1]].profile.end - events[launches[0]].profile.start) * 1e-9
            failure = workspace.take_failure() if self._may_fail else None
        self._raise(failure)
        return seconds

    def observe(self, inputs: Sequence[AnyArray]) -> Iterator[Observation]:
        with driver_call("running a plan"), self._pool.borrow() as workspace:
            binding, outputs = self._begin(workspace, inputs)
            ports = {"input": inputs, "output": outputs}

            def read(view: View) -> np.ndarray:
                buffer = view.buffer
                if buffer.role in ports:
                    return self._read(
                        workspace, view, cast(ClArray, ports[buffer.role][buffer.index]).allocation.buffer
                    )
                return self._read(workspace, view, self._memory(buffer, workspace, binding.images))

            for step, task in enumerate(self._tasks):
                before = _read_inputs(task, read)
                self._run_watched(workspace, workspace.queue, binding.table, self._launches_of[step])
                self._raise(workspace.take_failure() if self._may_fail else None)
                yield Observation(before, [read(view) for view in task.outputs])

    def _begin(self, workspace: Workspace, inputs: Sequence[AnyArray]) -> tuple[_Binding, list[ClArray]]:
        binding = workspace.bindings.get(self) or self._bind(workspace)
        outputs = [ClArray(self._runtime, *kind) for kind in self._output_types]
        workspace.tensors = (inputs, outputs)
        for launch, index, buffer in self._ports:
            array = cast(ClArray, (inputs if buffer.role == "input" else outputs)[buffer.index])
            binding.table.set_memory(launch, index, array.allocation.buffer)
        return binding, outputs

    def _bind(self, workspace: Workspace) -> _Binding:
        """Every argument but the plan's inputs and outputs is set here, once."""
        workspace.reserve(self._arena_sizes)
        table = _launch_table(self._programs, self._launches)
        images = {slot: create_image(self._runtime.context, *slot[:3]) for slot in set(self._image_slots.values())}
        for number, launch in enumerate(self._launches):
            for index, view in enumerate(launch.views):
                if view.buffer.role in ("arena", "constant"):
                    table.set_memory(number, index, self._memory(view.buffer, workspace, images))
            if launch.error:
                table.set_memory(number, len(launch.views), workspace.failure)
            table.set_bytes(number, len(launch.views) + bool(launch.error), launch.packed_sizes(number))
        binding = workspace.bindings[self] = _Binding(table, images)
        return binding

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
            node, pattern = self.steps[self._step_of[failed_launch]][0], self._launches[failed_launch].error
            assert pattern is not None
            with node.blamed():
                raise type(pattern)(*pattern.args)  # once Dask is imported, `copy.copy` shares an error's attributes

    def _read(self, workspace: Workspace, view: View, memory: Any) -> np.ndarray:
        if view.storage == "buffer":
            content = np.empty(view.buffer.nbytes, np.uint8)
            if content.size:
                cl.enqueue_copy(workspace.queue, content, memory, src_offset=view.buffer.offset)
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
        table.set_bytes(0, len(launch.views), launch.packed_sizes(0))
        table.run(workspace.queue)
        return array.download()


def _read_inputs(task: Task, read: Any) -> list[np.ndarray | None]:
    return [None if value.constant else read(view) for value, view in zip(task.node.inputs, task.inputs, strict=True)]


def _launch_table(programs: Sequence[Any], launches: Sequence[Launch]) -> LaunchTable:
    pairs = zip(programs, launches, strict=True)
    return LaunchTable([(program, launch.name, launch.group_count, launch.group_size) for program, launch in pairs])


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

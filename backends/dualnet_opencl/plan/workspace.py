"""What one run needs for itself: a queue and room for activations. All the plans of a network share a few."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from dualnet.errors import BackendError
from dualnet.support.locks import cached_property
from dualnet_opencl.driver.forks import keep_in_children
from dualnet_opencl.driver.native import Mailbox
from dualnet_opencl.driver.runtime import Allocation, Runtime

MAX_WORKSPACES = 4
NO_FAILURE = np.iinfo(np.int32).max
_interrupted: list[tuple[cl.Event, object]] = []
"""The memory of runs that were given up, which must stay as it is until the device has finished with it."""


class Workspace:
    def __init__(self, runtime: Runtime, pool: WorkspacePool) -> None:
        self._runtime, self._pool = runtime, weakref.ref(pool)
        self.queue = cl.CommandQueue(runtime.context)
        self.arenas: list[Allocation] = []
        self.kernels: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """Each plan's kernel objects."""
        self.tensors: object = None
        """The inputs and outputs of the run in progress."""
        self._markers: list[cl.Event] = []
        """The events of `abandon`, held here so that a forked child keeps them too."""
        keep_in_children(self)

    def __enter__(self) -> Workspace:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None and (pool := self._pool()):
            pool.give_back(self)
        elif kind is not GeneratorExit:  # which comes between steps, with nothing in flight
            self.abandon()

    @cached_property
    def timing_queue(self) -> cl.CommandQueue:
        return cl.CommandQueue(self._runtime.context, properties=cl.command_queue_properties.PROFILING_ENABLE)

    @cached_property
    def failure(self) -> cl.Buffer:
        """Holds the number of the first launch that has failed a check."""
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        return cl.Buffer(self._runtime.context, flags, hostbuf=np.array([NO_FAILURE], np.int32))

    @cached_property
    def mailboxes(self) -> list[Mailbox]:
        """Two for each of a relay's runs."""
        return [Mailbox(row) for row in self._runtime.pinned(32).reshape(4, 8)]

    def take_failure(self) -> int | None:
        """Waits for the queue. Enqueued behind the launches, the read costs no second round trip to the device."""
        mailbox = self.mailboxes[0]
        mailbox.order(self.queue, self.failure, 4)
        self.queue.finish()
        if (launch := mailbox.number(4)) == NO_FAILURE:
            return None
        cl.enqueue_copy(self.queue, self.failure, np.array([NO_FAILURE], np.int32))
        return launch

    def reserve(self, sizes: Sequence[int]) -> None:
        """Arenas only grow, and then by at least a quarter, since allocating takes longer than a small run."""
        for index, size in enumerate(sizes):
            if index == len(self.arenas):
                self.arenas.append(Allocation(self._runtime, size))
            elif (held := self.arenas[index].nbytes) < size:
                del self.arenas[index:]
                roomy = min(held + held // 4, self._runtime.target.max_buffer_bytes)
                self.arenas.append(Allocation(self._runtime, max(size, roomy)))

    def wait(self, queue: cl.CommandQueue, event: cl.Event) -> None:
        """Polls, because Ctrl-C does not reach a thread that waits inside the driver."""
        queue.flush()
        start = time.perf_counter()
        while (status := event.command_execution_status) > cl.command_execution_status.COMPLETE:
            if (waited := time.perf_counter() - start) > 2e-4:
                time.sleep(min(waited / 16, 0.02))
        if status < 0:
            raise BackendError(f"a kernel failed on {self._runtime.name} with status {status}")

    def abandon(self) -> None:
        """After an error or an interruption, when kernels may still be running."""
        kept = (self, self.tensors, list(self.kernels.items()))
        with contextlib.suppress(cl.Error):
            for queue in filter(None, (self.queue, vars(self).get("timing_queue"))):
                self._markers.append(cl.enqueue_marker(queue))
                _interrupted.append((self._markers[-1], kept))
                queue.flush()


class WorkspacePool:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._idle: list[Workspace] = []
        self._seats = [threading.Lock() for _ in range(MAX_WORKSPACES)]
        self._in_turn = itertools.cycle(self._seats)

    def seat(self) -> threading.Lock:
        """Hold it around `take`, unless the workspace is kept while the caller runs other things."""
        for seat in self._seats:
            if not seat.locked():
                return seat
        return next(self._in_turn)

    def take(self) -> Workspace:
        """A `with` block on it gives it back."""
        try:
            return self._idle.pop()
        except IndexError:
            return Workspace(self._runtime, self)

    def give_back(self, workspace: Workspace) -> None:
        workspace.tensors = None
        if len(self._idle) < MAX_WORKSPACES:
            self._idle.append(workspace)
        for entry in _interrupted[:]:
            if entry[0].command_execution_status <= cl.command_execution_status.COMPLETE:
                with contextlib.suppress(ValueError):  # another thread was quicker
                    _interrupted.remove(entry)

    def clear(self) -> None:
        self._idle.clear()

"""Runs that are enqueued behind each other on one queue, each followed by a read of its first output."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import pyopencl as cl

from dualnet.backend import Executable
from dualnet.backend.relay import Relay
from dualnet.ir.tensor import AnyArray
from dualnet_opencl.driver.forks import keep_in_children
from dualnet_opencl.driver.native import Mailbox
from dualnet_opencl.driver.runtime import driver_call
from dualnet_opencl.plan.executable import ClExecutable
from dualnet_opencl.plan.workspace import NO_FAILURE, WorkspacePool


class _Run(NamedTuple):
    end: cl.Event
    failure: Mailbox
    first_output: Mailbox
    kept: object
    """The executable and the tensors, whose memory must not be used again yet."""


class ClRelay(Relay):
    """It takes no seat, since its caller may run other things meanwhile."""

    def __init__(self, pool: WorkspacePool) -> None:
        self._runs: deque[_Run] = deque()
        with driver_call("preparing a run"):
            self._workspace = pool.take()
            self._mailboxes = itertools.cycle(self._workspace.mailboxes)
        keep_in_children(self)

    def start(self, executable: Executable, inputs: Sequence[AnyArray]) -> list[AnyArray] | None:
        if not isinstance(executable, ClExecutable) or not executable.is_quick:
            return None
        workspace, failure, first = self._workspace, next(self._mailboxes), next(self._mailboxes)
        with driver_call("running a plan"):
            outputs = executable.enqueue(workspace, inputs)
            failure.order(workspace.queue, workspace.failure, 4)
            end = first.order_with_event(workspace.queue, outputs[0].allocation.buffer, 8)
            self._runs.append(_Run(end, failure, first, (executable, workspace.tensors)))
            workspace.queue.flush()
        return list(outputs)

    def finish(self) -> int | None:
        with driver_call("running a plan"):
            self._runs[0].end.wait()
        run = self._runs.popleft()
        return run.first_output.number(8) if run.failure.number(4) == NO_FAILURE else None

    def close(self) -> None:
        with driver_call("running a plan"), self._workspace as workspace:
            workspace.tensors = workspace.tensors, self._runs
            workspace.take_failure()  # which waits for all, and leaves none to the next taker

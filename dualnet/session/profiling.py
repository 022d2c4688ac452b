"""A session's profile, in the Trace Event Format that Perfetto and chrome://tracing open."""

from __future__ import annotations

import json
import os
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dualnet.errors import InputError
from dualnet.network.explain import Explanation, Step

_MOST_EVENTS = 1_000_000


class Profile:
    """Runs are timed as they happen. A run's steps cannot be, so each new kind of run is repeated to time them."""

    def __init__(self, prefix: str) -> None:
        self.start_ns, self._origin = time.time_ns(), time.perf_counter()
        self._events: list[dict[str, Any]] = []
        self._measured: set[Hashable] = set()
        stem = Path(f"{prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_")
        try:
            descriptor, self.path = tempfile.mkstemp(".json", stem.name, stem.parent)
        except OSError as error:
            raise InputError(f"cannot write a profile with the prefix {prefix!r}: {error.strerror}") from None
        os.close(descriptor)
        self.save = weakref.finalize(self, _write, self.path, self._events, os.getpid())
        """Writes the file once, at the latest when the session or the process ends."""

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._add("Session", name, start, time.perf_counter() - start, {})

    def add_steps(self, kind_of_run: Hashable, measure: Callable[[], Explanation]) -> None:
        """The steps' median times, end to end within the time that it took to measure them."""
        if kind_of_run in self._measured or len(self._events) >= _MOST_EVENTS:
            return
        self._measured.add(kind_of_run)
        with self.span("step_timing"):
            start = time.perf_counter()
            for step in measure().steps:
                self._add("Node", ", ".join(step.nodes) or step.op, start, step.seconds or 0, _details(step))
                start += step.seconds or 0

    def _add(self, category: str, name: str, start: float, seconds: float, details: dict[str, Any]) -> None:
        if (count := len(self._events)) <= _MOST_EVENTS:
            name = name if count < _MOST_EVENTS else "the profile is full"
            times = {"ts": (start - self._origin) * 1e6, "dur": seconds * 1e6}
            place = {"pid": os.getpid(), "tid": threading.get_native_id()}
            self._events.append({"cat": category, "name": name, "ph": "X", **times, **place, "args": details})


def _details(step: Step) -> dict[str, Any]:
    names = {"op_name": step.op, "provider": step.backend, "kernel": step.kernel, "result": step.result}
    return {**names, "flops": int(step.flops), "bytes": int(step.bytes)}


def _write(path: str, events: list[dict[str, Any]], owner: int) -> None:
    if os.getpid() == owner:  # a forked child would overwrite it with a part
        Path(path).write_text(json.dumps(sorted(events, key=lambda event: event["ts"]), indent=0))

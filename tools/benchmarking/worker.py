"""Runs the suite's cases on whichever dualnet is first on the import path. Requests and answers are lines of JSON."""

from __future__ import annotations

import gc
import importlib
import itertools
import json
import os
import pkgutil
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

_SAMPLE_SECONDS = 0.03


def _discover(package: str) -> Iterator[tuple[str, tuple[type, str, tuple[Any, ...]]]]:
    """Under the names that asv gives them. A ratio is left out, since the time in it has a case of its own."""
    for entry in pkgutil.iter_modules(importlib.import_module(package).__path__):
        module = importlib.import_module(f"{package}.{entry.name}")
        for owner in (item for item in vars(module).values() if isinstance(item, type)):
            for name, method in vars(owner).items():
                if name.startswith(("time_", "track_")) and getattr(method, "unit", None) != "ratio":
                    for parameters in itertools.product(*owner.params):  # type: ignore[attr-defined]
                        case = f"{entry.name}.{owner.__name__}.{name}({', '.join(map(repr, parameters))})"
                        yield case, (owner, name, parameters)


class Worker:
    def __init__(self, package: str) -> None:
        self._cases = dict(_discover(package))
        self._call: Callable[[], Any] = lambda: None
        self._timed = True

    def cases(self) -> list[str]:
        return list(self._cases)

    def prepare(self, case: str) -> tuple[str, str]:
        owner, name, parameters = self._cases[case]
        benchmark = owner()
        self._call, self._timed = partial(getattr(benchmark, name), *parameters), name.startswith("time_")
        gc.collect()
        try:
            benchmark.setup(*parameters)
        except NotImplementedError as reason:
            return "skipped", f"it is skipped: {reason}"
        return "ready", ", ".join(getattr(benchmark, "kernels", ()))

    def sample(self) -> tuple[float, float]:
        """Noise only ever adds time, so of several calls the lower quartile counts."""
        marks = [time.perf_counter()]
        while marks[-1] - marks[0] < _SAMPLE_SECONDS:
            value = self._call()
            marks.append(time.perf_counter())
        times = sorted(end - start for start, end in itertools.pairwise(marks))
        return times[len(times) // 4] if self._timed else value, marks[-1] - marks[0]


def serve(folder: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever a driver prints stays out of the answers
    parent, package = os.path.split(folder)
    sys.path[0:1] = []  # this script's folder
    sys.path.append(parent)  # last, since the working tree's dualnet lies there too
    worker = Worker(package)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            answer = {"result": getattr(worker, method)(*arguments)}
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    serve(sys.argv[1])

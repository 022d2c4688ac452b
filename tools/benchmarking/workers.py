"""A process for each of two commits. Both stay alive with a case set up, so their samples can alternate quickly."""

from __future__ import annotations

import contextlib
import json
import os
import re
import select
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarking.comparison import BASE, HEAD, BenchmarkError, Readiness, Sample
from benchmarking.trees import ROOT, BuildError, Tree

_TIMEOUT_SECONDS = 600
_SETTLE_SECONDS = 0.005
"""For the other side's threads to stop spinning."""
_QUIET_BLAS = {"OPENBLAS_NUM_THREADS": "1"}
"""The threads behind NumPy's products spin for far longer, right through the other side's sample."""


class _Process:
    def __init__(self, side: int, tree: Tree, suite: Path) -> None:
        self._side = side
        self._process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("worker.py"), suite],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | tree.variables | _QUIET_BLAS,
            text=True,
        )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, *request: str) -> None:
        with contextlib.suppress(BrokenPipeError):  # `answer` reports it
            print(json.dumps(request), file=self._process.stdin, flush=True)

    def answer(self) -> Any:
        pipe = self._process.stdout
        assert pipe is not None
        if not select.select([pipe], [], [], _TIMEOUT_SECONDS)[0]:
            self._process.kill()
        if not (line := pipe.readline()):
            raise BenchmarkError(self._side, f"its process ended with status {self._process.wait()}")
        answer = json.loads(line)
        if "error" in answer:
            raise BenchmarkError(self._side, answer["error"])
        return answer["result"]

    def close(self) -> None:
        try:
            self._process.communicate(timeout=10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


class Pair:
    """The `Bench` of a real comparison. Today's suite runs on both commits."""

    def __init__(self, base: Tree, head: Tree, suite: Path = ROOT / "asv_bench") -> None:
        self._trees, self._suite = (base, head), suite
        self._processes = [_Process(side, self._trees[side], suite) for side in (BASE, HEAD)]

    def __enter__(self) -> Pair:
        return self

    def __exit__(self, *exception: object) -> None:
        for process in self._processes:
            process.close()

    def cases(self, pattern: str) -> list[str]:
        for process, tree in zip(self._processes, self._trees, strict=True):
            process.ask("cases")
            try:
                cases = process.answer()
            except BenchmarkError as error:
                raise BuildError(f"the suite cannot be imported on {tree}: {error}") from None
        return [case for case in cases if re.search(pattern, case)]

    def prepare(self, case: str, fresh: bool) -> list[Readiness]:
        """Nothing is timed yet, so the two compile at once."""
        for side, process in enumerate(self._processes):
            if fresh or not process.alive:
                process.close()
                self._processes[side] = _Process(side, self._trees[side], self._suite)
            self._processes[side].ask("prepare", case)
        states = []
        for process in self._processes:
            try:
                states.append(Readiness(*process.answer()))
            except BenchmarkError as error:
                states.append(Readiness("failed", str(error)))
        return states

    def sample(self, side: int) -> Sample:
        time.sleep(_SETTLE_SECONDS)
        self._processes[side].ask("sample")
        return Sample(*self._processes[side].answer())

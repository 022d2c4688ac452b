"""Times every op against ONNX Runtime on the CPU. Run it as `python -m tools.op_speed`; docs/benchmarks.md has more."""

from __future__ import annotations

import argparse
import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime

import dualnet as dn
from asv_bench.single_ops import SINGLE_OPS, SingleOp
from dualnet.support.cores import default_threads

_TOLERANCE = 1e-3
"""Of the largest result. Integers may be off by 1 if they are quantised, since engines round in different places."""
_ROUNDS, _SECONDS_PER_TURN, _SECONDS_TO_FALL_ASLEEP = 5, 0.03, 0.05


class Finding(NamedTuple):
    steps: str
    problem: str | None = None
    seconds: tuple[float, float] | None = None
    """Ours, and ONNX Runtime's."""


def disagreement(case: SingleOp, ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> str | None:
    for got, want in zip(ours, theirs, strict=True):
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            return f"gives {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
        allowed = _TOLERANCE * np.abs(want).max(initial=0) if want.dtype.kind == "f" else "Linear" in case.op
        error = np.abs(got.astype(np.float64) - want).max(initial=0)
        if not case.is_random and not error <= allowed:
            return f"is off by {error:.3g}"
    return None


def race(*engines: Callable[[], Any]) -> tuple[float, ...]:
    """The median seconds of each. They take turns, with a pause in which the other's threads stop spinning."""
    times: list[list[float]] = [[] for _ in engines]
    for _ in range(_ROUNDS):
        for engine, own in zip(engines, times, strict=True):
            time.sleep(_SECONDS_TO_FALL_ASLEEP)
            engine()
            end = time.perf_counter() + _SECONDS_PER_TURN
            while (start := time.perf_counter()) < end:
                engine()
                own.append(time.perf_counter() - start)
    return tuple(map(statistics.median, times))


def examine(case: SingleOp, backend: str, threads: int, timed: bool) -> Finding:
    content, feeds = case.model()
    with dn.load(content, backend=backend, threads=threads, crosscheck="off") as net:
        ours, steps = list(net.run(feeds).values()), net.explain(feeds).steps
        in_numpy = any(step.backend != backend for step in steps)
        summary = f"{len(steps)} step{'s' * (len(steps) != 1)}{', not all on the backend' * in_numpy}"
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        try:
            peer = onnxruntime.InferenceSession(content, options)
        except Exception as error:  # its errors share no class of their own
            return Finding(f"{summary}; ONNX Runtime refuses it: {str(error)[-60:].strip()}")
        problem = disagreement(case, ours, peer.run(None, feeds))
        seconds = race(lambda: net.run(feeds), lambda: peer.run(None, feeds)) if timed and not problem else None
    return Finding(summary, problem, seconds)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases to run, by name")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--check", action="store_true", help="compare results and count steps, but time nothing")
    given = parser.parse_args(arguments)
    if not (names := [name for name in SINGLE_OPS if re.search(given.only, name)]):
        parser.error(f"no case matches {given.only!r}")

    ratios, wrong = {}, []
    for name in names:
        try:
            finding = examine(SINGLE_OPS[name], given.backend, given.threads, not given.check)
        except dn.DualnetError as error:
            finding = Finding("", f"fails: {error}")
        times = ""
        if finding.seconds:
            ratios[name] = finding.seconds[1] / finding.seconds[0]
            times = f"{finding.seconds[0] * 1e3:9.3f} ms {ratios[name]:7.2f}x  "
        wrong += [name] * bool(finding.problem)
        print(f"{name:48}{times}{finding.problem or finding.steps}", flush=True)
    if ratios:
        lowest = ", ".join(f"{name} {ratios[name]:.2f}" for name in sorted(ratios, key=ratios.__getitem__)[:10])
        mean = statistics.geometric_mean(ratios.values())
        print(f"ONNX Runtime's time over ours on {given.threads} threads: geometric mean {mean:.2f}; lowest {lowest}")
    if wrong:
        print(f"Wrong: {', '.join(wrong)}", file=sys.stderr)
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())

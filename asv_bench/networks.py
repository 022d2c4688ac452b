"""Whole networks at batch 1, from arrays to arrays."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable

import numpy as np

from .common import BACKENDS, Benchmark, load
from .models import NETWORKS, Graph, QuantisedGraph, mobilenet_v2, resnet18

_ROUNDS, _BLOCK_SECONDS, _SETTLE_SECONDS = 5, 0.08, 0.01


def _block(run: Callable[[], object]) -> float:
    time.sleep(_SETTLE_SECONDS)
    times: list[float] = []
    while sum(times) < _BLOCK_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


class Network(Benchmark):
    """On one CPU thread."""

    params, param_names = (BACKENDS, list(NETWORKS)), ("backend", "network")

    def prepare(self, backend: str, network: str) -> None:
        self.content, self.feeds = NETWORKS[network]()
        self.net = load(self.content, backend)
        self.net.run(self.feeds)

    def time_run(self, *_: str) -> None:
        self.net.run(self.feeds)

    def track_time_over_onnxruntime(self, *_: str) -> float:
        """Below 1, dualnet is faster than ONNX Runtime on one CPU thread. They take turns, so drift cancels."""
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        session = onnxruntime.InferenceSession(self.content, options, providers=["CPUExecutionProvider"])
        (want,), (got,) = session.run(None, self.feeds), self.net.run(self.feeds).values()
        np.testing.assert_allclose(got, want, atol=1e-3 * np.abs(want).max())
        ours, theirs = lambda: self.net.run(self.feeds), lambda: session.run(None, self.feeds)
        return statistics.median(_block(ours) / _block(theirs) for _ in range(_ROUNDS))

    track_time_over_onnxruntime.unit = "ratio"  # type: ignore[attr-defined]


class QuantisedNetwork(Benchmark):
    """On one CPU thread."""

    params, param_names = (BACKENDS, ["resnet18", "mobilenet_v2"]), ("backend", "network")

    def prepare(self, backend: str, network: str) -> None:
        content, self.feeds = {"resnet18": resnet18, "mobilenet_v2": mobilenet_v2}[network](QuantisedGraph)
        self.net = load(content, backend)
        self.net.run(self.feeds)

    def time_run(self, *_: str) -> None:
        self.net.run(self.feeds)


class Threads(Benchmark):
    params, param_names = (["resnet18", "mobilenet_v2"], [2, 4, 8]), ("network", "threads")

    def prepare(self, network: str, threads: int) -> None:
        if threads > (os.cpu_count() or 1):
            raise NotImplementedError("this machine has fewer cores")
        content, self.feeds = NETWORKS[network]()
        self.net = load(content, "cpu", threads=threads)
        self.net.run(self.feeds)

    def time_run(self, *_: str) -> None:
        self.net.run(self.feeds)


class Overhead(Benchmark):
    """A call that has next to nothing to compute."""

    params, param_names = (BACKENDS,), ("backend",)

    def prepare(self, backend: str) -> None:
        g = Graph(1, 16)
        content, self.feeds = g.finish(g.linear("x", 16, 16))
        self.net = load(content, backend)
        self.net.run(self.feeds)

    def time_run(self, _: str) -> None:
        self.net.run(self.feeds)

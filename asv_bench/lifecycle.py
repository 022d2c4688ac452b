"""What comes before and around the runs: starting, loading, new shapes, cross-checking, and the memory for it."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from .common import BACKENDS, Benchmark, load, options_for
from .models import Model, encoder, mobilenet_v2, resnet18, small_network

_CACHES = ("DUALNET_CACHE_DIR", "XDG_CACHE_HOME", "POCL_CACHE_DIR", "CUDA_CACHE_PATH", "NUMBA_CACHE_DIR")
_FIRST_RESULT = """
import numpy, dualnet
dualnet.load({path!r}, **{options!r}).run({{"x": numpy.ones({shape!r}, "float32")}})
"""
_PRINT_PEAK = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"


class _Process:
    """A new Python that loads a model and runs it once."""

    def __init__(self, model: Model, backend: str) -> None:
        self._folder = tempfile.TemporaryDirectory()
        path = Path(self._folder.name, "model.onnx")
        path.write_bytes(model.content)
        self._script = _FIRST_RESULT.format(path=str(path), options=options_for(backend), shape=model.feeds["x"].shape)

    def run(self, then: str = "", **variables: str) -> str:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables  # the same commit as ours
        command = [sys.executable, "-c", self._script + then]
        return subprocess.check_output(command, env=environment, cwd=self._folder.name, text=True)


class ColdStart(Benchmark):
    """From no process and empty caches to a small network's first result."""

    params, param_names = (BACKENDS,), ("backend",)
    number, repeat, warmup_time = 1, 1, 0

    def prepare(self, backend: str) -> None:
        self.process = _Process(small_network(), backend)

    def time_first_result(self, _: str) -> None:
        with tempfile.TemporaryDirectory() as empty:
            self.process.run(**dict.fromkeys(_CACHES, empty))


class WarmStart(Benchmark):
    """The same, with its kernels in the caches."""

    params, param_names = (BACKENDS,), ("backend",)
    number, repeat, warmup_time = 1, 3, 0

    def prepare(self, backend: str) -> None:
        self.process = _Process(small_network(), backend)
        self.process.run()

    def time_first_result(self, _: str) -> None:
        self.process.run()


class Memory(Benchmark):
    """The most memory that a process holds while it loads and runs ResNet-18, with warm caches."""

    params, param_names, unit = (BACKENDS,), ("backend",), "bytes"

    def prepare(self, backend: str) -> None:
        if sys.platform != "linux":
            raise NotImplementedError("elsewhere a child's peak includes its parent's")
        self.process = _Process(resnet18(), backend)
        self.process.run()

    def track_peak(self, _: str) -> int:
        return 1024 * int(self.process.run(_PRINT_PEAK))


class Load(Benchmark):
    """Reading, planning and packing MobileNetV2, in a process that has its kernels."""

    params, param_names = (BACKENDS,), ("backend",)

    def prepare(self, backend: str) -> None:
        self.content = mobilenet_v2().content
        self.time_load(backend)

    def time_load(self, backend: str) -> None:
        load(self.content, backend).close()


class Stream(Benchmark):
    """Requests as a service meets them: the encoder at 24 short lengths, of which a network remembers fewer."""

    params, param_names = (BACKENDS,), ("backend",)

    def prepare(self, backend: str) -> None:
        self.net = load(encoder().content, backend)
        self.requests = [{"x": np.ones((1, length, 384), np.float32)} for length in range(5, 29)]
        self.time_requests(backend)

    def time_requests(self, _: str) -> None:
        for feeds in self.requests:
            self.net.run(feeds)


class Crosscheck(Benchmark):
    """A run of a small network in which every step is checked."""

    params, param_names = (BACKENDS,), ("backend",)

    def prepare(self, backend: str) -> None:
        content, self.feeds = small_network()
        self.net = load(content, backend, crosscheck="always")
        self.net.run(self.feeds)

    def time_checked_run(self, _: str) -> None:
        self.net.run(self.feeds)

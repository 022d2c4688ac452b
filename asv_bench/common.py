"""What all benchmarks share: the backends, the way that they are sampled, and skipping what is not there."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import dualnet as dn

if not dn.__file__.startswith(tree := os.environ.get("DUALNET_BENCH_TREE", "")):
    raise ImportError(f"the commit to measure is in {tree}, but dualnet came from {dn.__file__}")

BACKENDS = ["cpu", "opencl-gpu", "opencl-cpu"]
"""OpenCL on a CPU, as with PoCL, is a series of its own, so its times can never pass for a GPU's."""


@functools.cache
def opencl_device() -> Any:
    """The one OpenCL device that this machine's results are about: its GPU, if it has one."""
    usable = [device for device in dn.devices() if device.backend == "opencl" and not device.problem]
    return max(usable, key=lambda device: device.type == "gpu", default=None)


def options_for(backend: str, **options: Any) -> dict[str, Any]:
    """With `strict`, no step is timed on another backend than the one named."""
    options = {"crosscheck": "off", "strict": True, "threads": 1} | options
    if backend == "cpu":
        return options | {"backend": "cpu"}
    if (device := opencl_device()) is None or backend != f"opencl-{device.type}":
        raise NotImplementedError(f"this machine has no {backend}")
    return options | {"backend": "opencl", "device": device.index}


def load(model: Any, backend: str, **options: Any) -> Any:
    try:
        return dn.load(model, **options_for(backend, **options))
    except dn.DualnetError as error:
        if type(error).__name__ == "UnsupportedError":
            raise NotImplementedError(str(error)) from error
        raise


class Benchmark:
    """`prepare(*parameters)` builds what is measured. It runs once, whereas asv calls `setup` before every sample."""

    version = "1"
    """Raise it in a class whose workload changes, so that asv drops the results that no longer compare."""
    rounds, repeat, warmup_time, timeout = 1, (3, 30, 0.4), 0.05, 600
    prepare: Callable[..., None]
    _prepared: tuple[Any, ...] | None = None

    def setup(self, *parameters: Any) -> None:
        if self._prepared != parameters:
            self.prepare(*parameters)
            self._prepared = parameters


class OnDevice(Benchmark):
    """For timing `execute`, which waits for the device and copies nothing to or from the host."""

    def open(self, model: Any, feeds: dict[str, Any], backend: str, **options: Any) -> None:
        self.net = load(model, backend, **options)
        self.tensors = self.net.upload(feeds)
        self.net.execute(self.tensors)
        self.kernels = sorted({step.kernel for step in self.net.explain(feeds).steps})

"""The user's side of a model: load it, run it, look inside it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np

from dualnet.backend import Device
from dualnet.discovery import backend_class
from dualnet.errors import InputError
from dualnet.explain import Plan, Recorder
from dualnet.feeds import accept, declared_types, to_array, to_tensor, zeros
from dualnet.frontends import read_model
from dualnet.options import Options
from dualnet.program import RANDOM_STATE, Port
from dualnet.runner import DIRECT, Driver, Runner
from dualnet.selection import Selector
from dualnet.tensor import Memory, Tensor
from dualnet.tracing import NotFed

Feeds = Mapping[str, Any] | None


class Network:
    """A `Topology` or a model, ready to run on one backend. Many threads may call it at once."""

    def __init__(self, topology: Any, **options: Any) -> None:
        self._options = Options.parse(options)
        self._program = read_model(topology, self._options)
        self._run_numbers = itertools.count()
        self._runner: Runner | None = Runner(Selector(_resolve_auto(self._options)))
        self._backend = self._runner.selector.backend
        if (types := declared_types(self._program)) is not None:  # then a faulty model fails here, not in a run
            with contextlib.suppress(NotFed):
                self._runner.prepare(self._program, self._with_random_state(types, 0))

    @property
    def backend(self) -> str:
        return self._backend.name

    @property
    def device(self) -> Device:
        return self._backend.device

    @property
    def inputs(self) -> Mapping[str, Port]:
        return MappingProxyType(self._program.inputs)

    @property
    def outputs(self) -> Mapping[str, Port]:
        return MappingProxyType(self._program.outputs)

    def run(self, feeds: Feeds = None) -> dict[str, np.ndarray]:
        """Each output as an array in logical order."""
        results = zip(self._program.outputs.items(), self._run(feeds, DIRECT), strict=True)
        return {name: to_array(port, result) for (name, port), result in results}

    def upload(self, feeds: Feeds = None) -> dict[str, Tensor]:
        """The feeds as tensors on the network's device, for `execute`."""

        def upload(memory: Memory) -> Memory:
            uploaded = self._open_runner().selector.backend.upload(memory)
            return uploaded.copy() if isinstance(uploaded, np.ndarray) else uploaded

        live = {name: data for name, data in accept(self._program, feeds).items() if data is not None}
        return {
            name: to_tensor(self._program.inputs[name], list(map(upload, x)) if isinstance(x, list) else upload(x))
            for name, x in live.items()
        }

    def execute(self, feeds: Feeds = None) -> dict[str, Tensor]:
        """Each output as a tensor on the device. Returns when the device is done."""
        results = zip(self._program.outputs.items(), self._run(feeds, DIRECT), strict=True)
        return {name: to_tensor(port, result) for (name, port), result in results}

    def explain(self, feeds: Feeds = None) -> Plan:
        """The steps that these feeds would take. A network of fixed shapes needs no feeds."""
        return self._record(feeds, timed=False)

    def profile(self, feeds: Feeds = None) -> Plan:
        """The same steps, each with its median time."""
        return replace(self._record(feeds, timed=True), peak=self._backend.measure_peak())

    def close(self) -> None:
        """Free the network's memory, threads and device buffers. What it returned stays valid."""
        runner, self._runner = self._runner, None
        if runner is not None:
            runner.close()
            self._program = replace(self._program, statements=(), constants={})

    def __enter__(self) -> Network:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        ports = (", ".join(map(str, side.values())) for side in (self.inputs, self.outputs))
        return "<Network ({}) -> ({}) on {}>".format(*ports, self.backend)

    def _open_runner(self) -> Runner:
        if (runner := self._runner) is None:
            raise InputError("the network is closed")
        return runner

    def _run(self, feeds: Feeds, driver: Driver) -> list[Any]:
        live = self._with_random_state(accept(self._program, feeds), next(self._run_numbers) if driver is DIRECT else 0)
        return self._open_runner().run(self._program, live, driver)

    def _record(self, feeds: Feeds, timed: bool) -> Plan:
        if feeds is None and declared_types(self._program) is not None:
            feeds = zeros(self._program)
        recorder = Recorder(timed)
        self._run(feeds, recorder)
        return Plan(self.backend, self.device.name, tuple(recorder.steps.values()), recorder.arena_bytes)

    def _with_random_state(self, live: dict[str, Any], run: int) -> dict[str, Any]:
        if self._program.random:
            live[RANDOM_STATE] = np.array([self._options.seed, run % (1 << 32)], np.uint32)
        return live


def _resolve_auto(options: Options) -> Options:
    """`auto` takes a working GPU, and otherwise our CPU backend: never a CPU's OpenCL driver."""
    if options.backend != "auto":
        return options
    gpus = [device for device in backend_class("opencl").devices() if device.type == "gpu" and not device.problem]
    return replace(options, backend="opencl" if gpus else "cpu")


def load(model: Any, **options: Any) -> Network:
    """Open an ONNX or TFLite model from a path or bytes, or an `onnx.ModelProto`. The options are `Network`'s."""
    return Network(model, **options)

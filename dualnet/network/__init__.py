"""The user's side of a model: load it, run it, look inside it. It may use `check`, `frontends` and `planning`."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from dualnet.backend import Device
from dualnet.errors import BackendError, CrosscheckError, DualnetError, InputError
from dualnet.frontends import open_model, read_model
from dualnet.frontends.source import Source
from dualnet.ir.program import RANDOM_STATE, Port, describe_ports, initial_state
from dualnet.ir.tensor import AnyArray, Tensor
from dualnet.network.engine import Engine, resolve_auto, warn_of_fallback
from dualnet.network.explain import Explanation, Recorder
from dualnet.options import Options
from dualnet.planning.feeds import accept, declared_types, to_array, to_tensor, zeros
from dualnet.planning.node_names import check_node_names
from dualnet.planning.tracing import NotFed

if TYPE_CHECKING:
    from dualnet.check.report import Report

Feeds = Mapping[str, Any] | None
Names = Sequence[str] | None
T = TypeVar("T")


class Network:
    """A `Topology` or a model, ready to run on one backend. Many threads may call it at once."""

    __module__ = "dualnet"  # for pickles

    def __init__(self, topology: Any, **options: Any) -> None:
        self._options = Options.parse(options)
        self._model = open_model(topology)
        self._path = self._model.path.absolute() if isinstance(self._model, Source) and self._model.path else None
        self._program = read_model(self._model, self._options)
        check_node_names(self._program, self._options)
        self._run_numbers = itertools.count()
        self._closed = False
        chosen, self._fallback = resolve_auto(self._options)
        try:
            self._engine = Engine(chosen, self._model, self._program)
        except BackendError as error:
            self._engine = self._cpu_instead(chosen, error)
        try:
            self._use(self._prepare)
        except BaseException:
            self.close()
            raise

    @property
    def backend(self) -> str:
        return self._engine.backend.name

    @property
    def device(self) -> Device:
        return self._engine.backend.device

    @property
    def fallback(self) -> str | None:
        """Why backend "auto" runs on the CPU, if it does."""
        return self._fallback

    @property
    def inputs(self) -> Mapping[str, Port]:
        return MappingProxyType(self._program.inputs)

    @property
    def outputs(self) -> Mapping[str, Port]:
        return MappingProxyType(self._program.outputs)

    @property
    def initial_state(self) -> dict[str, np.ndarray]:
        """New arrays for the inputs that carry a stream's state, to feed to its first run."""
        return initial_state(self._program.inputs)

    def run(self, feeds: Feeds = None, *, outputs: Names = None) -> dict[str, np.ndarray]:
        """Each output as an array in logical order. If `outputs` names some, only those are computed."""
        return self._use(self._run, feeds, False, outputs)

    def execute(self, feeds: Feeds = None, *, outputs: Names = None) -> dict[str, Tensor]:
        """Each output as a tensor on the device. Returns when the device is done."""
        return self._use(self._run, feeds, True, outputs)

    def upload(self, feeds: Feeds = None) -> dict[str, Tensor]:
        """The feeds as tensors on the network's device, for `execute`."""
        return self._use(self._upload, feeds)

    def explain(self, feeds: Feeds = None, *, outputs: Names = None) -> Explanation:
        """The steps that these feeds would take. A network of fixed shapes needs no feeds."""
        return self._use(self._record, feeds, False, outputs)

    def profile(self, feeds: Feeds = None, *, outputs: Names = None) -> Explanation:
        """The same steps, each with its median time."""
        return self._use(self._record, feeds, True, outputs)

    def crosscheck(self, feeds: Feeds = None) -> Report:
        """The check that `crosscheck="always"` makes, as a report. The other side stays built for the next call."""
        return self._use(lambda engine: engine.guard.report(_live(engine, feeds, 0)))

    def close(self) -> None:
        """Free the network's memory, threads and device buffers, as soon as the runs in progress have ended.

        What it returned stays valid.
        """
        self._closed = True
        self._engine.retire()
        self._model, self._program = None, replace(self._program, statements=(), constants={})

    def __enter__(self) -> Network:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> tuple[Any, Path | None, dict[str, Any]]:
        """The model and the options travel. The other process builds its own plans, and chooses anew for "auto"."""
        if (model := self._model) is None:
            raise InputError("a closed network cannot be pickled")
        return model.whole() if isinstance(model, Source) else model, self._path, vars(self._options)

    def __setstate__(self, state: tuple[Any, Path | None, dict[str, Any]]) -> None:
        vars(self).update(vars(_restore(*state)))

    def __repr__(self) -> str:
        return f"<Network ({describe_ports(self.inputs)}) -> ({describe_ports(self.outputs)}) on {self.backend}>"

    def _use(self, action: Callable[..., T], *arguments: Any) -> T:
        """Apply an action to the engine, and again to the CPU's if `auto` has to give up the GPU meanwhile."""
        while True:
            with self._engine as engine:
                if self._closed:
                    engine.retire()
                    raise InputError("the network is closed")
                try:
                    if not engine.retired:
                        return action(engine, *arguments)
                except (BackendError, CrosscheckError) as error:
                    with engine.runner.planning:  # of the threads that fail together, one moves and warns
                        if self._closed:
                            raise
                        if not engine.retired:
                            self._engine = self._cpu_instead(engine.options, error)
                            engine.retire()

    def _cpu_instead(self, failed: Options, error: DualnetError) -> Engine:
        """Raises the error unless the choice of backend was ours, and the CPU would do better."""
        if self._options.backend != "auto" or self._options.strict or failed.backend == "cpu":
            raise error
        options = replace(self._options.on_cpu(), kernels={})  # those were named for the device
        if isinstance(error, CrosscheckError):
            if any(step.side != error.report.sides[0].name for step in error.report.faults):
                raise error
            options = replace(options, precision="f32")  # as it was when it passed
        warn_of_fallback(str(error))
        self._fallback = str(error)
        return Engine(options, self._model, self._program)

    def _prepare(self, engine: Engine) -> None:
        """If the shapes are fixed, plan now, so that a faulty model fails in the load and not in a run."""
        if (types := declared_types(engine.program)) is not None:
            with contextlib.suppress(NotFed):
                engine.runner.prepare(engine.program, _with_random_state(engine, types, 0))

    def _run(self, engine: Engine, feeds: Any, tensors: bool, outputs: Names) -> dict[str, Any]:
        part = engine.shortcuts if outputs is None else engine.part(outputs)
        if not (shortcut := part.find(feeds)) or (done := shortcut.run(feeds, tensors)) is None:
            results = engine.run(part, feeds, _live(engine, feeds, next(self._run_numbers)))
            convert, ports = to_tensor if tensors else to_array, part.program.outputs.items()
            done = {name: convert(port, x) for (name, port), x in zip(ports, results, strict=True)}
        return done if outputs is None else {name: done[name] for name in outputs}

    def _upload(self, engine: Engine, feeds: Feeds) -> dict[str, Tensor]:
        def upload(memory: AnyArray) -> AnyArray:
            uploaded = engine.backend.upload(memory)
            return uploaded.copy() if isinstance(uploaded, np.ndarray) else uploaded

        live = {name: data for name, data in accept(engine.program, feeds).items() if data is not None}
        return {
            name: to_tensor(self._program.inputs[name], list(map(upload, x)) if isinstance(x, list) else upload(x))
            for name, x in live.items()
        }

    def _record(self, engine: Engine, feeds: Feeds, timed: bool, outputs: Names) -> Explanation:
        if feeds is None and declared_types(engine.program) is not None:
            feeds = zeros(engine.program)
        recorder, backend = Recorder(timed), engine.backend
        program = engine.program if outputs is None else engine.part(outputs).program
        engine.runner.run(program, _live(engine, feeds, 0), recorder)
        steps, peak = tuple(recorder.steps.values()), backend.measure_peak() if timed else None
        device, remarks = backend.device.name, tuple(recorder.remarks)
        return Explanation(
            backend.name,
            device,
            steps,
            recorder.arena_bytes,
            peak,
            self._fallback,
            remarks,
            tuple(recorder.serves.values()),
        )


def _live(engine: Engine, feeds: Feeds, run: int) -> dict[str, Any]:
    return _with_random_state(engine, accept(engine.program, feeds), run)


def _with_random_state(engine: Engine, live: dict[str, Any], run: int) -> dict[str, Any]:
    if engine.program.random:
        live[RANDOM_STATE] = engine.options.random_state(run)
    return live


def _restore(model: Any, path: Path | None, options: dict[str, Any]) -> Network:
    """The first release's pickles call it by this path."""
    return Network(Source(model, path) if isinstance(model, bytes) else model, **options)


def load(model: Any, **options: Any) -> Network:
    """Open an ONNX or TFLite model from a path or bytes, or an `onnx.ModelProto`. The options are `Network`'s."""
    return Network(model, **options)

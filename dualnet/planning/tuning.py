"""Times the kernels that a backend offers for a node, and remembers the fastest in a JSON file."""

from __future__ import annotations

import hashlib
import json
import math
import os
import time
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from dualnet.backend import Backend, Device, Executable, Kernel
from dualnet.backend.blocks import as_rounded
from dualnet.errors import BackendError, DualnetWarning, InputError, LimitError
from dualnet.ir.expr import F16, F64
from dualnet.ir.graph import Node, Value, evaluate, isolate
from dualnet.ir.tensor import AnyArray, on_host
from dualnet.ops.codec import spell
from dualnet.ops.elementwise import unfuse
from dualnet.options import Options
from dualnet.support import cache
from dualnet.support.progress import progress
from dualnet.support.system import replacing

FORMAT, VERSION = "dualnet-tuning", 1
MAX_CANDIDATES = 24
"""A backend offers its kernels best first, so the rest are seldom worth their time."""
_ROUNDS = 7
_HOPELESS = 1.5
"""A kernel that is this many times slower than the best so far is timed no further."""
_CLEAR_GAIN = 0.98
"""The default stays unless another kernel's time is below this share of its own, since timings are noisy."""

Tables = dict[str, dict[str, str]]
"""Kernel names by `device_key` and `node_key`."""


def device_key(device: Device) -> str:
    return f"{device.backend}: {device.name}"


def node_key(node: Node, options: Options) -> str:
    """Of an epilogue only the large operands count: they cost bandwidth, and its arithmetic costs kernels alike."""
    core, inputs, _, operands = unfuse(node)
    tensors = [*inputs, *(x for x in operands if x.size == node.output.size), *node.outputs]
    types = [(x.shape, x.dtype.name, x.constant is not None) for x in tensors]
    threads = options.threads if options.backend == "cpu" else None
    return hashlib.sha256(f"({spell(core)}, {types}, {options.storage!r}, {threads!r})".encode()).hexdigest()[:16]


def read_tables(path: Path) -> Tables:
    def refuse(problem: str) -> InputError:
        return InputError(f"the tuning file {path} {problem}; make a new one with tuning='tune_and_cache'")

    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise refuse("does not exist") from None
    except OSError as error:
        raise InputError(f"the tuning file {path} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise refuse(f"is not JSON ({error})") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise refuse(f'is not one of dualnet\'s: it lacks "format": "{FORMAT}"')
    if content.get("version") != VERSION:
        raise refuse(f"has version {content.get('version')!r}, but this dualnet reads version {VERSION}")
    tables = content.get("devices")
    if not isinstance(tables, dict) or not all(
        isinstance(table, dict) and all(isinstance(name, str) for name in table.values()) for table in tables.values()
    ):
        raise refuse('is damaged: "devices" must map each device to a table of kernel names')
    return tables


def write_tables(path: Path, tables: Tables) -> None:
    """Readers never see half a file."""
    text = json.dumps({"format": FORMAT, "version": VERSION, "devices": tables}, indent=1, sort_keys=True)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise InputError(f"the tuning file {path} cannot be written: {error.strerror}") from None


class Tuner:
    """One network's use of a tuning file. Its time budget covers all of the network's plans."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._options = backend, backend.options
        if not isinstance(self._options.tuning_file, str | os.PathLike | None):
            raise InputError(f"the option tuning_file must be a path, not {self._options.tuning_file!r}")
        self._path = Path(self._options.tuning_file or cache.directory() / "tuning.json")
        self._device = device_key(backend.device)
        self._measures = self._options.tuning == "tune_and_cache"
        self._seconds_left = float(self._options.tuning_seconds)
        tables = self._read()
        self._table = tables.get(self._device, {})
        if self._measures:
            write_tables(self._path, tables)  # so that a path that cannot be written fails before the work, not after
        elif tables and self._device not in tables:
            _warn(
                f"the tuning file {self._path} is for {', '.join(tables)}, not for {self._device}, so it has no effect"
            )

    def choose(self, nodes: Sequence[Node]) -> dict[Node, Kernel]:
        """The remembered kernel of each node that has one which still applies."""
        offers = {node: {kernel.name: kernel for kernel in self._backend.kernels(node)} for node in nodes}
        keys = {node: node_key(node, self._options) for node in nodes if len(offers[node]) > 1}
        if self._measures and self._seconds_left > 0:
            self._tune({key: node for node, key in keys.items() if self._table.get(key) not in offers[node]})
        names = {node: self._table.get(key, "") for node, key in keys.items()}
        return {node: offers[node][name] for node, name in names.items() if name in offers[node]}

    def _read(self) -> Tables:
        return {} if self._measures and not self._path.exists() else read_tables(self._path)

    def _tune(self, missing: Mapping[str, Node]) -> None:
        """The heaviest nodes go first, in case time runs out. Each result is saved at once, in case of Ctrl-C."""
        deadline = time.monotonic() + self._seconds_left
        queue = sorted(missing.items(), key=lambda pair: -pair[1].op.flops(pair[1].inputs, pair[1].outputs))
        for done, (key, node) in enumerate(progress(queue, len(queue), "tuning", delay=1)):
            times = measure(self._backend, node, deadline)
            if times is None:
                _warn(
                    f"tuning stopped at tuning_seconds={self._options.tuning_seconds:g} with {len(queue) - done} of "
                    f"{len(queue)} layers left, which keep their default kernels; the next load goes on from there"
                )
                break
            if times:
                self._table[key] = next(iter(times))
                tables = self._read()  # another process may have added to it
                write_tables(self._path, tables | {self._device: tables.get(self._device, {}) | self._table})
        self._seconds_left = deadline - time.monotonic()


def measure(backend: Backend, node: Node, deadline: float = math.inf) -> dict[str, float] | None:
    """The seconds that a node's kernels take on random inputs, or None if the deadline passes first.

    The first entry is the winner, and is known to give the right result. There is none if no kernel does.
    """
    graph = isolate(node)
    (alone,) = graph.nodes
    arrays = {value: _random_input(value, seed) for seed, value in enumerate(graph.inputs)}
    inputs = [backend.upload(array) for array in arrays.values()]
    executables: dict[str, Executable] = {}
    times: dict[str, float] = {}
    kernels = {kernel.name: kernel for kernel in list(backend.kernels(alone))[:MAX_CANDIDATES]}
    for kernel in kernels.values():
        if time.monotonic() > deadline:
            return None
        try:
            executable = executables[kernel.name] = backend.compile(graph, {alone: kernel})
            seconds = _time(executable, alone, inputs, _HOPELESS * min(times.values(), default=math.inf))
        except (BackendError, LimitError) as error:
            _warn(f"tuning passes over the kernel {kernel.name} of {node.name}, which failed: {error}")
            continue
        times[kernel.name] = seconds
    default = next(iter(times), None)
    ranking = sorted(times, key=lambda name: times[name] * (_CLEAR_GAIN if name == default else 1))
    operands = [x.constant.array() if x.constant else arrays[x] for x in alone.inputs]

    def is_right(name: str) -> bool:
        wanted = evaluate(alone.op, as_rounded(alone, kernels[name].rounding, operands), alone.outputs)
        return all(map(_agrees, map(on_host, executables[name].run(inputs)), wanted))

    while ranking and not is_right(ranking[0]):
        _warn(f"tuning passes over the kernel {ranking.pop(0)} of {node.name}, whose result is wrong")
    return {name: times[name] for name in ranking}


def _time(executable: Executable, node: Node, inputs: Sequence[AnyArray], hopeless: float) -> float:
    """Only the node's own step counts. In a whole network its neighbours mostly make the copies around it needless."""
    best = math.inf
    for turn in range(_ROUNDS):
        steps = zip(executable.steps, executable.profile(inputs), strict=True)
        best = min(best, sum(seconds for (step, _), seconds in steps if step is node))
        if turn >= 2 and best > hopeless:
            break
    return best


def _random_input(value: Value, seed: int) -> np.ndarray:
    """Signed integers may be indices, and 0 and -1 are in range of any axis."""
    rng = np.random.default_rng(seed)
    if value.dtype.kind == "f":
        return np.asarray(rng.random(value.shape, np.float32) * 2 - 1, value.dtype)
    low, high = (-1, 0) if value.dtype.kind == "i" else (0, 1 if value.dtype.kind == "b" else np.iinfo(value.dtype).max)
    return np.asarray(rng.integers(low, high, value.shape, value.dtype, endpoint=True))


def _agrees(got: np.ndarray, wanted: np.ndarray) -> bool:
    """Within what another order of summation, or Winograd's method, can explain."""
    if wanted.dtype.kind != "f":
        return np.array_equal(got, wanted)
    tolerance = 4e-3 if wanted.dtype == F16 else 1e-10 if wanted.dtype == F64 else 1e-4
    got, wanted = (array.astype(np.promote_types(array.dtype, np.float32), copy=False) for array in (got, wanted))
    scale = float(np.abs(wanted).max(initial=0, where=np.isfinite(wanted)))
    return np.allclose(got, wanted, rtol=0, atol=tolerance * scale, equal_nan=True)


def _warn(message: str) -> None:
    warnings.warn(message, DualnetWarning, stacklevel=2)

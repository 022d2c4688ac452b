"""`dualnet.crosscheck`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any

from dualnet.check import peer
from dualnet.check.comparison import Comparison
from dualnet.check.replay import replay
from dualnet.check.report import Report
from dualnet.check.reproducer import ZIP_MAGIC
from dualnet.check.side import Side
from dualnet.errors import InputError
from dualnet.frontends import open_model, read_model
from dualnet.frontends.source import Source
from dualnet.ir.program import RANDOM_STATE, fetch
from dualnet.options import Options
from dualnet.planning.feeds import accept
from dualnet.planning.node_names import check_node_names
from dualnet.planning.runner import Runner
from dualnet.planning.selection import Selector

DEFAULT_BACKENDS = ("cpu", "opencl")
_OF_ONE_DEVICE = ("device", "storage", "kernels", "tuning", "tuning_file")
_DEVICE_LIKELIHOOD = {peer.NAME: 0, "reference": 1, "cpu": 2}


def crosscheck(
    model: Any,
    feeds: Mapping[str, Any] | None = None,
    backends: Sequence[str | Mapping[str, Any]] | None = None,
    precision: str | Sequence[str] = "f32",
    **options: Any,
) -> Report:
    """Run a model on two sides, and find each step of either that is wrong.

    `model` is what `load` takes, a `Topology`, or a reproducer. `backends` is ("cpu", "opencl") by default; each entry
    is a backend's name, "onnxruntime", or a dict of options for that side alone. `precision` is one for both sides, or
    a pair. The other options are `Network`'s.
    """
    sides = _sides(DEFAULT_BACKENDS if backends is None else backends, precision, options)
    model = open_model(model)
    if is_reproducer(model):
        if feeds:
            raise InputError("a reproducer holds its own inputs, so it takes no feeds")
        return replay(model.whole(), None if backends is None else sides, Options.parse(options))
    ours = [side for side in sides if side.backend != peer.NAME]
    if not ours:
        raise InputError("one of the two backends must be dualnet's")
    program = read_model(model, ours[0])
    for side in ours:
        check_node_names(program, side)
    if program.random and len(ours) < len(sides):
        raise InputError("the model draws random numbers, and ONNX Runtime would draw others")
    fed = accept(program, feeds)
    live = fed | ({RANDOM_STATE: ours[0].random_state(0)} if program.random else {})
    with ExitStack() as stack:
        subject, *others = (stack.enter_context(closing(Side(Selector(side)))) for side in ours)
        comparison = Comparison(subject, others[0]) if others else peer.PeerComparison(subject, model)
        results = comparison.run(Runner(subject.selector), program, live)
        if not results or not isinstance(comparison, peer.PeerComparison):
            return comparison.report()
        outputs = dict(zip(program.outputs, map(fetch, results), strict=True))
        return comparison.report_against_peer({name: fetch(x) for name, x in fed.items() if x is not None}, outputs)


def is_reproducer(model: Any) -> bool:
    """Whether an opened model is a zip archive, as a reproducer is and no model is. TFLite files may end in one."""
    return isinstance(model, Source) and model.read(0, min(model.size, len(ZIP_MAGIC))).tobytes() == ZIP_MAGIC


def _sides(backends: Any, precision: Any, options: Mapping[str, Any]) -> list[Options]:
    if not _is_pair(backends) or not all(isinstance(entry, str | Mapping) for entry in backends):
        raise InputError(f"backends must be two names, such as {DEFAULT_BACKENDS}, not {backends!r}")
    if not isinstance(precision, str) and not _is_pair(precision):
        raise InputError(f"precision must be one name or two, such as ('f32', 'f16'), not {precision!r}")
    entries = [{"backend": entry} if isinstance(entry, str) else dict(entry) for entry in backends]
    names = [entry.get("backend", "auto") for entry in entries]
    if "auto" in names or "backend" in options:
        raise InputError(f"name each side's backend, as in backends={DEFAULT_BACKENDS}")
    device_side = max(names, key=lambda name: _DEVICE_LIKELIHOOD.get(str(name), len(_DEVICE_LIKELIHOOD)))
    sides = []
    for entry, mode in zip(entries, [precision] * 2 if isinstance(precision, str) else precision, strict=True):
        shared = {key: x for key, x in options.items() if key not in _OF_ONE_DEVICE or entry["backend"] == device_side}
        sides.append(Options.parse({**shared, "precision": mode, **entry}))
    return sides


def _is_pair(given: Any) -> bool:
    return isinstance(given, Sequence) and not isinstance(given, str) and len(given) == 2

"""Findings as text for a terminal, as JSON and in files."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from dualnet.check.findings import FORMAT_VERSION, Findings, SideInfo, StepResult, figure
from dualnet.check.page import render
from dualnet.check.reproducer import Reproducer
from dualnet.errors import InputError
from dualnet.support.system import replacing
from dualnet.support.text import printable, table

_CONTEXT, _MOST_ROWS, _MOST_FAULTS, _NAME_WIDTH = 3, 12, 5, 60


@dataclass(frozen=True, repr=False)
class Report(Findings):
    """Print it for a summary, or `save` it. It is true if all is well."""

    __module__ = "dualnet"  # for pickles
    _reproducer: Reproducer | None = field(default=None, compare=False)

    def text(self, every_step: bool = False) -> str:
        """The verdict and a table. A long table is cut down to the steps that matter, unless `every_step`."""
        lines = [" against ".join(map(str, self.sides)), ""]
        shown = self.steps if every_step or len(self.steps) <= _MOST_ROWS else self._telling_steps()
        if len(shown) < len(self.steps):
            which = "around the faults" if self.first else "nearest to their tolerance"
            lines.append(f"The {len(shown)} of {len(self.steps)} steps {which}:")
        if shown:
            header = ["", "#", "side", "op", "kernel", "error", "tolerance", "drift", "nodes"]
            lines += [*table(header, [_cells(step, every_step) for step in shown]).split("\n"), ""]
        for step in self.faults[:_MOST_FAULTS]:
            lines += [f"{'FAILED' if step is self.first else 'Also'}: step {step.index}: {step.headline()}."]
            lines += [f"  {step.reason}"]
        if len(self.faults) > _MOST_FAULTS:
            lines.append(f"{len(self.faults) - _MOST_FAULTS} more steps fail.")
        if self.ok:
            lines.append(f"OK: {self.headline()}.")
        lines += [f"Step {step.index}: {step.reason}" for step in shown if step.ok and step.reason]
        return "\n".join(map(printable, [*lines, *self.remarks()]))

    def _telling_steps(self) -> Sequence[StepResult]:
        if self.first is None:
            closest = sorted(self.steps, key=lambda step: -step.error / (step.tolerance or 1))[: 2 * _CONTEXT]
            return sorted(closest, key=lambda step: step.index)
        listed = {step.index for step in self.faults[:_MOST_FAULTS]}
        return [s for s in self.steps if s.index in listed or abs(s.index - self.first.index) <= _CONTEXT]

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        return f"<Report: {printable(self.headline())}>"

    def __getstate__(self) -> dict[str, Any]:
        return asdict(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        def record(kind: type, stored: Any) -> Any:
            return kind(**stored) if isinstance(stored, dict) else stored

        sides = tuple(record(SideInfo, side) for side in state["sides"])
        steps = tuple(record(StepResult, step) for step in state["steps"])
        vars(self).update(state, sides=sides, steps=steps, _reproducer=record(Reproducer, state["_reproducer"]))

    def to_json(self) -> str:
        """JSON has no infinity, so an infinite figure is the string "inf"."""
        content = {
            "format": "dualnet-crosscheck-report",
            "version": FORMAT_VERSION,
            "ok": self.ok,
            "first": self.first and self.first.index,
            "sides": [asdict(side) for side in self.sides],
            "steps": [_finite(asdict(step)) for step in self.steps],
            "outputs": _finite(self.outputs),
            "keep_f32": self.keep_f32,
            "notes": self.notes,
        }
        return json.dumps(content, indent=1, allow_nan=False)

    def to_html(self) -> str:
        """One page that needs no other file, with a plot of error along the network."""
        return render(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as `.html`, `.json` or `.txt`, by the file's name."""
        writers = {".html": self.to_html, ".json": self.to_json, ".txt": lambda: self.text(every_step=True)}
        _write(path, (writers[suffix_of(path)]() + "\n").encode())

    def save_reproducer(self, path: str | os.PathLike[str]) -> None:
        """Write the first bad step with its weights and inputs, for `dualnet check` to replay anywhere."""
        if self.first is None:
            raise InputError("no step failed, so there is nothing to reproduce")
        if self._reproducer is None:
            raise InputError(f"one step alone cannot reproduce this: {printable(self.headline())}")
        _write(path, self._reproducer.to_bytes())


def joined(reports: Mapping[str, Report]) -> Report:
    """The checks of several runs on the same sides, by what each run was."""
    steps: list[StepResult] = []
    notes, parts = [], list(reports.values())
    for title, report in reports.items():
        count, start = len(steps), max((step.position + 1 for step in steps), default=0)
        steps += [replace(step, index=step.index + count, position=step.position + start) for step in report.steps]
        notes += [f"Steps {count} to {len(steps) - 1} are those of {title}.", *report.notes]
    outputs = {name: max(part.outputs.get(name, 0) for part in parts) for part in parts for name in part.outputs}
    keep_f32 = tuple(dict.fromkeys(node for part in parts for node in part.keep_f32))
    reproducer = next((part._reproducer for part in parts if not part.ok), None)
    return Report(parts[0].sides, tuple(steps), outputs, keep_f32, tuple(dict.fromkeys(notes)), reproducer)


def suffix_of(path: str | os.PathLike[str]) -> str:
    if (suffix := Path(path).suffix.lower()) not in (".html", ".json", ".txt"):
        raise InputError(f"a report's file name must end in .html, .json or .txt, unlike {os.fspath(path)!r}")
    return suffix


def _cells(step: StepResult, whole: bool) -> list[str]:
    nodes = ", ".join(step.nodes)
    nodes = nodes if whole or len(nodes) <= _NAME_WIDTH else nodes[: _NAME_WIDTH - 3] + "..."
    figures = map(figure, (step.error, step.tolerance, step.drift))
    return [">" * (not step.ok), str(step.index), step.side, step.op, step.kernel, *figures, nodes]


def _finite(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: "inf" if value == math.inf else value for key, value in fields.items()}


def _write(path: str | os.PathLike[str], content: bytes) -> None:
    try:
        with replacing(Path(path)) as draft:
            draft.write_bytes(content)
    except OSError as error:
        raise InputError(f"cannot write {os.fspath(path)!r}: {error.strerror}") from error

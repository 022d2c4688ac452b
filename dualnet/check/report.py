"""What a cross-check found, as data, as text for a terminal and as JSON."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dualnet.errors import InputError
from dualnet.support.text import printable, table

if TYPE_CHECKING:
    from dualnet.check.reproducer import Reproducer

FORMAT_VERSION = 1
_CONTEXT, _MOST_ROWS, _MOST_FAULTS, _NAME_WIDTH = 3, 12, 5, 60
_HEADLINES = {
    "mismatch": "is wrong",
    "nan": "gives NaN",
    "infinity": "gives infinity",
    "overflow": "overflows",
    "overwritten": "reads overwritten memory",
    "unrepeatable": "does not repeat itself",
    "rewrite": "was optimised wrongly",
}


@dataclass(frozen=True)
class SideInfo:
    name: str
    """What the report calls it."""
    backend: str
    device: str
    driver: str
    precision: str
    storage: str

    def __str__(self) -> str:
        storage = "" if self.storage == "buffer" else f", {self.storage}"
        return f"{self.backend} ({self.device}, {self.precision}{storage})"


@dataclass(frozen=True)
class StepResult:
    """One step of one side. Its three figures are shares of the largest value in its result."""

    side: str
    backend: str
    """Where it ran, which is not the side's backend if it was moved."""
    nodes: tuple[str, ...]
    op: str
    kernel: str
    result: str
    """The type and shape of its outputs."""
    position: int
    """How far along the model it is. Steps of both sides that end at the same node share it."""
    index: int = 0
    error: float = 0
    """How far it is from what `judge` makes of the same inputs."""
    tolerance: float = 0
    drift: float | None = None
    """How far it is from the other side's tensor of the same name, with all that has piled up on the way."""
    judge: str = ""
    fault: str | None = None
    """None, or one of mismatch, nan, infinity, overflow, overwritten, unrepeatable and rewrite."""
    reason: str = ""

    @property
    def ok(self) -> bool:
        return self.fault is None

    def headline(self) -> str:
        nodes = ", ".join(map(repr, self.nodes))
        who = self.side if self.side.startswith(self.backend) else f"{self.backend}, standing in for {self.side},"
        return f"{who} {_HEADLINES[self.fault or '']} at {nodes} ({self.op}, kernel {self.kernel})"


@dataclass(frozen=True, repr=False)
class Report:
    """Print it for a summary, or `save` it. It is true if all is well."""

    sides: tuple[SideInfo, ...]
    steps: tuple[StepResult, ...]
    """The steps of both sides, in the model's order."""
    outputs: Mapping[str, float]
    """How far apart the sides are in each output, as a share of its largest value."""
    keep_f32: tuple[str, ...] = ()
    """Nodes to pass as the `keep_f32` option, if halves overflowed or lost much."""
    notes: tuple[str, ...] = ()
    _reproducer: Reproducer | None = field(default=None, compare=False)

    @property
    def faults(self) -> tuple[StepResult, ...]:
        return tuple(step for step in self.steps if step.fault)

    @property
    def first(self) -> StepResult | None:
        """The first bad step."""
        return next(iter(self.faults), None)

    @property
    def ok(self) -> bool:
        return self.first is None

    def __bool__(self) -> bool:
        return self.ok

    def headline(self) -> str:
        if self.first:
            return self.first.headline()
        names = " and ".join(side.name for side in self.sides)
        return f"all {len(self.steps)} steps of {names} are right" if self.steps else "there is no step to check"

    def remarks(self) -> list[str]:
        """What else the reader should know, in whole sentences."""
        remarks = []
        if self.first and self.first.fault != "overflow":
            right = [side.name for side in self.sides if all(step.side != side.name for step in self.faults)]
            remarks += [f"Every step of {name} is right." for name in right]
        if self.outputs:
            name, gap = max(self.outputs.items(), key=lambda item: item[1])
            if not gap:
                remarks.append("The outputs are identical.")
            elif math.isinf(gap):
                remarks.append(f"The output {name!r} has NaN or infinity on one side only.")
            else:
                cause = ", which is rounding that piles up" if self.ok and gap > 1e-4 else ""
                remarks.append(
                    f"The outputs differ by at most {figure(gap)} of the largest value (in {name!r}){cause}."
                )
        if self.keep_f32:
            remarks.append(f"To keep the delicate nodes in f32, pass keep_f32={list(self.keep_f32)!r}.")
        return [*remarks, *self.notes]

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
        from dualnet.check.page import render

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


def suffix_of(path: str | os.PathLike[str]) -> str:
    if (suffix := Path(path).suffix.lower()) not in (".html", ".json", ".txt"):
        raise InputError(f"a report's file name must end in .html, .json or .txt, unlike {os.fspath(path)!r}")
    return suffix


def figure(share: float | None) -> str:
    return "" if share is None else f"{share:.1e}" if share else "0"


def _cells(step: StepResult, whole: bool) -> list[str]:
    nodes = ", ".join(step.nodes)
    nodes = nodes if whole or len(nodes) <= _NAME_WIDTH else nodes[: _NAME_WIDTH - 3] + "..."
    figures = map(figure, (step.error, step.tolerance, step.drift))
    return [">" * (not step.ok), str(step.index), step.side, step.op, step.kernel, *figures, nodes]


def _finite(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: "inf" if value == math.inf else value for key, value in fields.items()}


def _write(path: str | os.PathLike[str], content: bytes) -> None:
    try:
        Path(path).write_bytes(content)
    except OSError as error:
        raise InputError(f"cannot write {os.fspath(path)!r}: {error.strerror}") from error

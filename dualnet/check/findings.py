"""What a cross-check found, as data and in sentences."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

FORMAT_VERSION = 1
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
class Findings:
    sides: tuple[SideInfo, ...]
    steps: tuple[StepResult, ...]
    """The steps of both sides, in the model's order."""
    outputs: Mapping[str, float]
    """How far apart the sides are in each output, as a share of its largest value."""
    keep_f32: tuple[str, ...] = ()
    """Nodes to pass as the `keep_f32` option, if halves overflowed or lost much."""
    notes: tuple[str, ...] = ()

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


def figure(share: float | None) -> str:
    return "" if share is None else f"{share:.1e}" if share else "0"

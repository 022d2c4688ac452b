"""Decides which benchmarks a change has slowed. It has no clock: a `Bench` does the measuring.

A shared machine's speed drifts by more than the regressions that matter, so only samples taken moments apart are
compared. A process can also be unlucky for its whole life, so a suspect is measured again in new ones.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

FACTOR = 1.15
REGRESSED, BENCHMARK_FAILED = 1, 3
BASE, HEAD = 0, 1

_LEAD_TO_BLAME, _LEAD_TO_CLEAR, _MOST_TRIALS = 4, 3, 12
"""Trials go on until one verdict is so many ahead of the other. A bare majority is what noise alone often gives."""
_MOST_ROUNDS, _SCREENING_SECONDS, _TRIAL_SECONDS = 20, 1.0, 2.5


class Readiness(NamedTuple):
    state: Literal["ready", "skipped", "failed"]
    detail: str = ""
    """The kernels that it runs, or why it does not run."""


class Sample(NamedTuple):
    value: float
    seconds: float
    """How long it took to get."""


class BenchmarkError(Exception):
    def __init__(self, side: int, detail: str) -> None:
        super().__init__(detail)
        self.side = side


class Bench(Protocol):
    def prepare(self, case: str, fresh: bool) -> Sequence[Readiness]:
        """Set a case up on the base and on the head; with `fresh`, in new processes."""

    def sample(self, side: int) -> Sample:
        """Raises `BenchmarkError` if the benchmark does."""


@dataclass
class Verdict:
    case: str
    outcome: Literal["same", "faster", "suspect", "slower", "unsure", "skipped", "new", "broken"]
    ratios: list[float] = field(default_factory=list)
    detail: str = ""

    def __str__(self) -> str:
        ratio = f"{statistics.median(self.ratios):5.2f}" if self.ratios else " " * 5
        return f"{self.outcome:8}{ratio}  {self.case}"


def compare(cases: Sequence[str], bench: Bench, factor: float, report: Callable[[str], object]) -> list[Verdict]:
    """Suspects wait until all cases have been seen, by when a passing disturbance has gone."""
    verdicts = []
    for case in cases:
        verdict = _trial(case, bench, fresh=False)
        if verdict.ratios and verdict.ratios[0] > factor**0.7:  # below the factor, since this ratio is rough
            verdict.outcome = "suspect"
        elif verdict.ratios and verdict.ratios[0] < 1 / factor:
            verdict.outcome = "faster"
        verdicts.append(verdict)
        if verdict.outcome != "skipped":
            report(str(verdict))
    for index, verdict in enumerate(verdicts):
        if verdict.outcome == "suspect":
            verdicts[index] = _retry(verdict.case, bench, factor)
            report(str(verdicts[index]))
    return verdicts


def _retry(case: str, bench: Bench, factor: float) -> Verdict:
    """The measurement that raised the suspicion has no vote: it was picked for being high."""
    ratios: list[float] = []
    while True:
        verdict = _trial(case, bench, fresh=True)
        if not verdict.ratios:
            return verdict
        ratios += verdict.ratios
        lead = sum(1 if ratio > factor else -1 for ratio in ratios)
        if lead in (_LEAD_TO_BLAME, -_LEAD_TO_CLEAR):
            return Verdict(case, "slower" if lead > 0 else "same", ratios, verdict.detail)
        if len(ratios) == _MOST_TRIALS:
            return Verdict(case, "unsure", ratios)


def _trial(case: str, bench: Bench, fresh: bool) -> Verdict:
    base, head = bench.prepare(case, fresh)
    if head.state == "failed" or (head.state == "skipped" and base.state == "ready"):
        return Verdict(case, "broken", detail=head.detail)
    if base.state != "ready":
        return Verdict(case, "new" if head.state == "ready" else "skipped")
    ratios: list[float] = []
    spent, budget = 0.0, _TRIAL_SECONDS if fresh else _SCREENING_SECONDS
    while len(ratios) < _MOST_ROUNDS and spent < budget:
        order = (HEAD, BASE) if len(ratios) % 2 else (BASE, HEAD)  # so that a steady drift cancels
        try:
            samples = {side: bench.sample(side) for side in order}
        except BenchmarkError as error:
            return Verdict(case, "broken" if error.side == HEAD else "new", detail=str(error))
        ratios.append(samples[HEAD].value / samples[BASE].value)
        spent += sum(sample.seconds for sample in samples.values())
    return Verdict(case, "same", [statistics.median(ratios)], head.detail)


def summary(verdicts: Sequence[Verdict]) -> str:
    lines = []
    for verdict in verdicts:
        trials = ", ".join(f"{ratio:.2f}" for ratio in verdict.ratios)
        if verdict.outcome == "slower":
            kernels = f" Its kernels: {verdict.detail}." if verdict.detail else ""
            lines.append(f"REGRESSION in {verdict.case}: ratios of {trials} in new processes.{kernels}")
        elif verdict.outcome == "unsure":
            lines.append(f"Too noisy to judge {verdict.case}: ratios of {trials}.")
        elif verdict.outcome == "broken":
            lines.append(f"FAILURE of {verdict.case}:\n{verdict.detail}")
    if not any(verdict.outcome in ("slower", "broken") for verdict in verdicts):
        judged = sum(bool(verdict.ratios) and verdict.outcome != "unsure" for verdict in verdicts)
        lines.append(f"No regression in {judged} benchmarks." if judged or lines else "No benchmark ran on both sides.")
    return "\n".join(lines)


def exit_status(verdicts: Sequence[Verdict]) -> int:
    outcomes = {verdict.outcome for verdict in verdicts}
    if "slower" in outcomes:
        return REGRESSED
    return BENCHMARK_FAILED if "broken" in outcomes or not any(verdict.ratios for verdict in verdicts) else 0

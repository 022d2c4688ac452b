"""Runs two plans of one graph side by side, and finds out for each step of either whether it is right.

Each step answers only for what it makes of its own inputs, so rounding that piles up along the network accuses nobody.
The cheapest sufficient witness clears it: the other plan's tensor of the same name, the other backend running the
step alone, or else the definition in float64, which alone can convict.
"""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dualnet.check import advice, gaps
from dualnet.check.bounds import Arithmetic
from dualnet.check.findings import StepResult
from dualnet.check.report import Report
from dualnet.check.reproducer import Reproducer
from dualnet.check.rewrites import wrong_rewrite
from dualnet.check.side import Side
from dualnet.check.verdict import Verdict, judge
from dualnet.check.walk import Boundary, Seen, Walk, boundaries
from dualnet.errors import InputError
from dualnet.ir.expr import F16
from dualnet.ir.graph import Node
from dualnet.ir.program import Program
from dualnet.ir.tensor import AnyArray, on_host
from dualnet.ops.elementwise import copy_op
from dualnet.planning.performer import Performer
from dualnet.planning.plan import Plan
from dualnet.planning.runner import Runner

_HEAVY_FLOPS, _HEAVY_TERMS = 1 << 23, 8
"""Below either, NumPy computes a step in float64 sooner than a backend compiles it."""
_TURNS = 3
"""How many runs of one plan are checked, when it is the body of a loop."""
_SUSPECT_DRIFT = {"f32": 1e-2, "f32_f16": 5e-2, "f16": 5e-2}


@dataclass(eq=False)
class _Party:
    """One side's part in the check of one plan."""

    side: Side
    label: str
    plan: Plan
    walk: Walk
    boundaries: dict[Node, Boundary]
    witness: Side | None


@dataclass(eq=False)
class _Row:
    party: _Party
    node: Node
    result: StepResult
    seen: Seen | None
    """Dropped once the step is cleared, so that a check needs little more memory than a run."""


class Comparison(Performer):
    """Drives a run on `subject`, whose results it returns, and follows each plan with `other`'s twin of it.

    With `quick`, a step needs no run of its own if both plans agree on its result.
    """

    def __init__(self, subject: Side, other: Side | None, quick: bool = False) -> None:
        self._sides = (subject,) if other is None else (subject, other)
        self._labels = _labels(self._sides)
        self._quick = quick
        self._results: dict[Node, StepResult] = {}
        self._turns: Counter[Plan] = Counter()
        self._gone_infinite: set[Plan] = set()
        self._outputs: dict[str, float] = {}
        self._keep_f32: list[str] = []
        self._evidence: dict[Node, Reproducer] = {}
        self._next_position = 0

    @property
    def failed(self) -> bool:
        return any(result.fault for result in self._results.values())

    def run_plan(self, plan: Plan, inputs: list[AnyArray], last: bool) -> Sequence[Any]:
        self._turns[plan.general] += 1
        if self._turns[plan.general] > _TURNS:
            outputs = plan.run(inputs)
            floats = (on_host(memory) for memory in outputs if memory.dtype.kind == "f")
            if plan.general in self._gone_infinite or all(np.isfinite(array).all() for array in floats):
                return outputs
            self._gone_infinite.add(
                plan.general
            )  # a loop may overflow late, so the first turn that does is checked too
        parties = [self._enlist(index, plan, inputs) for index in range(len(self._sides))]
        rows = self._examine(parties)
        if error := next((party.walk.error for party in parties if party.walk.error), None):
            self._keep(rows)
            raise error
        self._conclude(parties, rows, [on_host(memory) for memory in inputs], last)
        return parties[0].walk.outputs

    def run(self, runner: Runner, program: Program, live: Mapping[str, Any]) -> list[Any]:
        """Check a whole run. There are no results if a fault stopped it."""
        try:
            return runner.run(program, live, self)
        except InputError:  # such as an index out of range, which a wrong step may have computed
            if not self.failed:
                raise
            return []

    def report(self) -> Report:
        steps = tuple(replace(result, index=index) for index, result in enumerate(self._results.values()))
        first = next((node for node, result in self._results.items() if result.fault), None)
        sides = tuple(side.describe(label) for side, label in zip(self._sides, self._labels, strict=True))
        keep_f32 = tuple(dict.fromkeys(self._keep_f32))
        return Report(sides, steps, self._outputs, keep_f32, _reproducer=self._evidence.get(first) if first else None)

    def meet(self, seen: Seen, result: StepResult) -> None:
        """Called with each of the subject's steps."""

    def _enlist(self, index: int, plan: Plan, inputs: list[AnyArray]) -> _Party:
        side = self._sides[index]
        own = side.twin_of(plan) if index else plan
        witness = self._sides[1 - index] if len(self._sides) > 1 else None
        return _Party(side, self._labels[index], own, Walk(own, inputs), boundaries(own), witness)

    def _examine(self, parties: list[_Party]) -> list[_Row]:
        """Advance both plans together, so that a tensor waits only briefly for its twin."""
        names = [name for node in parties[0].plan.traced.nodes for name in node.sources]
        positions = {name: self._next_position + index for index, name in enumerate(dict.fromkeys(names))}
        start, self._next_position = self._next_position, self._next_position + len(positions)
        offered = Counter(key for party in parties for key in {_key(each) for each in party.boundaries.values()})

        def rows_of(party: _Party, steps: Iterator[Seen]) -> Iterator[_Row]:
            for seen in steps:
                position = max((positions.get(name, start) for name in seen.node.sources), default=start)
                yield _Row(party, seen.node, _blank_result(party, seen, position), seen)

        rows: list[_Row] = []
        waiting: dict[tuple[object, ...], _Row] = {}
        with ExitStack() as stack:
            streams = [rows_of(party, stack.enter_context(closing(party.walk.steps()))) for party in parties]
            for row in heapq.merge(*streams, key=lambda row: row.result.position):
                rows.append(row)
                boundary = row.party.boundaries.get(row.node)
                if row.seen and row.party is parties[0]:
                    self.meet(row.seen, row.result)
                if boundary is None or offered[key := _key(boundary)] < 2:
                    self._settle(row)
                elif waiting.setdefault(key, row) is not row:
                    self._settle_pair(waiting.pop(key), row)
        for row in waiting.values():
            self._settle(row)
        return rows

    def _settle_pair(self, *pair: _Row) -> None:
        seen = [row.seen for row in pair if row.seen]
        arrays = [row.party.boundaries[row.node].read(step) for row, step in zip(pair, seen, strict=True)]
        allowed = max(gaps.step_allowance(step.node, step.kernel.rounding) for step in seen)
        gap = gaps.measure(arrays[0], arrays[1], allowed)
        independent = seen[0].stage.backend.name != seen[1].stage.backend.name
        plain = all(len(step.outputs) == 1 and step.outputs[0].dtype != F16 for step in seen)
        agreed = self._quick and independent and plain and gap.within and gap.finite
        for row, twin in zip(pair, pair[::-1], strict=True):
            row.result = replace(row.result, drift=gap.error)
            verdict = Verdict(gap.error, gap.tolerance, f"{twin.party.label} plan")
            if not agreed and self._is_bystander(row.party) and gap.finite and gap.error <= advice.NOTABLE_DRIFT:
                self._settle(row, replace(verdict, tolerance=advice.NOTABLE_DRIFT))
            else:
                self._settle(row, verdict if agreed else None)

    def _is_bystander(self, party: _Party) -> bool:
        """A quick check of halves is not worth the float32 kernels that the subject would need to check the other."""
        return self._quick and party.side is not self._sides[0] and self._sides[0].options.precision != "f32"

    def _settle(self, row: _Row, verdict: Verdict | None = None) -> None:
        seen, party = row.seen, row.party
        assert seen is not None
        with row.node.blamed():
            verdict = verdict or _plain_copy(seen) or _witnessed(party, seen)
            arithmetic = Arithmetic(party.side.options.precision, seen.kernel.rounding)
            verdict = verdict or judge(row.node, seen.inputs(), seen.outputs, arithmetic)
        if seen.damage:
            verdict = replace(verdict, fault="overwritten", reason=seen.damage)
        row.result = replace(row.result, **vars(verdict))
        if not verdict.fault:
            row.seen = None

    def _conclude(self, parties: list[_Party], rows: list[_Row], inputs: list[np.ndarray], last: bool) -> None:
        ours, theirs = ([on_host(memory) for memory in party.walk.outputs] for party in (parties[0], parties[-1]))
        apart = [gaps.measure(a, b).error for a, b in zip(ours, theirs, strict=True)]
        if last and len(parties) > 1:
            names = (value.name or f"output {index}" for index, value in enumerate(parties[0].plan.traced.outputs))
            self._outputs.update(zip(names, apart, strict=True))
        drift = max([*apart, *(row.result.drift or 0 for row in rows)], default=0)
        suspect = drift > max(_SUSPECT_DRIFT[party.side.options.precision] for party in parties)
        all_cleared = not any(row.result.fault for row in rows)
        for party in parties:
            own = [row for row in rows if row.party is party]
            if not any(row.result.fault for row in own):
                for node, reason in party.walk.unrepeated[:1]:
                    _accuse(next(row for row in own if row.node is node), "unrepeatable", reason)
            if suspect and all_cleared and own and (found := wrong_rewrite(party.side, party.plan, inputs)):
                sources = set(found[0].sources)
                _accuse(max(own, key=lambda row: len(sources.intersection(row.node.sources))), "rewrite", found[1])
            if party.side.options.precision != "f32":
                self._advise(party, own, inputs, max(apart, default=0) if all_cleared else 0)
        self._keep(rows)

    def _advise(self, party: _Party, rows: list[_Row], inputs: list[np.ndarray], harmless_drift: float) -> None:
        if any(row.result.fault == "overflow" for row in rows):
            self._keep_f32 += advice.overflowing(party.plan, inputs)
        elif harmless_drift > advice.NOTABLE_DRIFT:
            drifts = {row.node: row.result.drift for row in rows if row.result.drift is not None}
            self._keep_f32 += advice.amplifying(party.plan, inputs, drifts)

    def _keep(self, rows: list[_Row]) -> None:
        """A step that a loop repeats is listed once, at its worst."""
        culprit = next((row for row in rows if row.result.fault), None)
        if culprit and (seen := culprit.seen) and not seen.damage:
            options = culprit.party.side.options
            self._evidence.setdefault(culprit.node, Reproducer.of(seen, options, culprit.result.reason))
        for row in rows:
            old = self._results.setdefault(row.node, row.result)
            if not old.fault and (row.result.fault or row.result.error > old.error):
                self._results[row.node] = replace(row.result, position=old.position)


def _labels(sides: Sequence[Side]) -> list[str]:
    """The shortest names that tell the sides apart."""
    labels = [side.backend.name for side in sides]
    if len({side.options.precision for side in sides}) > 1:
        return [f"{label} {side.options.precision}" for label, side in zip(labels, sides, strict=True)]
    return labels if len(set(labels)) == len(labels) else [f"{label} #{i + 1}" for i, label in enumerate(labels)]


def _key(boundary: Boundary) -> tuple[object, ...]:
    return boundary.value.name, boundary.value.shape, boundary.value.dtype.kind


def _blank_result(party: _Party, seen: Seen, position: int) -> StepResult:
    node = seen.node
    result = " ".join(map(repr, node.outputs))
    return StepResult(
        party.label, seen.stage.backend.name, node.sources, node.op.label, seen.kernel.name, result, position
    )


def _plain_copy(seen: Seen) -> Verdict | None:
    """Layout changes are many and large, and need no arithmetic to check."""
    node = seen.node
    is_copy = node.op == copy_op(node.output.dtype) and node.inputs[0].dtype == node.output.dtype
    return Verdict(0, 0, "its input") if is_copy and gaps.identical(seen.outputs[0], seen.inputs()[0]) else None


def _witnessed(party: _Party, seen: Seen) -> Verdict | None:
    """A pass, if the step is heavy and the other backend makes the same of the same inputs."""
    node, witness = seen.node, party.witness
    if witness is None or witness.backend.name in (seen.stage.backend.name, "reference"):
        return None
    if node.op.flops(node.inputs, node.outputs) < _HEAVY_FLOPS or node.op.terms(*node.inputs) < _HEAVY_TERMS:
        return None
    if len(node.outputs) > 1 or (alone := witness.run_alone(party.plan, node, seen.read)) is None:
        return None
    gap = gaps.measure(seen.outputs[0], alone[0], gaps.step_allowance(node, seen.kernel.rounding))
    return Verdict(gap.error, gap.tolerance, witness.backend.name) if gap.within and gap.finite else None


def _accuse(row: _Row, fault: str, reason: str) -> None:
    row.result = replace(row.result, fault=fault, reason=reason)

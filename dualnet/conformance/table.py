"""The manual's table of primitives, made from the outcomes of the cases."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from dualnet.conformance.running import Outcome


def markdown_table(outcomes: Mapping[str, Sequence[Outcome]]) -> str:
    """A row for each primitive and a column for each backend, which counts the cases that its own kernels passed."""
    everything = [outcome for column in outcomes.values() for outcome in column]
    rows = [["primitive", "input types tested", "cases", *outcomes], ["---"] * (3 + len(outcomes))]
    for primitive in dict.fromkeys(outcome.case.primitive for outcome in everything):
        cases = {x.case.name: x.case for x in everything if x.case.primitive == primitive}.values()
        types = {tensor.layout.dtype for case in cases for tensor in case.build()[1].values()}
        passed = (
            sum(x.case.primitive == primitive and not x.problem and not x.moved for x in column)
            for column in outcomes.values()
        )
        listing = " ".join(sorted(types, key=lambda name: (name[0], int(re.sub(r"\D", "", name) or 0))))
        rows.append([f"`{primitive}`", listing, str(len(cases)), *map(str, passed)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)

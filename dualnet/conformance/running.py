"""Runs a case on a backend, and judges it against the reference."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from dualnet.conformance.case import Case
from dualnet.conformance.comparison import difference
from dualnet.errors import DualnetError
from dualnet.ir.expr import F64
from dualnet.ir.tensor import Tensor
from dualnet.network import Network
from dualnet.network.explain import Step

SINGLE_TOLERANCE = 1e-5
HALF_TOLERANCE = 4e-3
"""How far a value may be off, as a share of its own size plus the mean size of all. That is four float16 steps."""


@dataclass(frozen=True)
class Outcome:
    case: Case
    problem: str | None
    """What is wrong, or None if the case passed."""
    steps: tuple[Step, ...] = ()
    """The plan that ran."""

    @property
    def moved(self) -> tuple[str, ...]:
        """Why steps ran on another backend. That is allowed, but then the case proves nothing about them."""
        return tuple(f"{step.op}: {step.moved}" for step in self.steps if step.moved)


def check(case: Case, **options: Any) -> Outcome:
    """The options are those of `Network`, such as `backend`, `device`, `precision`, `storage` and `optimize`."""
    topology, feeds = case.build()
    precision = options.get("precision", "f32")
    with Network(topology, backend="reference", precision=precision, optimize=False, crosscheck="off") as reference:
        expected = reference.execute(feeds)
    try:
        with Network(topology, **{"crosscheck": "off", **options}) as network:
            results, steps = network.execute(feeds), network.explain(feeds).steps
    except DualnetError as error:
        return Outcome(case, f"{type(error).__name__}: {error}")
    for name, want in expected.items():
        if problem := difference(results[name], want, 0 if case.exact else _tolerance(want, precision)):
            return Outcome(case, f"output {name!r}: {problem}", steps)
    return Outcome(case, None, steps)


def _tolerance(want: Tensor, precision: str) -> np.ndarray:
    sizes = np.nan_to_num(np.abs(want.numpy().astype(F64)), posinf=0)
    halves = want.layout.dtype == "f16" or precision != "f32"
    return (HALF_TOLERANCE if halves else SINGLE_TOLERANCE) * (sizes + sizes.mean())

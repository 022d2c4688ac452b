"""Who carries out the parts of a run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dualnet.ir.program import Host, Statement
from dualnet.ir.tensor import AnyArray
from dualnet.planning.plan import Plan


class Performer:
    """Explaining, profiling and cross-checking are subclasses that also look on."""

    def run_plan(self, plan: Plan, inputs: list[AnyArray], last: bool) -> Sequence[Any]:
        """`last` says that nothing else will read the outputs."""
        return plan.run(inputs)

    def run_host(self, statement: Statement, action: Host, arrays: list[Any]) -> Sequence[Any]:
        return action.function(*arrays)

    def may_repeat(self, plan: Plan) -> bool:
        """Whether a loop's next turns may run inside the backend, without passing through `run_plan`."""
        return False

    def suspects(self, plan: Plan, outputs: Sequence[AnyArray]) -> bool:
        """Whether it wants to see those turns after all."""
        return False


class _Direct(Performer):
    def may_repeat(self, plan: Plan) -> bool:
        return True


DIRECT = _Direct()

"""The automatic cross-check, which watches a network's runs until its kernels have earned trust."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from dualnet.check.overflow import OverflowWatch
from dualnet.check.record import Record
from dualnet.errors import BackendError, CrosscheckError, DualnetWarning
from dualnet.ir.program import RANDOM_STATE, Program
from dualnet.ir.tensor import AnyArray, DeviceArray, on_host
from dualnet.planning.performer import Performer
from dualnet.planning.plan import Plan
from dualnet.planning.runner import Runner
from dualnet.planning.selection import Selector
from dualnet.support.locks import fork_safe_lock, importing
from dualnet.support.text import printable

if TYPE_CHECKING:
    from dualnet.check.comparison import Comparison
    from dualnet.check.report import Report
    from dualnet.check.side import Side

_FEW_ELEMENTS = 8


class Guard:
    """Imports the checking code only when a check is due, which for most processes is never."""

    def __init__(self, runner: Runner, model: Any, program: Program) -> None:
        self._runner, self._program = runner, program
        self._always = runner.selector.options.crosscheck == "always"
        self._record = Record(runner.selector.backend, model, program)
        self._warmed_up: WeakKeyDictionary[Plan, list[DeviceArray]] = WeakKeyDictionary()
        self._own_side: Side | None = None
        self._kept_side: Side | None = None
        self.trusted: WeakSet[Plan] = WeakSet()
        options = runner.selector.options
        self._trusts_all = not self._always and options.backend in ("cpu", "reference")
        self.overflow = OverflowWatch(runner.selector) if options.precision != "f32" else None
        self._lock = fork_safe_lock()

    def run(self, program: Program, live: Mapping[str, Any]) -> list[Any]:
        """The network's program, or one made from it. Raises `CrosscheckError` if a step is wrong."""
        watch = _Watch(self, live)
        try:
            return self._runner.run(program, live, watch)
        finally:
            if watch.other is not None and watch.other is not self._kept_side:
                watch.other.close()  # a second copy of the weights is not worth keeping for a rare new plan

    def report(self, live: Mapping[str, Any]) -> Report:
        comparison = self._compare(self._other_side(keep=True))
        comparison.run(self._runner, self._program, live)
        return comparison.report()

    def run_plan(self, watch: _Watch, plan: Plan, inputs: list[AnyArray], last: bool) -> Sequence[Any]:
        if plan.general not in self.trusted:
            with nullcontext() if self._always else self._lock:  # other threads wait for the verdict
                if self._always or self._is_due(plan.general, watch.live):
                    return self._check(watch, plan, inputs, last)
        outputs = plan.run(inputs)
        if self.overflow and self.overflow.suspects(plan, outputs):
            with self._lock:
                return self._check(watch, plan, inputs, last)
        return outputs

    def _is_due(self, plan: Plan, live: Mapping[str, Any]) -> bool:
        tensors = list(_tensors(live))
        if plan not in self._warmed_up:
            if self._trusts_all or self._record.covers(plan):
                self.trusted.add(plan)
                return False
            if not self._record.covers_warm_up(plan):
                return True
        elif all(any(x is old for old in self._warmed_up[plan]) for x in tensors):
            return False  # the very device arrays of the warm-up, which cannot have changed
        if _exercises_kernels(tensors):
            return True
        self._warmed_up[plan] = [x for x in tensors if isinstance(x, DeviceArray)]
        return False

    def _check(self, watch: _Watch, plan: Plan, inputs: list[AnyArray], last: bool) -> Sequence[Any]:
        if watch.comparison is None:
            watch.other = self._other_side(keep=self._always)
            watch.comparison = self._compare(watch.other)
        try:
            outputs = watch.comparison.run_plan(plan, inputs, last)
        finally:  # an error, such as an index out of range, may be the doing of a wrong step
            if watch.comparison.failed:
                _object_to(watch.comparison.report())
        if self._always:
            return outputs
        if self.overflow and self.overflow.suspects(plan, outputs):
            self.overflow.excuse(plan, outputs)
        if _exercises_kernels(list(_tensors(watch.live))):
            self._warmed_up.pop(plan.general, None)
            self._record.add(plan.general)
            self.trusted.add(plan.general)
        else:
            self._record.add_warm_up(plan.general)
        return outputs

    def _compare(self, other: Side) -> Comparison:
        with importing:
            from dualnet.check.comparison import Comparison
            from dualnet.check.side import Side

        own = self._own_side or Side(self._runner.selector)
        self._own_side = own if other is self._kept_side else None
        return Comparison(own, other, quick=True)

    def _other_side(self, keep: bool) -> Side:
        """The CPU in f32, or for the CPU itself the reference."""
        with importing:
            from dualnet.check.side import Side

        with self._lock:
            if self._kept_side is not None:
                return self._kept_side
            options = replace(self._runner.selector.options.on_cpu(), precision="f32", strict=False, dump_dir=None)
            options = replace(options, kernels={}, tuning="off", tuning_file=None)
            reference = replace(options, backend="reference")
            try:
                side = Side(Selector(reference if self._runner.selector.backend.name == "cpu" else options))
            except BackendError as error:
                warnings.warn(f"cross-checking against the slow reference, since {error}", DualnetWarning, 2)
                side = Side(Selector(reference))
            self._kept_side = side if keep else None
            return side

    def close(self) -> None:
        if self._kept_side is not None:
            self._kept_side.close()
        self._own_side = self._kept_side = None


class _Watch(Performer):
    """One run under a guard."""

    other: Side | None = None
    comparison: Comparison | None = None

    def __init__(self, guard: Guard, live: Mapping[str, Any]) -> None:
        self._guard, self.live = guard, live

    def run_plan(self, plan: Plan, inputs: list[AnyArray], last: bool) -> Sequence[Any]:
        return self._guard.run_plan(self, plan, inputs, last)

    def may_repeat(self, plan: Plan) -> bool:
        return plan.general in self._guard.trusted

    def suspects(self, plan: Plan, outputs: Sequence[AnyArray]) -> bool:
        return self._guard.overflow is not None and self._guard.overflow.suspects(plan, outputs)


def _object_to(report: Report) -> None:
    """Raise if the network's own side is at fault. If only the other is, the results are good, so just warn."""
    own = next((step for step in report.faults if step.side == report.sides[0].name), None)
    step = own or report.faults[0]
    advice = f" To keep the delicate nodes in f32, pass keep_f32={list(report.keep_f32)!r}." if report.keep_f32 else ""
    message = printable(f"the cross-check found that {step.headline()}. {step.reason}{advice}")
    if own is None:
        warnings.warn(f"{message} This network's own steps are right.", DualnetWarning, 2)
        return
    error = CrosscheckError(message)
    error.node, error.report = ", ".join(own.nodes), report
    raise error


def _tensors(live: Mapping[str, Any]) -> Iterator[AnyArray]:
    for name, data in live.items():
        if name != RANDOM_STATE and data is not None:
            yield from data if isinstance(data, list) else [data]


def _exercises_kernels(tensors: Sequence[AnyArray]) -> bool:
    """False for a warm-up on zeros or another constant, which a swapped channel or a wrong weight would pass.

    Small inputs beside large ones, such as an image's size, vary even in a warm-up.
    """
    arrays = [array for array in map(on_host, tensors) if array.size]
    arrays = [array for array in arrays if array.size > _FEW_ELEMENTS] or arrays
    if all(array.size == 1 for array in arrays):
        return not arrays or any(array.any() for array in arrays)
    return any(np.any(array != array.flat[0]) and not np.all(array != array) for array in arrays)

"""Runs programs: finds or builds the plan for each segment."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from dualnet.backend import KernelFailure
from dualnet.errors import blaming
from dualnet.ir.program import RANDOM_STATE, Control, Host, Loop, Program, Statement, Turned, fetch
from dualnet.ir.sizes import Binding, Formula
from dualnet.ir.tensor import AnyArray
from dualnet.ops.binary import NoSignError
from dualnet.planning.loops import Looping
from dualnet.planning.performer import DIRECT, Performer
from dualnet.planning.plan import Plan
from dualnet.planning.segments import Remainder, Segment
from dualnet.planning.selection import Selector
from dualnet.planning.tracing import FreeAxes, Live, pick, trace_program
from dualnet.support.locks import fork_safe_lock


class Runner:
    def __init__(self, selector: Selector) -> None:
        self.selector = selector
        self._starts: dict[Program, Remainder] = {}
        self._remainders: WeakValueDictionary[Hashable, Remainder] = WeakValueDictionary()
        self.planning = fork_safe_lock()

    def run(self, program: Program, feeds: Live, performer: Performer = DIRECT, outermost: bool = True) -> list[Any]:
        """The program's results, wherever they were computed."""
        live, remainder = feeds, self._start(program)
        while True:
            segment, plan, binding = self._segment(program, remainder, live)
            trace = segment.trace
            inputs = [pick(live, slot) for slot in trace.inputs] + plan.tables
            last = outermost and trace.rest is None
            try:
                outputs = self._perform(performer, plan, inputs, last) if trace.graph.outputs else ()
            except KernelFailure as failure:
                with self.planning:
                    if remainder.drop(segment):  # or else another thread has met the same failure
                        self.selector.reject(failure)
                continue
            live = {name: _resolve(export, outputs, live, binding) for name, export in trace.exports.items()}
            if segment.following is None:
                return [live[name] for name in program.results]
            for statement in trace.eager:
                arguments = [live[name] if name in live else program.constants.get(name) for name in statement.inputs]
                results = self._run_eager(performer, statement, arguments)
                live.update((name, result) for name, result in zip(statement.outputs, results, strict=False) if name)
            remainder = segment.following
            live = {name: data for name, data in live.items() if name in remainder.reads}

    def _perform(self, performer: Performer, plan: Plan, inputs: list[AnyArray], last: bool) -> Sequence[Any]:
        with contextlib.suppress(NoSignError):
            return performer.run_plan(plan, inputs, last)
        with self.planning:
            plan.in_floats = plan.in_floats or Plan(plan.traced.copy(), self.selector, binary=False)
        return performer.run_plan(plan.in_floats, inputs, last)

    def first_segment(self, program: Program, live: Live) -> tuple[Segment, Plan, Binding]:
        return self._segment(program, self._start(program), live)

    def prepare(self, program: Program, types: Live) -> Plan:
        """Build the first plan from the inputs' types alone. Raises `NotFed` if it depends on their values."""
        return self.first_segment(program, types)[1]

    def only_segment(self, program: Program, feeds: Live) -> tuple[Segment, Plan] | None:
        """The segment and the plan for these feeds, if that alone gives the program's results, in their order."""
        segment, plan, _ = self.first_segment(program, feeds)
        trace = segment.trace
        direct = [trace.exports.get(name) for name in program.results] == list(range(len(program.results)))
        return (segment, plan) if trace.rest is None and direct and trace.graph.outputs else None

    def _run_eager(self, performer: Performer, statement: Statement, arguments: list[Any]) -> Sequence[Any]:
        action = statement.action
        with blaming(statement.kind, statement.name):
            if isinstance(action, Control):
                return action.function(_Caller(self, performer), *arguments)
            assert isinstance(action, Host)
            return performer.run_host(statement, action, [fetch(argument) for argument in arguments])

    def _start(self, program: Program) -> Remainder:
        if program not in self._starts:
            self._starts.setdefault(program, self._remainder(program, program.statements, _declared_free(program)))
        return self._starts[program]

    def _remainder(self, program: Program, statements: Sequence[Statement], free: dict[str, FreeAxes]) -> Remainder:
        return Remainder(statements, program.results, free if self.selector.plans_for_ranges else None)

    def _segment(self, program: Program, remainder: Remainder, live: Live) -> tuple[Segment, Plan, Binding]:
        key = remainder.key(live)
        found = remainder.find(key, live)
        if found is None:
            with self.planning:  # other threads go on running the plans that exist
                if (found := remainder.find(key, live)) is None:
                    remainder.keep(self._build(key, program, remainder, live))
                    found = remainder.find(key, live)
        assert found is not None, "a plan serves the request that it was built for"
        return found

    def _build(self, key: Hashable, program: Program, remainder: Remainder, live: Live) -> Segment:
        limits, run_eager = self.selector.options.limits, partial(self._run_eager, DIRECT)
        trace = trace_program(program, remainder.statements, live, remainder.free, limits, run_eager)
        following = None
        if trace.rest is not None:  # plans that leave the same statements share what follows
            left = [(id(statement.action), statement.inputs, statement.outputs) for statement in trace.rest]
            shared = program, *left, *trace.free.items()
            following = self._remainders.setdefault(shared, self._remainder(program, trace.rest, trace.free))
        return Segment(key, trace, Plan(trace.graph, self.selector, scope=trace.scope), following)

    def close(self) -> None:
        with self.planning:
            self._starts.clear()
            self.selector.close()


@dataclass(frozen=True)
class _Caller:
    runner: Runner
    performer: Performer

    def __call__(self, program: Program, feeds: Live) -> list[Any]:
        return self.runner.run(program, feeds, self.performer, outermost=False)

    def loop(self, loop: Loop) -> Turned:
        find_plan, limits = partial(self.runner.first_segment, loop.body), self.runner.selector.options.limits
        return Looping(loop, partial(self, loop.body), find_plan, self.performer, limits).run()


def _declared_free(program: Program) -> dict[str, FreeAxes]:
    free: dict[str, FreeAxes] = {RANDOM_STATE: ()}
    for name, port in program.inputs.items():
        if port.shape is not None and not program.inner:  # a body may be handed other shapes than it declares
            free[name] = [axis for axis, size in enumerate(port.shape) if not isinstance(size, int)]
    return free


def _resolve(export: Any, outputs: Sequence[Any], live: Live, binding: Binding) -> Any:
    if isinstance(export, int):
        return outputs[export]
    if isinstance(export, list):
        return [_resolve(item, outputs, live, binding) for item in export]
    if isinstance(export, Formula):
        return binding.resolve(export)
    return pick(live, export) if isinstance(export, tuple) else export

"""Runs programs: finds or builds the plan for each segment, and keeps a bounded set of them."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from dualnet.backend import KernelFailure
from dualnet.errors import blaming
from dualnet.ir.constant import Constant
from dualnet.ir.program import Control, Host, Program, Statement, fetch
from dualnet.ir.tensor import AnyArray
from dualnet.ops.binary import NoSignError
from dualnet.planning.plan import Plan
from dualnet.planning.selection import Selector
from dualnet.planning.tracing import Live, Trace, pick, trace_program
from dualnet.support.locks import fork_safe_lock

MAX_PLANS = 64
"""For each segment, so that a model of many segments does not push out its own plans within one run."""


class Performer:
    """Carries out the parts of a run. Explaining, profiling and cross-checking are subclasses that also look on."""

    def run_plan(self, plan: Plan, inputs: list[AnyArray], last: bool) -> Sequence[Any]:
        """`last` says that nothing else will read the outputs."""
        return plan.run(inputs)

    def run_host(self, statement: Statement, action: Host, arrays: list[Any]) -> Sequence[Any]:
        return action.function(*arrays)


DIRECT = Performer()


@dataclass(eq=False)
class _Segment:
    key: Hashable
    trace: Trace
    plan: Plan
    following: _Remainder | None
    in_floats: Plan | None = None
    """The plan without binary layers, for feeds that bring a NaN to one."""


class _Remainder:
    """The statements that are left at one point of a program, and the plans that were last used to go on from there."""

    def __init__(self, statements: Sequence[Statement]) -> None:
        self.statements = statements
        self._variants: dict[Hashable, tuple[_Segment, ...]] = {}
        self._recent: OrderedDict[_Segment, None] = OrderedDict()

    def find(self, key: Hashable, live: Live) -> _Segment | None:
        for segment in self._variants.get(key, ()):
            if all(probe.read(live).tobytes() == expected for probe, expected in segment.trace.guards):
                with contextlib.suppress(KeyError):  # another thread has just dropped it, but it can still run
                    self._recent.move_to_end(segment)
                return segment
        return None

    def keep(self, segment: _Segment) -> _Segment:
        self._variants[segment.key] = (segment, *self._variants.get(segment.key, ()))
        self._recent[segment] = None
        if len(self._recent) > MAX_PLANS:
            self.drop(next(iter(self._recent)))
        return segment

    def drop(self, segment: _Segment) -> bool:
        if self._recent.pop(segment, False) is False:
            return False
        self._variants[segment.key] = tuple(other for other in self._variants[segment.key] if other is not segment)
        if not self._variants[segment.key]:
            del self._variants[segment.key]
        return True


def _signature(data: Any) -> Hashable:
    if isinstance(data, list):
        return tuple(map(_signature, data))
    return data if data is None else data.key if isinstance(data, Constant) else (data.shape, data.dtype)


class Runner:
    def __init__(self, selector: Selector) -> None:
        self.selector = selector
        self._starts: dict[Program, _Remainder] = {}
        self._remainders: WeakValueDictionary[Hashable, _Remainder] = WeakValueDictionary()
        self.planning = fork_safe_lock()

    def run(self, program: Program, feeds: Live, performer: Performer = DIRECT, outermost: bool = True) -> list[Any]:
        """The program's results, wherever they were computed."""
        live, remainder = feeds, self._start(program)
        while True:
            segment = self._segment(program, remainder, live)
            trace = segment.trace
            inputs = [pick(live, slot) for slot in trace.inputs]
            last = outermost and trace.rest is None
            try:
                outputs = self._perform(performer, segment, inputs, last) if trace.graph.outputs else ()
            except KernelFailure as failure:
                with self.planning:
                    if remainder.drop(segment):  # or else another thread has met the same failure
                        self.selector.reject(failure)
                continue
            live = {name: _resolve(export, outputs, live) for name, export in trace.exports.items()}
            if segment.following is None:
                return [live[name] for name in program.results]
            for statement in trace.eager:
                arguments = [live[name] if name in live else program.constants.get(name) for name in statement.inputs]
                results = self._run_eager(performer, statement, arguments)
                live.update((name, result) for name, result in zip(statement.outputs, results, strict=False) if name)
            remainder = segment.following

    def _perform(self, performer: Performer, segment: _Segment, inputs: list[AnyArray], last: bool) -> Sequence[Any]:
        with contextlib.suppress(NoSignError):
            return performer.run_plan(segment.plan, inputs, last)
        with self.planning:
            segment.in_floats = segment.in_floats or Plan(segment.plan.traced.copy(), self.selector, binary=False)
        return performer.run_plan(segment.in_floats, inputs, last)

    def prepare(self, program: Program, types: Live) -> Plan:
        """Build the first plan from the inputs' types alone. Raises `NotFed` if it depends on their values."""
        return self._segment(program, self._start(program), types).plan

    def only_plan(self, program: Program, feeds: Live) -> Plan | None:
        """The plan for all feeds of these types, if just one turns them into the program's results, in their order."""
        segment = self._segment(program, self._start(program), feeds)
        trace = segment.trace
        direct = [trace.exports.get(name) for name in program.results] == list(range(len(program.results)))
        return segment.plan if direct and trace.rest is None and not trace.guards and trace.graph.outputs else None

    def _run_eager(self, performer: Performer, statement: Statement, arguments: list[Any]) -> Sequence[Any]:
        action = statement.action
        with blaming(statement.kind, statement.name):
            if isinstance(action, Control):
                return action.function(partial(self.run, performer=performer, outermost=False), *arguments)
            assert isinstance(action, Host)
            return performer.run_host(statement, action, [fetch(argument) for argument in arguments])

    def _start(self, program: Program) -> _Remainder:
        return self._starts.get(program) or self._starts.setdefault(program, _Remainder(program.statements))

    def _segment(self, program: Program, remainder: _Remainder, live: Live) -> _Segment:
        key = tuple([(name, _signature(data)) for name, data in live.items()])
        segment = remainder.find(key, live)
        if segment is None:
            with self.planning:  # other threads go on running the plans that exist
                segment = remainder.find(key, live) or remainder.keep(self._build(key, program, remainder, live))
        return segment

    def _build(self, key: Hashable, program: Program, remainder: _Remainder, live: Live) -> _Segment:
        limits = self.selector.options.limits
        trace = trace_program(program, remainder.statements, live, limits, partial(self._run_eager, DIRECT))
        following = None
        if trace.rest is not None:  # plans that leave the same statements share what follows
            left = (program, *[(id(statement.action), statement.inputs, statement.outputs) for statement in trace.rest])
            following = self._remainders.setdefault(left, _Remainder(trace.rest))
        return _Segment(key, trace, Plan(trace.graph, self.selector), following)

    def close(self) -> None:
        with self.planning:
            self._starts.clear()
            self.selector.close()


def _resolve(export: Any, outputs: Sequence[Any], live: Live) -> Any:
    if isinstance(export, int):
        return outputs[export]
    if isinstance(export, list):
        return [_resolve(item, outputs, live) for item in export]
    return pick(live, export) if isinstance(export, tuple) else export

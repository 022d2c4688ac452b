"""Traces a program for the shapes that it was fed, as far as that can go without running anything."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dualnet.errors import DualnetError, ModelError, UnsupportedError
from dualnet.ir.constant import Constant
from dualnet.ir.graph import Graph, Node, Type, Value, evaluate
from dualnet.ir.program import Block, Branch, Inline, Lower, Program, Statement, fetch, needed, rename
from dualnet.ir.tensor import on_host
from dualnet.limits import Limits
from dualnet.ops.builder import Builder

Live = Mapping[str, Any]
"""Named data between plans. Each is an array, a device array, a constant, a list of those, or None."""
Slot = tuple[str, int | None]
"""A name, and a position if the name is a sequence's."""

_GUARD_ELEMENTS, _GUARD_NODES = 64, 32


class NotFed(Exception):
    """Tracing had to read an input of which only the type is known."""


class _NeedsRunning(Exception):
    """Tracing had to read a value that kernels must compute first."""


def pick(live: Live, slot: Slot) -> Any:
    name, position = slot
    return live[name] if position is None else live[name][position]


def _each(function: Callable[[Any], Any], data: Any) -> Any:
    if data is None or isinstance(data, list):
        return data and [function(item) for item in data]
    return function(data)


@dataclass(frozen=True)
class Probe:
    """A few small nodes that compute, from fed values, something that tracing read."""

    graph: Graph
    slots: Sequence[Slot]
    """Where each of the graph's inputs is found."""

    def read(self, live: Live) -> np.ndarray:
        data = {value: pick(live, slot) for value, slot in zip(self.graph.inputs, self.slots, strict=True)}
        if any(isinstance(item, Type) for item in data.values()):
            raise NotFed
        arrays = {value: on_host(item) for value, item in data.items()}
        for node in self.graph.nodes:
            inputs = [value.constant.array() if value.constant else arrays[value] for value in node.inputs]
            with node.blamed():
                arrays.update(zip(node.outputs, evaluate(node.op, inputs, node.outputs), strict=True))
        return arrays[self.graph.outputs[0]]


@dataclass(frozen=True)
class Trace:
    graph: Graph
    """For the plan to take over."""
    inputs: list[Slot]
    guards: list[tuple[Probe, bytes]]
    """The trace holds for feeds of the same types, if each probe reads the same bytes."""
    exports: dict[str, Any]
    """What lives on: an output's index, a `Slot` that is passed on, a constant, a list of those, or None."""
    eager: list[Statement]
    """The `Host` and `Control` statements that run after the graph."""
    rest: list[Statement] | None
    """What is left to trace after that, or None if the exports are the program's results."""


class _Tracer(Builder):
    def __init__(self, program: Program, live: Live, limits: Limits) -> None:
        super().__init__(limits)
        self._program, self._live = program, live
        self.slots: dict[Value, Slot] = {}
        self.guards: dict[Value, tuple[Probe, np.ndarray]] = {}
        self.values: dict[str, Any] = {"": None}

    def knows(self, name: str) -> bool:
        return name in self.values or name in self._live or name in self._program.constants

    def lookup(self, name: str) -> Any:
        if name not in self.values:
            data = self._live[name] if name in self._live else self._program.constants[name]
            if isinstance(data, list):
                self.values[name] = [self._admit(item, (name, position)) for position, item in enumerate(data)]
            else:
                self.values[name] = None if data is None else self._admit(data, (name, None))
        return self.values[name]

    def _admit(self, data: Any, slot: Slot) -> Value:
        self.limits.check_tensor(data.shape, data.dtype)
        if isinstance(data, Constant) or 0 in data.shape:
            value = self.constant(data if isinstance(data, Constant) else np.zeros(data.shape, data.dtype))
        else:
            value = Value(data.shape, data.dtype)
            self.slots[value] = slot
        value.name = slot[0]
        return value

    def read(self, value: Value) -> np.ndarray:
        if value.constant:
            return value.constant.array()
        if value not in self.guards:
            nodes: dict[Node, None] = {}
            leaves = list(dict.fromkeys(self._fed_leaves(value, nodes, 0)))
            own = Graph(leaves, list(nodes), [value]).copy()  # passes will change the traced nodes
            probe = Probe(own, [self.slots[leaf] for leaf in leaves])
            self.guards[value] = probe, np.array(probe.read(self._live))
        return self.guards[value][1]

    def _fed_leaves(self, value: Value, nodes: dict[Node, None], depth: int) -> Iterator[Value]:
        """The inputs that a value comes from. The nodes between are added to `nodes`, in an order that can run."""
        if value in self.slots:
            yield value
        elif (node := value.node) and node not in nodes:
            if depth + len(nodes) > _GUARD_NODES or any(x.size > _GUARD_ELEMENTS for x in node.inputs + node.outputs):
                raise _NeedsRunning
            for source in node.inputs:
                yield from self._fed_leaves(source, nodes, depth + 1)
            nodes[node] = None

    def lower(self, statement: Statement, action: Lower) -> None:
        self.sources = (statement.name,)
        results = action.function(self, *[self.lookup(name) for name in statement.inputs])
        results = results if isinstance(results, tuple) else (results,)
        if any(statement.outputs[len(results) :]):
            raise ModelError(f"it has {len(results)} outputs, but the model names {len(statement.outputs)}")
        self.define(statement.outputs, results)

    def define(self, names: Sequence[str], results: Sequence[Any]) -> None:
        for name, result in zip(names, results, strict=False):
            if name:
                self.values[name] = result
                if isinstance(result, Value) and not result.name:
                    result.name = name

    def expand(self, statement: Statement, action: Branch | Inline) -> list[Statement]:
        if isinstance(action, Inline):
            block = action.function(self, *map(self.lookup, statement.inputs))
            if not isinstance(block, Block):
                return [replace(statement, action=block)]
        else:
            condition = self.lookup(statement.inputs[0])
            if not isinstance(condition, Value) or condition.size != 1:
                raise ModelError(f"a condition must be a tensor of one element, not {condition}")
            block = action.then if self.read(condition).item() else action.otherwise
        self.values.update((name, self._admit(constant, (name, None))) for name, constant in block.constants.items())
        return [*block.statements, rename(statement.name, statement.kind, block.results, statement.outputs)]


def trace_program(
    program: Program,
    statements: Sequence[Statement],
    live: Live,
    limits: Limits,
    run_eager: Callable[[Statement, list[Any]], Sequence[Any]],
) -> Trace:
    """Lower every statement that can be, and put off those that wait for computed data."""
    tracer = _Tracer(program, live, limits)
    pending, eager, rest = list(reversed(statements)), [], []
    while pending:
        statement = pending.pop()
        action = statement.action
        try:
            if not all(map(tracer.knows, statement.inputs)):
                rest.append(statement)
            elif isinstance(action, Lower):
                tracer.lower(statement, action)
            elif isinstance(action, Branch | Inline):
                pending += reversed(tracer.expand(statement, action))
            elif (constants := _constant_inputs(tracer, statement)) is not None:
                results = run_eager(statement, constants)
                tracer.define(statement.outputs, [_each(tracer.constant, fetch(result)) for result in results])
            else:
                eager.append(statement)
        except _NeedsRunning:
            rest.append(statement)
        except DualnetError as error:
            error.blame(statement.kind, statement.name)
            raise
    return _conclude(tracer, program, eager, rest)


def _constant_inputs(tracer: _Tracer, statement: Statement) -> list[Any] | None:
    inputs = [tracer.lookup(name) for name in statement.inputs]
    flat = [value for item in inputs if item for value in (item if isinstance(item, list) else [item])]
    return [_each(lambda x: x.constant, item) for item in inputs] if all(x.constant for x in flat) else None


def _conclude(tracer: _Tracer, program: Program, eager: list[Statement], rest: list[Statement]) -> Trace:
    last = not eager and not rest
    outputs: list[Value] = []

    def export(value: Value) -> Any:
        if (program.inner or not last) and (value.constant or value in tracer.slots):
            return value.constant or tracer.slots[value]
        outputs.append(value)  # a result is always a new array, even if it is a constant or an input
        return len(outputs) - 1

    names = list(program.results) if last else sorted(needed(eager + rest, program.results)[1])
    exports = {
        name: _each(export, tracer.lookup(name))
        for name in dict.fromkeys(names)
        if tracer.knows(name) and (last or not _is_own_constant(tracer.lookup(name), program.constants.get(name)))
    }
    if rest and not eager and not outputs:
        raise UnsupportedError(f"{rest[0].kind} {rest[0].name!r} needs a value that cannot be computed before it")
    graph = Graph([], tracer.nodes, outputs)
    graph.trim()
    read = graph.uses()
    graph.inputs = [value for value in tracer.slots if read[value]]
    guards = [(probe, array.tobytes()) for probe, array in tracer.guards.values()]
    return Trace(graph, [tracer.slots[x] for x in graph.inputs], guards, exports, eager, None if last else rest)


def _is_own_constant(value: Any, constant: Constant | None) -> bool:
    return constant is not None and isinstance(value, Value) and value.constant is constant

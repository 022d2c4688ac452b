"""Traces a program for the data that it was fed, as far as that can go without running anything."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dualnet.errors import DualnetError, ModelError, UnsupportedError
from dualnet.ir.constant import Constant
from dualnet.ir.expr import I64
from dualnet.ir.graph import Graph, Node, Op, Type, Value
from dualnet.ir.program import (
    Block,
    Branch,
    Control,
    Host,
    Inline,
    Lower,
    LowerOrHost,
    Program,
    Statement,
    fetch,
    needed,
    rename,
)
from dualnet.ir.sizes import Scope, deferred, is_free, pinned
from dualnet.ir.sizes.numbers import TYPICAL_SIZE
from dualnet.ir.sizes.scope import LEAST_FREE
from dualnet.ir.tensor import on_host
from dualnet.limits import Limits
from dualnet.ops.builder import Builder, is_small
from dualnet.ops.movement import Gather, Slice
from dualnet.ops.shape_arithmetic import Elements

Live = Mapping[str, Any]
"""Named data between plans. Each is an array, a device array, a constant, a list of those, or None."""
Slot = tuple[str, int | None]
"""A name, and a position if the name is a sequence's."""
FreeAxes = Collection[int]

_MOST_NODES_FOLLOWED = 32
_TYPICAL_BATCH = 8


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


def free_axes(free: Mapping[str, FreeAxes] | None, name: str, shape: tuple[int, ...]) -> list[int]:
    axes = () if free is None else free.get(name, range(len(shape)))
    return [axis for axis in axes if axis < len(shape) and shape[axis] >= LEAST_FREE]


def _read_source(live: Live, slot: Slot, axis: int | None) -> int | bytes:
    data = pick(live, slot)
    if axis is not None:
        return data.shape[axis]
    if isinstance(data, Type):
        raise NotFed
    return on_host(data).tobytes()


def _reads_content(scope: Scope, nest: Any) -> bool:
    """Whether it depends on a fed value, and not on shapes alone."""
    contents = {source.number for source in scope.sources if isinstance(source.hint, bytes)}
    return bool(contents) and not contents.isdisjoint(scope.unknowns_behind(scope.normal(nest)))


@deferred
def _from_bytes(content: Any, kind: Type) -> Any:
    return np.frombuffer(content, kind.dtype).reshape(kind.shape)


@dataclass(frozen=True)
class Trace:
    graph: Graph
    """For the plan to take over."""
    inputs: list[Slot]
    scope: Scope
    sources: list[tuple[Slot, int | None]]
    """Where each of the scope's sources is found: the size of an axis, or without one, a small tensor's content."""
    is_body: bool
    free: dict[str, FreeAxes]
    """The free axes of the tensors that live on."""
    exports: dict[str, Any]
    """What lives on: an output's index, a `Slot` that is passed on, a constant, a table, a list of those, or None."""
    eager: list[Statement]
    """The `Host` and `Control` statements that run after the graph."""
    rest: list[Statement] | None
    """What is left to trace after that, or None if the exports are the program's results."""

    def reads_content(self, nest: Any) -> bool:
        return _reads_content(self.scope, nest)

    def read_sources(self, live: Live) -> tuple[int | bytes, ...]:
        return tuple([_read_source(live, slot, axis) for slot, axis in self.sources])


class _Tracer(Builder):
    def __init__(self, program: Program, live: Live, free: Mapping[str, FreeAxes] | None, limits: Limits) -> None:
        super().__init__(limits)
        self._program, self._live, self._free = program, live, free
        self.scope = Scope()
        self.found_at: list[tuple[Slot, int | None]] = []
        self.slots: dict[Value, Slot] = {}
        self.values: dict[str, Any] = {"": None}
        self._followed: dict[Value, Value] = {}

    def _free_shape(self, slot: Slot, shape: tuple[int, ...]) -> tuple[int, ...]:
        sizes = list(shape)
        for axis in free_axes(self._free, slot[0], shape):
            is_batch = axis == 0 and len(shape) > 1
            sizes[axis] = self.scope.free_size(shape[axis], _TYPICAL_BATCH if is_batch else TYPICAL_SIZE)
            self.found_at.append((slot, axis))
        return tuple(sizes)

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
        shape = data.shape if isinstance(data, Constant) else self._free_shape(slot, data.shape)
        self.limits.check_tensor(shape, data.dtype)
        if isinstance(data, Constant) or 0 in shape:
            value = self.constant(data) if isinstance(data, Constant) else self.zeros(Type(shape, data.dtype))
        else:
            value = Value(shape, data.dtype)
            self.slots[value] = slot
        value.name = slot[0]
        return value

    def add(self, op: Op, *inputs: Value) -> Value:
        """A body's slice that moves with the turn becomes a gather, so that all turns have the same launches."""
        if isinstance(op, Slice) and self._program.inner and _reads_content(self.scope, op.starts):
            (x,) = inputs
            op.infer(x)
            for axis, (start, step, count) in enumerate(zip(op.starts, op.steps, op.shape, strict=True)):
                if _reads_content(self.scope, start):
                    rows = self.table(Type((count,), I64), np.arange, start, start + count * step, step)
                    x = self.add(Gather(axis), x, rows)
                else:
                    x = self.narrow(x, axis, start, count, step)
            return x
        return super().add(op, *inputs)

    def read(self, value: Value) -> np.ndarray:
        return super().read(self._on_host(value))

    def elements(self, value: Value) -> Elements:
        if self._free is None and value.constant is None and value.table is None:
            return tuple(self.read(value).ravel().tolist())
        return super().elements(self._on_host(value))

    def _on_host(self, value: Value) -> Value:
        """The value as a table, if it is fed, or comes by a few small steps from what is."""
        if value.constant or value.table is not None:
            return value
        if value not in self._followed:
            if (node := value.node) is None:
                source = self.scope.source(_read_source(self._live, self.slots[value], None))
                self.found_at.append((self.slots[value], None))
                kind = Type(pinned(value.shape), value.dtype)
                self._followed[value] = self._table_of(kind, _from_bytes(source, kind))
            elif not _is_few_small_steps(node):
                raise _NeedsRunning
            else:
                inputs = [self._on_host(source) for source in node.inputs]
                with node.blamed():
                    results = self.follow(node.op, inputs, node.outputs)
                self._followed.update(zip(node.outputs, results, strict=True))
        return self._followed[value]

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


def _is_few_small_steps(last: Node) -> bool:
    nodes = [last]
    for node in nodes:
        if len(nodes) > _MOST_NODES_FOLLOWED or not all(map(is_small, node.inputs + node.outputs)):
            return False
        nodes += {x.node: None for x in node.inputs if x.node and x.node not in nodes}
    return True


def trace_program(
    program: Program,
    statements: Sequence[Statement],
    live: Live,
    free: Mapping[str, FreeAxes] | None,
    limits: Limits,
    run_eager: Callable[[Statement, list[Any]], Sequence[Any]],
) -> Trace:
    """Lower every statement that can be, and put off those that wait for computed data."""
    tracer = _Tracer(program, live, free, limits)
    pending = list(reversed(statements))
    eager: list[Statement] = []
    rest: list[Statement] = []
    made_eagerly: set[str] = set()
    while pending:
        statement = pending.pop()
        action = statement.action
        try:
            if not all(map(tracer.knows, statement.inputs)):
                follows = all(tracer.knows(name) or name in made_eagerly for name in statement.inputs)
                if follows and isinstance(action, LowerOrHost):
                    statement = replace(statement, action=(action := Host(partial(action.function, None))))
                (eager if follows and isinstance(action, Host | Control) else rest).append(statement)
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
        made_eagerly.update(statement.outputs if eager and eager[-1] is statement else ())
    return _conclude(tracer, program, eager, rest)


def _constant_inputs(tracer: _Tracer, statement: Statement) -> list[Any] | None:
    inputs = [tracer.lookup(name) for name in statement.inputs]
    flat = [value for item in inputs if item for value in (item if isinstance(item, list) else [item])]
    return [_each(lambda x: x.constant, item) for item in inputs] if all(x.constant for x in flat) else None


def _conclude(tracer: _Tracer, program: Program, eager: list[Statement], rest: list[Statement]) -> Trace:
    last = not eager and not rest
    outputs: list[Value] = []

    def export(value: Value) -> Any:
        if (program.inner or not last) and value.node is None:
            return value.constant or tracer.slots.get(value, value.table)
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
    kept = needed(rest, program.results)[1]
    shapes: dict[str, Any] = {name: value.shape for name in exports if isinstance(value := tracer.lookup(name), Value)}
    for statement in eager:
        shapes.update(zip(statement.outputs, getattr(statement.action, "shapes", ()), strict=False))
    free: dict[str, FreeAxes] = {
        name: tuple(axis for axis, size in enumerate(shape) if is_free(size))
        for name, shape in shapes.items()
        if name in kept
    }
    inputs = [tracer.slots[x] for x in graph.inputs]
    return Trace(
        graph, inputs, tracer.scope, tracer.found_at, program.inner, free, exports, eager, None if last else rest
    )


def _is_own_constant(value: Any, constant: Constant | None) -> bool:
    return constant is not None and isinstance(value, Value) and value.constant is constant

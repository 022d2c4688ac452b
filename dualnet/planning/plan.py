"""From a traced graph to executables: passes, kernel choice, and a stage for each part that stays on one backend."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dualnet.backend import Backend, Executable, Kernel, KernelFailure, Repetition
from dualnet.backend.relay import Relay
from dualnet.ir.constant import Constant
from dualnet.ir.graph import Graph, Node, Snapshot, Type, Value
from dualnet.ir.resolving import Resolver
from dualnet.ir.sizes import Binding, Scope, evaluator, holds_symbols, identity, largest
from dualnet.ir.sizes.wording import describe_range
from dualnet.ir.tensor import AnyArray
from dualnet.ops.movement import ViewOp
from dualnet.passes import pipeline
from dualnet.planning.dump import dump
from dualnet.planning.selection import Choice, Selector
from dualnet.support.locks import cached_property

_MOST_CASES, _MOST_TABLE_BYTES = 16, 4 << 20
_dump_numbers = itertools.count()


@dataclass(frozen=True)
class Stage:
    backend: Backend
    graph: Graph
    executable: Executable


StageRunner = Callable[[Stage, list[AnyArray]], Sequence[AnyArray]]


class Plan:
    """One graph, ready to run. If some of its sizes are free, it first needs `at`."""

    retired = False
    """The network has let go of it, and so should whoever else keeps it."""
    table_bytes = 0
    """Of the tables that were made for its sizes."""
    in_floats: Plan | None = None
    """The same without binary layers, for feeds that bring a NaN to one."""

    def __init__(
        self, graph: Graph, selector: Selector, rewritten: bool = True, binary: bool = True, scope: Scope | None = None
    ) -> None:
        """The plan takes the graph over, and changes it."""
        options = selector.options
        self.rewritten = rewritten
        """False for a graph that has been through the passes already, such as a reproducer's."""
        self.binary = binary
        """False keeps float layers as they are, even where their inputs and weights are signs."""
        self.input_names = [value.name for value in graph.inputs]
        graph.adopt_tables()
        self.graph, self._traced = graph, Snapshot(graph)
        number = next(_dump_numbers)
        passes = pipeline(selector.backend, options, binary) if rewritten else []
        for index, (name, apply) in enumerate([("traced", Graph.trim), *passes]):
            apply(graph)
            graph.adopt_tables()
            if options.dump_dir is not None:
                dump(graph, options.dump_dir, f"plan{number}_{index}_{name}")
        self.remarks = tuple(graph.remarks)
        if scope is not None:
            scope.text_is_code = True
        while not hasattr(self, "stages"):
            self.choices = selector.select(graph)
            graph.adopt_tables()
            options.limits.check("memory", _peak_bytes(graph), "the byte size of the tensors that a plan holds at once")
            try:
                self.stages = [self._compile(*part) for part in _partition(graph, self.choices, selector.backend)]
            except KernelFailure as failure:
                selector.reject(failure)
        self._runnable, self.is_one_stage = self.stages, [stage.graph for stage in self.stages] == [graph]
        given = {value.name: value.shape for value in graph.inputs if value.table is None}
        self.serves = describe_range(scope or Scope(), given)
        self.output_types = [Type(value.shape, value.dtype) for value in graph.outputs]
        self.tables: list[AnyArray] = []
        """What must follow the inputs that the request gives."""
        self._upload = selector.backend.upload
        contents: list[Any] = [value.table for value in graph.inputs if value.table is not None]
        self._made = [place for place, content in enumerate(contents) if not isinstance(content, Constant)]
        contents = [selector.uploads.get(x, "table", self._upload) if isinstance(x, Constant) else x for x in contents]
        sized = [(node.op, *(x.shape for x in node.outputs)) for node in graph.nodes if scope and scope.sources]
        is_general = contents or holds_symbols(([x.shape for x in graph.inputs], sized))
        self._evaluate = evaluator([self.output_types, *contents]) if is_general else None

    @property
    def general(self) -> Plan:
        """The plan that this one is a case of, or else itself."""
        return self

    def at(self, binding: Binding) -> Plan:
        """The plan for one request's sizes."""
        if self._evaluate is None:
            return self
        output_types, *tables = self._evaluate(binding)
        stages = [Stage(stage.backend, stage.graph, stage.executable.at(binding)) for stage in self.stages]
        case = _Case(self, binding, stages, output_types, list(map(self._upload, tables)))
        case.table_bytes = sum(tables[place].nbytes for place in self._made)
        return case

    def _compile(self, backend: Backend, part: Graph) -> Stage:
        kernels = {node: self.choices[node].kernel for node in part.nodes if node in self.choices}
        return Stage(backend, part, backend.compile(part, kernels))

    @cached_property
    def traced(self) -> Graph:
        """The graph before any pass, from which a cross-check builds the other side."""
        return self._traced.restore()

    def run(self, inputs: Sequence[AnyArray], run_stage: StageRunner | None = None) -> list[AnyArray]:
        """Inputs may be anywhere. Outputs are on the device of the stage that made them."""
        return _run(self.graph, self.stages, inputs, run_stage)

    def repeat(self, inputs: Sequence[AnyArray], repetition: Repetition) -> tuple[list[AnyArray], int] | None:
        """Only for a plan that `is_one_stage`."""
        (stage,) = self._runnable
        return stage.executable.repeat([stage.backend.upload(memory) for memory in inputs], repetition)

    def start(self, inputs: Sequence[AnyArray], relay: Relay) -> list[AnyArray] | None:
        """Likewise."""
        (stage,) = self._runnable
        return relay.start(stage.executable, [stage.backend.upload(memory) for memory in inputs])

    def steps(self) -> Iterator[tuple[Stage, Node, Kernel]]:
        return ((stage, node, kernel) for stage in self.stages for node, kernel in stage.executable.steps)


class _Case(Plan):
    """A plan at one request's sizes. Running it needs no graph of those sizes, so that is made only for who looks."""

    def __init__(
        self, general: Plan, binding: Binding, stages: list[Stage], output_types: list[Type], tables: list[AnyArray]
    ) -> None:
        self._general, self._binding, self._runnable = general, binding, stages
        self.rewritten, self.binary, self.remarks = general.rewritten, general.binary, general.remarks
        self.is_one_stage, self.serves = general.is_one_stage, general.serves
        self.input_names, self.output_types, self.tables = general.input_names, output_types, tables

    @property
    def general(self) -> Plan:
        return self._general

    def run(self, inputs: Sequence[AnyArray], run_stage: StageRunner | None = None) -> list[AnyArray]:
        return super().run(inputs, run_stage) if run_stage else _run(self._general.graph, self._runnable, inputs)

    def __getattr__(self, name: str) -> Any:
        if name not in ("graph", "choices", "stages"):
            raise AttributeError(name)
        return self._resolved[name]

    @cached_property
    def _resolved(self) -> dict[str, Any]:
        resolver, stages = Resolver(self._binding), []
        for stage in self._runnable:
            executable = copy.copy(stage.executable)
            executable.steps = [(resolver.node(node), kernel) for node, kernel in executable.steps]
            stages.append(Stage(stage.backend, resolver.graph(stage.graph), executable))
        choices = {resolver.node(node): choice for node, choice in self._general.choices.items()}
        return {"graph": resolver.graph(self._general.graph), "choices": choices, "stages": stages}

    @cached_property
    def traced(self) -> Graph:
        traced = Resolver(self._binding).graph(self._general._traced.restore())
        traced.inputs += [replace(table) for table in self.graph.inputs[len(traced.inputs) :]]  # those that passes made
        return traced


def are_too_many(count: int, latest: Plan) -> bool:
    """For those who keep plans at the sizes of recent requests. Each is quickly made again."""
    return count >= _MOST_CASES or count * latest.table_bytes > _MOST_TABLE_BYTES


def _run(
    graph: Graph, stages: Sequence[Stage], inputs: Sequence[AnyArray], run_stage: StageRunner | None = None
) -> list[AnyArray]:
    if stages and stages[0].graph is graph and run_stage is None:  # any other stage has its own order of inputs
        stage = stages[0]
        return stage.executable.run([stage.backend.upload(memory) for memory in inputs])
    memories = dict(zip(graph.inputs, inputs, strict=True))
    results: dict[Value, list[AnyArray]] = {}
    for stage in stages:
        uploaded = [stage.backend.upload(memories[value]) for value in stage.graph.inputs]
        outputs = run_stage(stage, uploaded) if run_stage else stage.executable.run(uploaded)
        for value, memory in zip(stage.graph.outputs, outputs, strict=True):
            memories[value] = memory
            results.setdefault(value, []).append(memory)
    return [results[value].pop() for value in graph.outputs]


def _peak_bytes(graph: Graph) -> int:
    """What any backend needs for activations and outputs. A view takes no room unless it is an output."""
    unread, outputs = graph.uses(), set(graph.outputs)
    sizes: dict[Value, int] = {}
    held, peaks = 0, {}
    for node in graph.nodes:
        for value in node.outputs:
            sizes[value] = value.nbytes if value in outputs or not isinstance(node.op, ViewOp) else 0
            held += sizes[value]
        peaks[identity(held)] = held
        for value in node.inputs:
            unread[value] -= 1
            held -= 0 if unread[value] else sizes.pop(value, 0)
    return largest(0, *peaks.values())


def _partition(graph: Graph, choices: Mapping[Node, Choice], primary: Backend) -> list[tuple[Backend, Graph]]:
    """Put each node into the earliest stage of its backend that can hold it, which makes for the fewest transfers."""
    if all(choice.backend is primary for choice in choices.values()):
        return [(primary, graph)]
    stages = [(primary, Graph([], [], []))]
    made_in: dict[Value, int] = {}
    for node in graph.nodes:
        index = max((made_in.get(value, 0) for value in node.inputs), default=0)
        if node in choices:  # a structural node stays with its input
            backend = choices[node].backend
            index = next((i for i in range(index, len(stages)) if stages[i][0] is backend), len(stages))
            if index == len(stages):
                stages.append((backend, Graph([], [], [])))
        stages[index][1].nodes.append(node)
        made_in.update(dict.fromkeys(node.outputs, index))

    for value in graph.outputs:  # an output that is listed twice is returned as two arrays
        stages[made_in.get(value, 0)][1].outputs.append(value)
    exported = set(graph.outputs)
    for index, (_, part) in enumerate(stages):
        passed_on = [value for value in part.outputs if value not in made_in]
        read = dict.fromkeys([*(value for node in part.nodes for value in node.inputs), *passed_on])
        part.inputs = [value for value in read if not value.constant and made_in.get(value) != index]
        for value in part.inputs:
            if value in made_in and value not in exported:
                exported.add(value)
                stages[made_in[value]][1].outputs.append(value)
    return [(backend, part) for backend, part in stages if part.outputs]

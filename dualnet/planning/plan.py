"""From a traced graph to executables: passes, kernel choice, and a stage for each part that stays on one backend."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from dualnet.backend import Backend, Executable, Kernel, KernelFailure
from dualnet.ir.graph import Graph, Node, Value
from dualnet.ir.tensor import AnyArray
from dualnet.ops.movement import ViewOp
from dualnet.passes import pipeline
from dualnet.planning.dump import dump
from dualnet.planning.selection import Choice, Selector
from dualnet.planning.snapshot import Snapshot
from dualnet.support.locks import cached_property

_dump_numbers = itertools.count()


@dataclass(frozen=True)
class Stage:
    backend: Backend
    graph: Graph
    executable: Executable


StageRunner = Callable[[Stage, list[AnyArray]], Sequence[AnyArray]]


class Plan:
    """One graph of concrete shapes, ready to run."""

    def __init__(self, graph: Graph, selector: Selector, rewritten: bool = True, binary: bool = True) -> None:
        """The plan takes the graph over, and changes it."""
        options = selector.options
        self.rewritten = rewritten
        """False for a graph that has been through the passes already, such as a reproducer's."""
        self.binary = binary
        """False keeps float layers as they are, even where their inputs and weights are signs."""
        self.graph, self._traced = graph, Snapshot(graph)
        number = next(_dump_numbers)
        passes = pipeline(selector.backend, options, binary) if rewritten else []
        for index, (name, apply) in enumerate([("traced", Graph.trim), *passes]):
            apply(graph)
            if options.dump_dir is not None:
                dump(graph, options.dump_dir, f"plan{number}_{index}_{name}")
        self.remarks = tuple(graph.remarks)
        while not hasattr(self, "stages"):
            self.choices = selector.select(graph)
            options.limits.check("memory", _peak_bytes(graph), "the byte size of the tensors that a plan holds at once")
            try:
                self.stages = [self._compile(*part) for part in _partition(graph, self.choices, selector.backend)]
            except KernelFailure as failure:
                selector.reject(failure)

    def _compile(self, backend: Backend, part: Graph) -> Stage:
        kernels = {node: self.choices[node].kernel for node in part.nodes if node in self.choices}
        return Stage(backend, part, backend.compile(part, kernels))

    @cached_property
    def traced(self) -> Graph:
        """The graph before any pass, from which a cross-check builds the other side."""
        return self._traced.restore()

    def run(self, inputs: Sequence[AnyArray], run_stage: StageRunner | None = None) -> list[AnyArray]:
        """Inputs may be anywhere. Outputs are on the device of the stage that made them."""
        if len(self.stages) == 1 and run_stage is None:
            stage = self.stages[0]
            return stage.executable.run([stage.backend.upload(memory) for memory in inputs])
        memories = dict(zip(self.graph.inputs, inputs, strict=True))
        results: dict[Value, list[AnyArray]] = {}
        for stage in self.stages:
            uploaded = [stage.backend.upload(memories[value]) for value in stage.graph.inputs]
            outputs = run_stage(stage, uploaded) if run_stage else stage.executable.run(uploaded)
            for value, memory in zip(stage.graph.outputs, outputs, strict=True):
                memories[value] = memory
                results.setdefault(value, []).append(memory)
        return [results[value].pop() for value in self.graph.outputs]

    def steps(self) -> Iterator[tuple[Stage, Node, Kernel]]:
        return ((stage, node, kernel) for stage in self.stages for node, kernel in stage.executable.steps)


def _peak_bytes(graph: Graph) -> int:
    """What any backend needs for activations and outputs. A view takes no room unless it is an output."""
    unread, outputs = graph.uses(), set(graph.outputs)
    sizes: dict[Value, int] = {}
    held = peak = 0
    for node in graph.nodes:
        for value in node.outputs:
            sizes[value] = value.nbytes if value in outputs or not isinstance(node.op, ViewOp) else 0
            held += sizes[value]
        peak = max(peak, held)
        for value in node.inputs:
            unread[value] -= 1
            held -= 0 if unread[value] else sizes.pop(value, 0)
    return peak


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

"""What a network does for given inputs, step by step, and how long each step takes."""

from __future__ import annotations

import statistics
import time
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from dualnet.backend import Kernel
from dualnet.ir.graph import Node
from dualnet.ir.program import Host, Statement
from dualnet.ir.tensor import AnyArray
from dualnet.ops.elementwise import unfuse
from dualnet.ops.movement import Broadcast, Gather
from dualnet.planning.performer import Performer
from dualnet.planning.plan import Plan, Stage
from dualnet.support.text import printable, table

_PROFILE_RUNS = 5


@dataclass(frozen=True)
class Step:
    nodes: tuple[str, ...]
    """The model's names for the nodes that the step computes."""
    backend: str
    kernel: str
    storage: str
    op: str
    result: str
    """The type and shape of its outputs."""
    moved: str | None = None
    """Why it runs on another backend than the network's."""
    flops: int = 0
    """The arithmetic of the op's definition. A Winograd kernel does less."""
    bytes: int = 0
    """The size of all that it reads and writes."""
    seconds: float | None = None


@dataclass(frozen=True)
class Explanation:
    """The steps of a run. Print it for a table."""

    backend: str
    device: str
    steps: tuple[Step, ...]
    arena_bytes: int
    peak: tuple[float, float] | None = None
    """In a profile, the device's measured FLOP and bytes a second, if its backend measures them."""
    fallback: str | None = None
    """Why backend "auto" runs on the CPU, if it does."""
    remarks: tuple[str, ...] = ()
    """What the optimiser nearly did, such as a fusion, and what stood in its way."""
    serves: tuple[str, ...] = ()
    """For each plan of the run, the input shapes that it serves."""

    @property
    def seconds(self) -> float | None:
        times = [step.seconds for step in self.steps if step.seconds is not None]
        return sum(times) if times else None

    def __str__(self) -> str:
        header = ["#", "op", "result", "backend", "kernel", "storage"]
        rows = [[str(i), s.op, s.result, s.backend, s.kernel, s.storage] for i, s in enumerate(self.steps)]
        summary = f"{len(rows)} steps on {self.backend} ({self.device}), {self.arena_bytes / 1e6:.1f} MB of activations"
        if self.seconds is not None:
            header += ["ms", "rate"]
            rows = [row + self._timing(step) for row, step in zip(rows, self.steps, strict=True)]
            summary += f", {self.seconds * 1e3:.3f} ms"
        if self.peak:
            summary += f"; measured peak {self.peak[0] / 1e9:.0f} GFLOP/s, {self.peak[1] / 1e9:.0f} GB/s"
        rows = [[*row, ", ".join(step.nodes)] for row, step in zip(rows, self.steps, strict=True)]
        moves = [[str(i), s.backend, s.moved] for i, s in enumerate(self.steps) if s.moved]
        notes = [table(["#", "moved to", "because"], moves)] if moves else []
        notes += [printable(f"on the CPU, because {self.fallback}")] if self.fallback else []
        notes += [printable(f"a plan serves {shapes}") for shapes in self.serves]
        return "\n".join([table([*header, "nodes"], rows), *notes, *map(printable, self.remarks), summary])

    def _timing(self, step: Step) -> list[str]:
        """The time, and the rate of whichever limits the step: arithmetic or memory."""
        seconds = max(step.seconds or 0, 1e-9)
        flop_peak, byte_peak = self.peak or (4, 1)
        by_arithmetic = step.flops / flop_peak > step.bytes / byte_peak
        rate, peak, unit = (step.flops, flop_peak, "GFLOP/s") if by_arithmetic else (step.bytes, byte_peak, "GB/s")
        share = f" ({rate / seconds / peak:.0%})" if self.peak and step.backend == self.backend else ""
        return [f"{seconds * 1e3:.3f}", f"{rate / seconds / 1e9:.1f} {unit}{share}"]


def describe(plan: Plan, stage: Stage, node: Node, kernel: Kernel) -> Step:
    choice = plan.choices.get(node)
    return Step(
        nodes=node.sources,
        backend=stage.backend.name,
        kernel=kernel.name,
        storage=kernel.storage,
        op=node.op.label,
        result=" ".join(map(repr, node.outputs)),
        moved=choice.moved if choice else None,
        flops=node.op.flops(node.inputs, node.outputs),
        bytes=_traffic(node),
    )


def _traffic(node: Node) -> int:
    """A gather reads only what it picks, and a broadcast tensor is read once."""
    sizes = [(x.node.inputs[0] if x.node and isinstance(x.op, Broadcast) else x).nbytes for x in node.inputs]
    if isinstance(unfuse(node)[0], Gather):
        sizes[0] = min(sizes[0], node.output.size * node.inputs[0].dtype.itemsize)
    return sum(sizes) + sum(value.nbytes for value in node.outputs)


class Recorder(Performer):
    """Lists each step once. If `timed`, a step that a loop repeats gets the sum of its times."""

    def __init__(self, timed: bool) -> None:
        self._timed = timed
        self.steps: dict[Hashable, Step] = {}
        self.remarks: dict[str, None] = {}
        self.serves: dict[Plan, str] = {}
        self.arena_bytes = 0

    def run_plan(self, plan: Plan, inputs: list[AnyArray], last: bool) -> Sequence[Any]:
        self.remarks |= dict.fromkeys(plan.remarks)
        self.serves |= {plan.general: plan.serves} if plan.serves else {}
        keys = {}
        for number, (stage, node, kernel) in enumerate(plan.steps()):
            keys[node] = plan.general, number
            if keys[node] not in self.steps:
                self.steps[keys[node]] = describe(plan, stage, node, kernel)
            self.arena_bytes = max(self.arena_bytes, stage.executable.arena_bytes)
        if self._timed:
            return plan.run(inputs, partial(self._time_stage, keys))
        return [None] * len(plan.graph.outputs) if last else plan.run(inputs)

    def _time_stage(self, keys: Mapping[Node, Hashable], stage: Stage, inputs: list[AnyArray]) -> list[AnyArray]:
        outputs = stage.executable.run(inputs)
        runs = [stage.executable.profile(inputs) for _ in range(_PROFILE_RUNS)]
        for (node, _), times in zip(stage.executable.steps, zip(*runs, strict=True), strict=True):
            self._add_time(keys[node], statistics.median(times))
        return outputs

    def run_host(self, statement: Statement, action: Host, arrays: list[Any]) -> Sequence[Any]:
        reason = "the shape of its result depends on its data"
        step = Step((statement.name,), "reference", "numpy", "buffer", statement.kind, "dynamic", reason)
        self.steps.setdefault(id(statement), step)
        start = time.perf_counter()
        results = action.function(*arrays)
        if self._timed:
            self._add_time(id(statement), time.perf_counter() - start)
        return results

    def _add_time(self, key: Hashable, seconds: float) -> None:
        self.steps[key] = replace(self.steps[key], seconds=(self.steps[key].seconds or 0) + seconds)

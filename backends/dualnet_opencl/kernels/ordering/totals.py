"""`Cumulative`. A work-item walks one run of a line, and starts from the running total of the runs before it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from dualnet.backend.lines import around, counts
from dualnet.backend.strides import View
from dualnet.ir.expr import compute_dtype
from dualnet.ir.graph import Node
from dualnet.ops.ordering import Cumulative
from dualnet.schedule import Task
from dualnet.support.integers import ceil_div
from dualnet_opencl.codegen.launch import Launch
from dualnet_opencl.codegen.tensors import temporary
from dualnet_opencl.device.target import Target
from dualnet_opencl.kernels.registry import Variant, family

_RUN = 64
_DENSE = around(1, 3)


def combination(mode: str, dtype: np.dtype, a: str, b: str) -> str:
    """The C for "add", "mul", "min" or "max". Integers wrap, which C promises only of unsigned ones."""
    if mode in ("min", "max"):
        return f"{'LEAST' if mode == 'min' else 'GREATEST'}({a}, {b})"
    cast = "" if dtype.kind == "f" else "(ulong)" if dtype.itemsize == 8 else "(uint)"
    return f"{cast}{a} {'+' if mode == 'add' else '*'} {cast}{b}"


@family(Cumulative)
def offer_cumulative(node: Node, target: Target) -> Iterator[Variant]:
    yield Variant(name="cumulative", emit=_cumulative)


def _cumulative(task: Task, target: Target) -> Iterator[Launch]:
    op, (x,), (y,) = task.node.op, task.inputs, task.outputs
    assert isinstance(op, Cumulative)
    yield from _accumulate(target, op.mode, x, y, around(op.axis, len(x.shape)))


def _accumulate(target: Target, mode: str, x: View, y: View, groups: Sequence[Iterable[int]]) -> Iterator[Launch]:
    (outer, length, inner), dtype = counts(x.shape, groups), compute_dtype(x.dtype)
    in_one = length <= _RUN or (mode == "prod" and dtype.kind == "f")  # a run's own product might overflow
    runs = 1 if in_one else ceil_div(length, _RUN)

    def launch(output: View, output_groups: Sequence[Iterable[int]], earlier: View | None, only_last: bool) -> Launch:
        made = Launch("accumulate", target, stable_alignment=False)
        made.computes_in(dtype)
        made.define(COMBINE=combination("add" if mode == "sum" else "mul", dtype, "total", "value"))
        made.define(NEUTRAL="-0.0f" if mode == "sum" else "1", ONLY_LAST=only_last, CONTINUES=earlier is not None)
        made.read("input", x, groups)
        made.write("output", output, output_groups)
        if earlier:
            made.read("earlier", earlier, _DENSE)
        made.sizes(length=length, run_length=length if in_one else _RUN)
        made.divisors(runs=runs, inner=inner)
        return made.over(outer * runs * inner)

    running = None
    if not in_one:
        totals, running = (temporary((outer, runs, inner), dtype) for _ in range(2))
        yield launch(totals, _DENSE, None, only_last=True)
        yield from _accumulate(target, mode, totals, running, _DENSE)
    yield launch(y, groups, running, only_last=False)

"""Runs a reproducer's step again, on this machine."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from dualnet.check import gaps, reproducer
from dualnet.check.comparison import Comparison
from dualnet.check.report import Report
from dualnet.check.side import Side
from dualnet.errors import InputError, UnsupportedError
from dualnet.ir.tensor import AnyArray, on_host
from dualnet.options import Options
from dualnet.planning.plan import Plan
from dualnet.planning.selection import Selector


def replay(content: bytes, sides: Sequence[Options] | None, options: Options) -> Report:
    """By default on the backend where it failed, with the same kernel and storage if the device has them."""
    saved, graph = reproducer.read(content, options)
    facts = saved.description
    notes = [f"It was saved from {facts['backend']} ({facts['device']}, {facts['driver']}): {facts['reason']}"]
    wanted = [replace(options, backend=facts["backend"])] if sides is None else sides
    if any(side.backend == "onnxruntime" for side in wanted):
        raise InputError("only an ONNX model can be checked against ONNX Runtime, and this is a reproducer")
    wanted = sorted(wanted, key=lambda side: side.backend != facts["backend"])
    inputs: list[AnyArray] = [x for x, constant in zip(saved.inputs, facts["constant"], strict=True) if not constant]
    with ExitStack() as stack:

        def open_side(side: Options, **choices: Any) -> Side:
            return stack.enter_context(closing(Side(Selector(replace(side, precision=facts["precision"], **choices)))))

        try:
            subject = open_side(wanted[0], storage=facts["storage"], kernels={facts["nodes"][0]: facts["kernel"]})
            plan = Plan(graph.copy(), subject.selector, rewritten=False)
        except (InputError, UnsupportedError):  # the report says so if another kernel serves
            subject = open_side(wanted[0])
            plan = Plan(graph.copy(), subject.selector, rewritten=False)
        comparison = Comparison(subject, open_side(wanted[1]) if wanted[1:] else None)
        outputs = [on_host(memory) for memory in comparison.run_plan(plan, inputs, True)]
        report = comparison.report()
    if subject.backend.name == facts["backend"] and all(step.kernel != facts["kernel"] for step in report.steps):
        notes.append(f"The kernel that failed there, {facts['kernel']}, does not serve this step here.")
    same = all(map(gaps.identical, outputs, saved.outputs))
    notes.append(f"The result here {'is the same as' if same else 'differs from'} the saved one.")
    return replace(report, notes=tuple(notes), keep_f32=())

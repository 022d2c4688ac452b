"""Checks the passes, which no step can: a step may compute just what it should, and that not be what the model says."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from dualnet.check import symptoms
from dualnet.check.side import Side
from dualnet.ir.expr import F64
from dualnet.ir.graph import Graph, Node, Value, evaluate
from dualnet.passes import pipeline
from dualnet.planning.plan import Plan

_GROSS_ERROR, _MANY = 1e-2, 0.02
"""Folded weights are rounded, so a few elements may land across a threshold. A wrong rewrite moves many, and far."""


def exact_values(graph: Graph, inputs: Sequence[np.ndarray]) -> Iterator[tuple[Node, Value, dict[Value, np.ndarray]]]:
    """Compute a graph in float64. Each value comes with the table that holds it, in which the caller may replace it."""
    arrays, unread = dict(zip(graph.inputs, inputs, strict=True)), graph.uses()
    for node in graph.nodes:
        results = evaluate(node.op, [x.constant.array() if x.constant else arrays[x] for x in node.inputs], None)
        for value, result in zip(node.outputs, results, strict=True):
            arrays[value] = result.astype(F64 if value.dtype.kind == "f" else value.dtype, copy=False)
            yield node, value, arrays
        for value in node.inputs:
            unread[value] -= 1
            if not unread[value]:
                arrays.pop(value, None)


def wrong_rewrite(side: Side, plan: Plan, inputs: Sequence[np.ndarray]) -> tuple[Node, str] | None:
    """The first node of the optimised graph that does not give the model's tensor of its name, in exact arithmetic."""
    graph = plan.graph
    if side.options.precision != "f32":  # weights that are rounded to halves would blur the comparison
        graph = plan.traced.copy()
        for _, apply in pipeline(side.backend, replace(side.options, precision="f32")):
            apply(graph)
    kept = {(x.name, x.shape, x.dtype) for node in graph.nodes for x in node.outputs if x.name}
    truth = {
        x.name: table[x] for _, x, table in exact_values(plan.traced, inputs) if (x.name, x.shape, x.dtype) in kept
    }
    for node, value, table in exact_values(graph, inputs):
        if value.name not in truth:
            continue
        got, want = table[value], truth.pop(value.name)
        table[value] = want  # so that each rewrite answers for itself alone
        with np.errstate(all="ignore"):
            sizes, error = np.abs(want.astype(F64)), np.abs(got.astype(F64) - want)
            wrong = np.asarray(error > _GROSS_ERROR * sizes[np.isfinite(sizes)].max(initial=1e-6))
            if wrong.sum() > max(2, _MANY * wrong.size):
                worst = np.unravel_index(np.argmax(np.where(wrong, error, 0)), wrong.shape)
                cause = "Its kernel is right, but optimising changed what it computes; optimize=False avoids that."
                return node, f"{cause} {symptoms.describe(got, want, wrong, worst)}"
    return None

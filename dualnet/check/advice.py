"""Suggests which nodes to keep in float32 when halves overflow or lose too much."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from dualnet.check.rewrites import exact_values
from dualnet.check.verdict import HALF_MAX
from dualnet.ir.expr import F16, F32, F64
from dualnet.ir.graph import Node, Value
from dualnet.planning.plan import Plan

NOTABLE_DRIFT = 0.02
_AMPLIFICATION = 8
_MARGIN = 0.5
"""Other inputs will give other values, so a node that comes this near to overflowing is kept too."""


def overflowing(plan: Plan, inputs: Sequence[np.ndarray]) -> list[str]:
    """Every node whose result or weights are too large for a half, and not just the first, which hides the rest."""
    halved = {name for node in plan.graph.nodes if _touches_halves(node, plan) for name in node.sources}
    stored = {x.name for node in plan.graph.nodes for x in node.outputs}
    step_of = {name: node.sources for node in plan.graph.nodes for name in node.sources}
    large = {value for value, array in zip(plan.traced.inputs, inputs, strict=True) if _too_large(array)}
    names: list[str] = []
    for node, value, table in exact_values(plan.traced, inputs):
        if value.dtype != F32 or node.op.moves_data:
            continue
        factors = node.inputs if node.op.terms(*node.inputs) > 1 else ()
        oversized = any(x in large or (x.constant and _too_large(x.constant.array())) for x in factors)
        ends_step = value.name in stored or any(step_of.get(name, ("",))[-1] == name for name in node.sources)
        if oversized or (ends_step and _too_large(table[value])):
            names += [name for name in node.sources if name in halved]
    names += [name for node in plan.graph.nodes if _has_infinite_weights(node) for name in node.sources[:1]]
    return list(dict.fromkeys(names))


def _touches_halves(node: Node, plan: Plan) -> bool:
    return node.output in plan.graph.outputs or any(x.dtype == F16 for x in node.inputs + node.outputs)


def _too_large(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" and bool(np.any(np.isfinite(array) & (np.abs(array) > _MARGIN * HALF_MAX)))


def _has_infinite_weights(node: Node) -> bool:
    """Folding a scale into weights can make them too large although the model's own are not."""
    factors = node.inputs[:2] if node.op.terms(*node.inputs) > 1 else ()
    return any(x.constant and x.dtype == F16 and np.isinf(x.constant.array()).any() for x in factors)


def amplifying(plan: Plan, inputs: Sequence[np.ndarray], drifts: Mapping[Node, float]) -> list[str]:
    """The steps at which drift leaps, and those that rounded what they read.

    The usual cause is a cancellation, and then every step that carried the large values there has a share in it.
    """
    peaks = {x: float(np.abs(table[x].astype(F64)).max(initial=0)) for _, x, table in exact_values(plan.graph, inputs)}
    carried: dict[Value, float] = {}
    culprits: set[Node] = set()
    for node in plan.graph.nodes:
        before = max((carried.get(value, 0) for value in node.inputs), default=0)
        after = drifts.get(node, before)
        carried.update(dict.fromkeys(node.outputs, after))
        if after > NOTABLE_DRIFT and after > _AMPLIFICATION * before:
            culprits |= _feeders(node, peaks)
    chosen = (node for node in plan.graph.nodes if node in culprits and not node.op.moves_data)
    return list(dict.fromkeys(node.sources[-1] for node in chosen))


def _feeders(step: Node, peaks: Mapping[Value, float]) -> set[Node]:
    found, pending = {step}, [(value, True) for value in step.inputs]
    while pending:
        value, direct = pending.pop()
        if value.node and value.node not in found and (direct or peaks[value] > _AMPLIFICATION * peaks[step.output]):
            found.add(value.node)
            pending += [(source, direct and value.node.op.moves_data) for source in value.node.inputs]
    return found

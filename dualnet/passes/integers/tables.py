"""Replaces elementwise work on one tensor of bytes by a table, which also gives every backend the same bits."""

from __future__ import annotations

import numpy as np

from dualnet.ir.graph import Node, Value, evaluate
from dualnet.ir.sizes import same
from dualnet.ops.elementwise import Map
from dualnet.ops.quantization import BYTES, U8, Dequantize, Lookup
from dualnet.passes.rewrite import Rewriter

_MOST_NODES = 32


def as_lookup(b: Rewriter, last: Node) -> Value | None:
    """None also for a mere change of scale or a clamp, which arithmetic does quicker, and exactly."""
    chain: dict[Node, None] = {}
    arrays: dict[Value, np.ndarray] = {}
    sources: list[Value] = []

    def visit(node: Node, depth: int) -> bool:
        for x in node.inputs:
            if x.constant and (x.size == 1 or isinstance(node.op, Lookup)):
                arrays[x] = x.constant.array().ravel()
            elif x.node and (isinstance(x.op, Lookup) or (isinstance(x.op, Map | Dequantize) and x.dtype not in BYTES)):
                if x.node not in chain and (max(len(chain), depth) > _MOST_NODES or not visit(x.node, depth + 1)):
                    return False
            elif x.dtype in BYTES and same(x.shape, last.output.shape) and sources in ([], [x]):
                sources[:], arrays[x] = [x], np.arange(256, dtype=U8).view(x.dtype)
            else:
                return False
        chain[node] = None
        return True

    if not visit(last, 0) or not any(map(_is_more_than_a_clamp, chain)):
        return None
    for node in chain:  # in float64, where NumPy's functions do not differ enough between CPUs to change a code
        (arrays[node.output],) = evaluate(node.op, [arrays[x] for x in node.inputs], None)
    return b.add(Lookup(), *sources, b.constant(arrays[last.output]))


def _is_more_than_a_clamp(node: Node) -> bool:
    return isinstance(node.op, Lookup) or (isinstance(node.op, Map) and bool(set(node.op.expr.ops) - {"min", "max"}))

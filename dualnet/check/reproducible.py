"""The steps of quantised networks that leave a kernel no choice, and so must give the reference's very bits."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dualnet.check.intervals import Interval
from dualnet.ir.expr import F16, F32
from dualnet.ir.graph import Node, evaluate
from dualnet.ops.elementwise import Map, unfuse
from dualnet.ops.integer import IntegerLayer
from dualnet.ops.quantization import rounded_byte

_EXACTLY_ROUNDED = frozenset("add sub mul neg abs sign min max rint floor cast where lt le eq ne and or xor".split())  # noqa: SIM905
_SUBNORMAL = 4 * float(np.finfo(F32).tiny)  # hardware may take what is smaller for zero


def is_reproducible(node: Node) -> bool:
    """An integer layer, or arithmetic from codes to codes, with only ops that IEEE 754 defines to the last bit."""
    core, inputs, expr, _ = unfuse(node)
    if isinstance(core, Map):
        expr = core.expr
        from_codes = all(x.constant or x.dtype.kind in "iu" for x in inputs)
        if not from_codes or not any(rounded_byte(expr, index) for index in range(len(expr.instructions))):
            return False
    elif not isinstance(core, IntegerLayer):
        return False
    return node.output.dtype != F16 and (expr is None or _EXACTLY_ROUNDED.issuperset(expr.ops))


def only_result(node: Node, inputs: Sequence[np.ndarray]) -> tuple[np.ndarray, Interval]:
    (result,) = evaluate(node.op, inputs, node.outputs)
    point = Interval.point(result)
    return result, point.widened(_SUBNORMAL) if result.dtype.kind == "f" else point

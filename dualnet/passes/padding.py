"""Spells out a convolution's padding where skipping it would show."""

from __future__ import annotations

from dataclasses import replace

from dualnet.ir.graph import Node, Value
from dualnet.ops.convolution import Conv
from dualnet.passes.rewrite import Rewriter


def spell_out_padding(b: Rewriter, node: Node) -> Value | None:
    """Kernels may skip the taps that fall on padding, but zero times a weight that is not finite is NaN."""
    if not isinstance(op := node.op, Conv) or not any(op.window.before + op.window.after):
        return None
    (x, weights), none = node.inputs, (0,) * op.window.rank
    if weights.constant.is_finite() if weights.constant else weights.dtype.kind != "f":
        return None
    padded = b.pad(x, (0, 0, *op.window.before), (0, 0, *op.window.after))
    return b.add(replace(op, window=replace(op.window, before=none, after=none)), padded, weights)

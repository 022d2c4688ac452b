"""Rules that replace float sums of dequantised tensors by integer sums, dequantised."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from dualnet.ir.expr import F32, I32
from dualnet.ir.graph import Node, Value
from dualnet.ops.convolution import Conv, ConvTranspose
from dualnet.ops.decompositions import decompose
from dualnet.ops.integer import MOST_SAFE_TERMS, IntegerConv, IntegerLayer, IntegerMatMul, integer_layer
from dualnet.ops.matmul import MatMul
from dualnet.ops.movement import Gather, ViewOp
from dualnet.ops.pooling import Pool
from dualnet.ops.quantization import I8, Dequantize, is_all
from dualnet.ops.reduction import Reduce
from dualnet.passes.integers.codes import as_bytes, as_quantized
from dualnet.passes.rewrite import Rewriter, number, operands
from dualnet.passes.simplify import without_pad

_MOST_SAFE_CODES = (1 << 31) // 255


def _real(b: Rewriter, sums: Value, scale: Value) -> Value:
    return b.add(Dequantize(), sums, scale, b.constant(0, I32))


def find_layer(b: Rewriter, node: Node) -> Value | None:
    op = node.op
    if not isinstance(op, Conv | ConvTranspose | MatMul):
        return None
    if not (x := as_bytes(b, node.inputs[0])) or not (w := as_bytes(b, node.inputs[1])):
        return None
    x_axes = w_axes = range(1 - x.codes.rank, 0)
    if isinstance(op, MatMul):
        x_axes, w_axes = range(-1, 0), range(-2, -1)
    if not x.is_uniform_along(x_axes) or not w.is_uniform_along(w_axes):
        b.remark(node, "sums floats: a scale or a zero point varies within its sums")
        return None
    if op.terms(*node.inputs) > MOST_SAFE_TERMS:
        b.remark(node, f"sums floats: more than {MOST_SAFE_TERMS:,} products might overflow 32 bits")
        return None
    if isinstance(op, MatMul):
        return _real(
            b, integer_layer(b, IntegerMatMul(), x.codes, w.codes, x.zero, w.zero), b.map("mul", x.scale, w.scale)
        )
    scale = b.map("mul", x.scale, b.reshape(w.scale, w.scale.shape[:-1]))
    if isinstance(op, Conv) and op.window.rank <= 2:
        return _real(b, integer_layer(b, IntegerConv(op.window, op.groups), x.codes, w.codes, x.zero, w.zero), scale)
    # Without their scales, the operands pass through the planar convolutions that this one is made of.
    parts = decompose(op, b, *(b.add(Dequantize(), side.codes, b.constant(1, F32), side.zero) for side in (x, w)))
    return b.map("mul", parts, scale) if isinstance(parts, Value) else None


def absorb_pad(b: Rewriter, node: Node) -> Value | None:
    op = node.op
    if not isinstance(op, IntegerConv) or not (found := without_pad(b, node.inputs[0], op.window)):
        return None
    return (
        b.add(replace(op, window=found.window), found.image, *node.inputs[1:])
        if found.fill == number(node.inputs[2])
        else None
    )


def join_bias(b: Rewriter, node: Node) -> Value | None:
    """A bias in the same steps as a layer's sums is added to the integers."""
    pair = sorted(operands(node.output, "add") or (), key=lambda value: value.constant is not None)
    if not pair or not pair[1].constant or pair[0].shape != node.output.shape:
        return None
    if not (sums := as_quantized(b, pair[0])) or not (bias := as_quantized(b, pair[1])):
        return None
    layer = sums.codes.node
    while layer and isinstance(layer.op, ViewOp):
        layer = layer.inputs[0].node
    if not layer or not isinstance(layer.op, IntegerLayer) or not sums.scale.constant or bias.codes.dtype != I32:
        return None
    largest = np.abs(b.read(bias.codes).astype(float)).max() + 255**2 * layer.op.terms(*layer.inputs)
    alike = np.allclose(b.read(sums.scale), b.read(bias.scale), rtol=2.0**-22, atol=0)
    if alike and largest < 1 << 31 and is_all(sums.zero, 0) and is_all(bias.zero, 0):
        return _real(b, b.map("add", sums.codes, bias.codes), sums.scale)
    return None


def find_mean(b: Rewriter, node: Node) -> Value | None:
    op = node.op
    if not isinstance(op, Reduce) or op.mode not in ("sum", "mean") or not (x := as_bytes(b, node.inputs[0])):
        return None
    axis, count = op.axis - x.codes.rank, x.codes.shape[op.axis]
    if not x.is_uniform_along(range(axis, axis + 1)) or count > _MOST_SAFE_CODES:
        return None
    steps = b.map(lambda code, zero: code.cast(I32) - zero.cast(I32), x.codes, x.zero)
    return _real(
        b, b.add(Reduce(op.axis, "sum"), steps), b.map("div", x.scale, count) if op.mode == "mean" else x.scale
    )


def find_average(b: Rewriter, node: Node) -> Value | None:
    """An average pool is a depthwise convolution with ones."""
    op = node.op
    if not isinstance(op, Pool) or op.mode == "max" or op.window.rank > 2 or not (x := as_bytes(b, node.inputs[0])):
        return None
    window, (_, channels, *image) = op.window, x.codes.shape
    if not x.per_tensor or math.prod(window.size) > MOST_SAFE_TERMS:
        return None
    axes = zip(op.size, window.stride, window.span, window.before, image, strict=True)
    after = tuple(max((count - 1) * step + span - before - size, 0) for count, step, span, before, size in axes)
    whole = replace(window, after=after)
    if whole.positions(tuple(image)) != op.size:
        return None
    cells = np.array(math.prod(window.size))
    if any(window.before + after):
        cells = np.maximum(math.prod(np.ix_(*(op.cells(axis, size) for axis, size in enumerate(image)))), 1)
    ones = b.broadcast(b.constant(1, I8), (channels, 1, *window.size))
    sums = integer_layer(b, IntegerConv(whole, channels), x.codes, ones, x.zero, b.constant(0, I8))
    return _real(b, sums, b.map("div", x.scale, b.constant(cells, F32)))


def gather_codes(b: Rewriter, node: Node) -> Value | None:
    """A table of embeddings stays in 8 bits."""
    found = as_bytes(b, node.output) if isinstance(node.op, Gather) else None
    return found and b.add(Dequantize(), *found)


RULES = (find_layer, absorb_pad, join_bias, find_mean, find_average, gather_codes)

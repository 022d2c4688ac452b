"""Primitives that combine many elements: convolutions, fully_connected, pooling, lrn and softmax."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from dualnet.errors import ModelError, describe_shape
from dualnet.frontends.ops.windows import places_of_maxima
from dualnet.frontends.topology.arguments import axis_index, choice, pair, real, whole, wholes
from dualnet.frontends.topology.operand import Operand, Result
from dualnet.ir.expr import I32
from dualnet.ir.graph import Shape, Value
from dualnet.ir.layout import DTYPES, dtype_name
from dualnet.ops import bits
from dualnet.ops import lrn as local_response
from dualnet.ops.builder import Builder
from dualnet.ops.convolution import Conv, ConvTranspose
from dualnet.ops.custom import CustomOp
from dualnet.ops.matmul import MatMul
from dualnet.ops.pooling import POOL_MODES, Pool
from dualnet.ops.reduction import Softmax
from dualnet.ops.window import Window
from dualnet.support.integers import ceil_div

WITH_ARGMAX = "max_with_argmax"
POOLING_MODES = (*POOL_MODES, WITH_ARGMAX)


def _window(size: Shape, stride: Any, pad: Any, dilation: Any = 1) -> Window:
    """A pad may also be `(before, after)`, each a pair."""
    uneven = isinstance(pad, list | tuple | np.ndarray) and np.ndim(np.array(pad, object)) == 2 and len(pad) == 2
    before, after = (pair("pad", side, 0) for side in (pad if uneven else (pad, pad)))
    return Window(size, pair("stride", stride, 1), pair("dilation", dilation, 1), before, after)


def _window_of(weights: Operand, **sliding: Any) -> Window:
    if len(weights.shape) != 4 or 0 in weights.shape:
        raise weights.misfit("of shape (out, in / groups, ky, kx)")
    return _window(weights.shape[2:], **sliding)


def _output_size(given: Any, leading: Shape) -> Shape:
    """`(y, x)`, which may also be given as the whole shape."""
    sizes = wholes("output_size", given, 1)
    return sizes[2:] if len(sizes) == 4 and sizes[:2] == leading else pair("output_size", given, 1)


def _biased(b: Builder, x: Value, bias: Operand | None) -> Value:
    return b.cast(b.map("add", x, bias.per_feature(b, x)), x.dtype) if bias else x


def convolution(b: Builder, x: Operand, weights: Operand, bias: Operand | None, groups: int, **sliding: Any) -> Value:
    image = x.image().floats()
    op = Conv(_window_of(weights, **sliding), whole("groups", groups, 1))
    return _biased(b, b.add(op, image, weights.beside(b, image)), bias)


def deconvolution(
    b: Builder, x: Operand, weights: Operand, bias: Operand | None, groups: int, output_size: Any, **sliding: Any
) -> Value:
    image, window = x.image().floats(), _window_of(weights, **sliding)
    axes = zip(x.shape[2:], window.stride, window.size, window.before, window.after, strict=True)
    size = tuple((n - 1) * step + k - before - after for n, step, k, before, after in axes)
    if output_size is not None:
        size = _output_size(output_size, (x.shape[0], weights.shape[0]))
    op = ConvTranspose(window, size, whole("groups", groups, 1))
    return _biased(b, b.add(op, image, weights.beside(b, image)), bias)


def binary_convolution(
    b: Builder, x: Operand, weights: Operand, groups: int, pad_value: int, dtype: Any, output_size: Any, **sliding: Any
) -> Result:
    window, groups = _window_of(weights, **sliding), whole("groups", groups, 0) or 1
    if real("pad_value", pad_value) not in (-1, 0, 1):
        raise ModelError(f"pad_value must be -1, 0 or 1, not {pad_value!r}")
    dtype = DTYPES[choice("dtype", dtype_name(dtype), ("f32", "f16"))]
    masks = [_signs(b, operand) for operand in (x.image(), weights)]
    shape = Conv(window, groups).infer(*masks).shape
    if output_size is not None and _output_size(output_size, shape[:2]) != shape[2:]:
        raise ModelError(f"output_size is {output_size!r}, but the window gives {describe_shape(shape)}")
    words = x.words or bits.pack(b, masks[0], 1)
    sums = bits.binary_convolution(b, words, x.shape[1], masks[1], window, groups, int(pad_value))
    return Result(b.cast(sums, dtype), "bfyx")


def _signs(b: Builder, x: Operand) -> Value:
    if x.is_bits or (x.literal is not None and x.literal.dtype.kind == "b"):
        return x.value
    if x.literal is None or not (np.abs(x.literal) == 1).all():
        raise x.misfit("of type bin, or an array of +1 and -1")
    return b.map("lt", 0, x.value)


def fully_connected(b: Builder, x: Operand, weights: Operand, bias: Operand | None) -> Result:
    value = x.floats()
    if value.rank < 2:
        raise x.misfit("a batch of tensors")
    depth = math.prod(x.shape[1:])
    if not weights.shape or weights.shape[1:] not in (x.shape[1:], (depth, 1, 1), (depth,)):
        raise weights.misfit(f"of shape {describe_shape((None, *x.shape[1:]))} or ?x{depth}x1x1")
    batch, features = x.shape[0], weights.shape[0]
    matrix = b.transpose(b.reshape(weights.beside(b, value), (features, depth)), (1, 0))
    product = _biased(b, b.add(MatMul(), b.reshape(value, (batch, depth)), matrix), bias)
    return Result(b.reshape(product, (batch, features, 1, 1)), "bfyx")


def pooling(b: Builder, x: Operand, mode: str, window: Any, stride: Any, pad: Any, output_size: Any) -> list[Value]:
    averages = choice("mode", mode, POOLING_MODES).startswith("average")
    value, image = x.value if mode == "max" else x.floats() if averages else x.numbers(), x.image().shape[2:]
    geometry = _window(image if window is None else pair("window", window, 1), stride, pad)
    if window is None and any(geometry.before + geometry.after):
        raise ModelError("pooling over the whole image takes no pad")
    size, most = [], []
    for n, k, step, before, after in zip(
        image, geometry.size, geometry.stride, geometry.before, geometry.after, strict=True
    ):
        if max(before, after) >= k:
            raise ModelError(f"the pad {pad!r} must be smaller than the window {describe_shape(geometry.size)}")
        most.append(ceil_div(n + before, step))
        size.append(max(1, min(ceil_div(n + before + after - k, step) + 1, most[-1])))
    counts = tuple(size) if output_size is None else _output_size(output_size, x.shape[:2])
    if any(count > limit for count, limit in zip(counts, most, strict=True)):
        raise ModelError(
            f"only {describe_shape(tuple(most))} windows start within the image, not {describe_shape(counts)}"
        )
    if mode == WITH_ARGMAX and value.size >= 1 << 31:
        raise ModelError(f"the indices of {value} do not fit 32 bits")
    pool = Pool(mode if averages else "max", geometry, counts)
    return [b.add(pool, value), *([places_of_maxima(b, value, pool, I32)] if mode == WITH_ARGMAX else [])]


def lrn(b: Builder, x: Operand, size: int, k: float, alpha: float, beta: float, region: str) -> Value:
    if (size := whole("size", size, 1)) % 2 == 0:
        raise ModelError(f"size must be odd, not {size}")
    axes = (1,) if choice("region", region, ("across", "within")) == "across" else (2, 3)
    return local_response.lrn(b, x.image().floats(), axes, size, real("k", k), real("alpha", alpha), real("beta", beta))


def softmax(b: Builder, x: Operand, axis: str | int) -> Value:
    value = x.floats()
    if isinstance(axis, str) and choice("axis", axis, ("b", "f", "y", "x", "fyx", "all")) in ("fyx", "all"):
        if axis == "fyx" and value.rank < 2:
            raise x.misfit("a batch of tensors, unless the axis is 'all'")
        return b.along_axes(value, range(int(axis == "fyx"), value.rank), Softmax)
    return b.add(Softmax(axis_index(axis, value.rank)), value)


def custom(b: Builder, *inputs: Operand, op: CustomOp, attributes: dict[str, Any]) -> Result:
    if not isinstance(op, CustomOp):
        raise ModelError(f"its op must be a dualnet.CustomOp, not {op!r}")
    if not inputs:
        raise ModelError("it needs at least one input")
    for x in inputs:
        if x.is_bits:
            raise x.misfit("reordered to a number type first")
    (result,) = op.lower(b, [x.value for x in inputs], attributes)
    return Result(result, inputs[0].layout.format if result.rank == 4 else "bfyx")

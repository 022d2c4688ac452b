"""Quantised models, in QDQ form and in operator form.

Ops with an int32 result multiply exactly. Those whose result is quantised again multiply in float32, on real kernels.
"""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from dualnet.errors import require
from dualnet.frontends.onnx.datatypes import NARROW, native
from dualnet.frontends.onnx.ops.common import along, keeping_shape, scalar
from dualnet.frontends.onnx.ops.windows import conv, kernel_window, make_window
from dualnet.frontends.onnx.registry import op
from dualnet.frontends.ops.indexing import iota
from dualnet.ir.expr import F32, I32, Term, call, compute_dtype
from dualnet.ir.graph import Value
from dualnet.ops.activations import nearest_level
from dualnet.ops.builder import Builder, normalize_axis
from dualnet.support.integers import ceil_div

_SHRINK = 2.0**-8
"""Scales 8-bit operands without rounding, so that their sums of products stay within float16's range."""
IntegerCode = Literal[0, 2, 3, 4, 5, 6, 21, 22, 25, 26]
FloatCode = Literal[0, 1, 10]


def spread(b: Builder, parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or zero point for the tensor, for each position on an axis or for each block, shaped to broadcast."""
    if parameter.size == 1 and not block_size:
        return scalar(b, parameter)
    if not block_size:
        return along(b, parameter, x, axis)
    axis = normalize_axis(axis, x.rank)
    blocks = (*x.shape[:axis], ceil_div(x.shape[axis], block_size), *x.shape[axis + 1 :])
    require(parameter.shape == blocks, f"{parameter} does not hold one value for each block of {block_size} in {x}")
    return b.gather(parameter, b.map("div", iota(b, x.shape[axis]), block_size), axis)


def _rounded(b: Builder, x: Value, zero: Value | None, dtype: np.dtype, bits: int = 0) -> Value:
    require(dtype.kind in "iu", f"cannot quantise to {dtype}")
    return b.map(lambda v, z: nearest_level(v, z, dtype, bits).cast(dtype), x, zero or b.constant(0, dtype))


@op("QuantizeLinear", reads_narrow=True)
def quantize(
    b: Builder,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: IntegerCode = 0,
    precision: FloatCode = 0,
    saturate: bool = True,
) -> Value:
    """`saturate` bears only on 8-bit floats, which are refused."""
    narrow = NARROW.get(output_dtype)
    dtype = (
        narrow.held_as if narrow else native(output_dtype) if output_dtype else zero.dtype if zero else np.dtype("u1")
    )
    require(zero is None or zero.dtype == dtype, f"its zero point {zero} must have the output's type, {dtype}")
    real = native(precision) if precision else scale.dtype if scale.dtype.kind == "f" else F32
    ratio = b.map("div", b.cast(x, real), b.cast(spread(b, scale, x, axis, block_size), real))
    return _rounded(b, ratio, zero and spread(b, zero, x, axis, block_size), dtype, narrow.bits if narrow else 0)


def centred(b: Builder, x: Value, zero: Value | None, dtype: np.dtype) -> Value:
    """`x` less a zero point that broadcasts to it."""
    return keeping_shape(b, "sub", b.cast(x, dtype), zero and b.cast(zero, dtype))


@op("DequantizeLinear", reads_narrow=True)
def dequantize(
    b: Builder,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: FloatCode = 0,
) -> Value:
    dtype = native(output_dtype) if output_dtype else scale.dtype
    steps = centred(b, x, zero and spread(b, zero, x, axis, block_size), compute_dtype(dtype))
    return b.cast(b.map("mul", steps, spread(b, scale, x, axis, block_size)), dtype)


@op("DynamicQuantizeLinear")
def dynamic_quantize(b: Builder, x: Value) -> tuple[Value, Value, Value]:
    low, high = (b.map(mode, b.reduce(x, mode, range(x.rank), keep_axes=False), 0) for mode in ("min", "max"))
    scale = b.map(lambda least, most: call("where", most > least, (most - least) / 255, 1), low, high)
    zero = _rounded(b, b.map(lambda least, step: -least / step, low, scale), None, np.dtype(np.uint8))
    return quantize(b, x, scale, zero), scale, zero


def _per_row(b: Builder, parameter: Value) -> Value:
    return b.unsqueeze(parameter, 1) if parameter.rank == 1 and parameter.size != 1 else per_column(b, parameter)


def per_column(b: Builder, parameter: Value) -> Value:
    return scalar(b, parameter) if parameter.size == 1 else parameter


@op("MatMulInteger")
def matmul_integer(b: Builder, x: Value, y: Value, x_zero: Value | None = None, y_zero: Value | None = None) -> Value:
    return b.matmul(
        centred(b, x, x_zero and _per_row(b, x_zero), I32), centred(b, y, y_zero and per_column(b, y_zero), I32)
    )


@op("ConvInteger", forwards_to=[conv, kernel_window, make_window])
def conv_integer(
    b: Builder, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, **attributes: Any
) -> Value:
    x, w = centred(b, x, x_zero and scalar(b, x_zero), I32), centred(b, w, w_zero and spread(b, w_zero, w, 0), I32)
    return conv(b, x, w, **attributes)


def shrunk(b: Builder, x: Value, zero: Value | None) -> Value:
    """An operand of a float32 product, to be paired with `rescaled`."""
    return b.map("mul", centred(b, x, zero, F32), _SHRINK)


def rescaled(b: Builder, total: Value, bias: Value | None, *scales: Value) -> Value:
    """A sum of products of `shrunk` operands, plus an integer bias, times both their scales over the result's."""
    total = keeping_shape(b, "add", total, bias and b.map("mul", b.cast(bias, F32), _SHRINK**2))

    def factor(first: Term, second: Term, result: Term | float = 1.0) -> Term:
        return first * second / result * _SHRINK**-2

    return keeping_shape(b, "mul", total, b.map(factor, *(b.cast(scale, F32) for scale in scales)))


def requantize(b: Builder, x: Value, zero: Value) -> Value:
    return _rounded(b, x, zero, zero.dtype)


@op("QLinearMatMul")
def quantized_matmul(
    b: Builder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    total = b.matmul(shrunk(b, x, _per_row(b, x_zero)), shrunk(b, w, per_column(b, w_zero)))
    y = rescaled(b, total, None, _per_row(b, x_scale), per_column(b, w_scale), _per_row(b, y_scale))
    return requantize(b, y, _per_row(b, y_zero))


@op("QLinearConv", forwards_to=[conv, kernel_window, make_window])
def quantized_conv(
    b: Builder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    **attributes: Any,
) -> Value:
    x, w = shrunk(b, x, scalar(b, x_zero)), shrunk(b, w, spread(b, w_zero, w, 0))
    total = conv(b, x, w, **attributes)
    scales = scalar(b, x_scale), spread(b, w_scale, total, 1), scalar(b, y_scale)
    return requantize(b, rescaled(b, total, bias and along(b, bias, total), *scales), scalar(b, y_zero))


def bipolar_quant(b: Builder, x: Value, scale: Value) -> Value:
    return b.map("where", b.map("le", 0, x), scale, b.map("neg", scale))


for _domain in ("onnx.brevitas", "qonnx.custom_op.general", "finn.custom_op.general"):  # QONNX's names over time
    op("BipolarQuant", domain=_domain)(bipolar_quant)

"""Quantised models, in QDQ form and in operator form."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from dualnet.errors import require
from dualnet.frontends.onnx.datatypes import NARROW, native
from dualnet.frontends.onnx.ops.common import along, keeping_shape, scalar
from dualnet.frontends.onnx.ops.windows import kernel_window, make_window
from dualnet.frontends.onnx.registry import Ints, op
from dualnet.frontends.ops.blocks import dequantized_blocks, spread_over_blocks
from dualnet.ir.expr import F32, I32
from dualnet.ir.graph import Value
from dualnet.ops.builder import Builder, normalize_axis
from dualnet.ops.elementwise import broadcast_shapes
from dualnet.ops.integer import IntegerConv, IntegerMatMul, integer_layer
from dualnet.ops.quantization import Dequantize, Quantize, quantize_by_range

IntegerCode = Literal[0, 2, 3, 4, 5, 6, 21, 22, 25, 26]
FloatCode = Literal[0, 1, 10]


def spread(b: Builder, parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or zero point for the tensor, for each position on an axis or for each block, shaped to broadcast."""
    if parameter.size == 1 and not block_size:
        return scalar(b, parameter)
    if not block_size:
        return along(b, parameter, x, axis)
    return spread_over_blocks(b, parameter, x, normalize_axis(axis, x.rank), block_size)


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
    require(dtype.kind in "iu", f"cannot quantise to {dtype}")
    real = native(precision) if precision else scale.dtype if scale.dtype.kind == "f" else F32
    x, scale = b.cast(x, real), b.cast(spread(b, scale, x, axis, block_size), real)
    if real != F32:  # the quotient is rounded to that type
        x, scale = b.cast(b.map("div", x, scale), F32), b.constant(1, F32)
    zero = spread(b, zero, x, axis, block_size) if zero else b.constant(0, dtype)
    return b.add(Quantize(narrow.bits if narrow else 0), x, scale, zero)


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
    narrow_inputs: Ints = (0,),
) -> Value:
    dtype = native(output_dtype) if output_dtype else scale.dtype
    if block_size:
        bits = NARROW[narrow_inputs[0]].bits if narrow_inputs[0] else 8
        scale = scale if scale.dtype == dtype else b.cast(scale, F32)
        return b.cast(dequantized_blocks(b, x, scale, zero, normalize_axis(axis, x.rank), block_size, bits), dtype)
    zero = spread(b, zero, x, axis) if zero else b.constant(0, x.dtype)
    return b.cast(b.add(Dequantize(), x, b.cast(spread(b, scale, x, axis), F32), zero), dtype)


@op("DynamicQuantizeLinear")
def dynamic_quantize(b: Builder, x: Value) -> tuple[Value, Value, Value]:
    return quantize_by_range(b, x)


def _per_row(b: Builder, parameter: Value) -> Value:
    return b.unsqueeze(parameter, 1) if parameter.rank == 1 and parameter.size != 1 else per_column(b, parameter)


def per_column(b: Builder, parameter: Value) -> Value:
    return scalar(b, parameter) if parameter.size == 1 else parameter


def integer_product(b: Builder, x: Value, y: Value, x_zero: Value | None, y_zero: Value | None) -> Value:
    """The zero points broadcast to their matrices. As in NumPy, a vector on either side loses its axis."""
    left, right = b.unsqueeze(x, 0) if x.rank == 1 else x, b.unsqueeze(y, 1) if y.rank == 1 else y
    x_zero, y_zero = x_zero or b.constant(0, x.dtype), y_zero or b.constant(0, y.dtype)
    for codes, zero, summed in ((left, x_zero, -1), (right, y_zero, -2)):
        fits = broadcast_shapes([codes.shape, zero.shape]) == codes.shape
        require(
            fits and b.with_rank(zero, codes.rank).shape[summed] == 1, f"the zero point {zero} does not suit {codes}"
        )
    product = integer_layer(b, IntegerMatMul(), left, right, x_zero, y_zero)
    product = b.squeeze(product, -2) if x.rank == 1 else product
    return b.squeeze(product, -1) if y.rank == 1 else product


@op("MatMulInteger")
def matmul_integer(b: Builder, x: Value, y: Value, x_zero: Value | None = None, y_zero: Value | None = None) -> Value:
    return integer_product(b, x, y, x_zero and _per_row(b, x_zero), y_zero and per_column(b, y_zero))


@op("ConvInteger", forwards_to=[kernel_window, make_window])
def conv_integer(
    b: Builder,
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    *,
    group: int = 1,
    **sliding: Any,
) -> Value:
    x_zero = scalar(b, x_zero) if x_zero else b.constant(0, x.dtype)
    w_zero = spread(b, w_zero, w, 0) if w_zero else b.constant(0, w.dtype)
    return integer_layer(b, IntegerConv(kernel_window(x, w, **sliding), group), x, w, x_zero, w_zero)


def real_sums(b: Builder, sums: Value, bias: Value | None, *scales: Value) -> Value:
    """Sums of products and an integer bias, times the scales of both factors."""
    total = keeping_shape(b, "add", sums, bias and b.cast(bias, I32))
    return b.add(Dequantize(), total, b.map("mul", *(b.cast(scale, F32) for scale in scales)), b.constant(0, I32))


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
    y = real_sums(b, matmul_integer(b, x, w, x_zero, w_zero), None, _per_row(b, x_scale), per_column(b, w_scale))
    return b.add(Quantize(), y, b.cast(_per_row(b, y_scale), F32), _per_row(b, y_zero))


@op("QLinearConv", forwards_to=[conv_integer, kernel_window, make_window])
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
    sums = conv_integer(b, x, w, x_zero, w_zero, **attributes)
    y = real_sums(b, sums, bias and along(b, bias, sums), scalar(b, x_scale), spread(b, w_scale, sums, 1))
    return quantize(b, y, b.cast(scalar(b, y_scale), F32), scalar(b, y_zero))


def bipolar_quant(b: Builder, x: Value, scale: Value) -> Value:
    return b.map("where", b.map("le", 0, x), scale, b.map("neg", scale))


for _domain in ("onnx.brevitas", "qonnx.custom_op.general", "finn.custom_op.general"):  # QONNX's names over time
    op("BipolarQuant", domain=_domain)(bipolar_quant)

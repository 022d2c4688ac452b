"""Quantised tensors: `real = scale * (stored - zero_point)`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dualnet.errors import ModelError, UnsupportedError
from dualnet.frontends.ops.blocks import dequantized_blocks
from dualnet.frontends.tflite import weights
from dualnet.frontends.tflite.flatbuffer import Table
from dualnet.frontends.tflite.model import Subgraph, Tensor, pick
from dualnet.ir.expr import F32, convert
from dualnet.ir.graph import Value
from dualnet.limits import Limits
from dualnet.ops.builder import Builder
from dualnet.ops.quantization import Dequantize, Quantize

_BLOCKWISE = 2


@dataclass(frozen=True, eq=False)
class Quantization:
    scale: np.ndarray
    zero_point: np.ndarray
    """Both are float32, and scalars or shaped to broadcast against the tensor."""
    block: int = 0
    """If set, they have one value for each block of this size along the tensor's last axis."""
    bits: int = 8

    def dequantize(self, b: Builder, x: Value) -> Value:
        zero = b.constant(self.zero_point, x.dtype if self._zero_fits(x.dtype) else F32)
        scale = b.constant(self.scale, F32)
        if self.block:
            return dequantized_blocks(b, x, scale, b.broadcast(zero, scale.shape), x.rank - 1, self.block, self.bits)
        return b.add(Dequantize(), x, scale, zero)

    def quantize(self, b: Builder, x: Value, dtype: np.dtype) -> Value:
        if self.block:
            raise UnsupportedError("only constants can be quantised in blocks")
        if not self._zero_fits(dtype):
            raise ModelError(f"its output's zero point {self.zero_point.ravel()} is no {dtype} value")
        return b.add(Quantize(), b.cast(x, F32), b.constant(self.scale, F32), b.constant(self.zero_point, dtype))

    def _zero_fits(self, dtype: np.dtype) -> bool:
        return np.array_equal(convert(self.zero_point, dtype), self.zero_point)


def read_quantization(tensor: Tensor, subgraph: Subgraph, limits: Limits) -> Quantization | None:
    """Raises `UnsupportedError` with the name of a scheme that is missing."""
    table, dtype = tensor.quantization, tensor.dtype
    if table is None or dtype is None or dtype.kind not in "iu":
        return None
    if scheme := table.scalar(4, "B"):
        if scheme != _BLOCKWISE or not (details := table.table(5)) or details.numbers(3):
            raise UnsupportedError("a quantisation scheme other than per tensor, per axis or by blocks of a row")
        return _blockwise(tensor, details, subgraph, limits)
    scale, zero_point = table.array(2, "f").astype(F32), table.array(3, "q").astype(F32)
    if not scale.any():  # converters write a scale of 0 for plain integers
        return None
    zero_point = zero_point if zero_point.size else np.zeros(1, F32)
    axis = table.scalar(6, "i") if len(tensor.shape) > 1 else 0  # a bias may carry the axis of its weights
    per_axis = 0 <= axis < len(tensor.shape) and scale.size == tensor.shape[axis]
    if not (scale.size == 1 or per_axis) or zero_point.size not in (1, scale.size):
        raise _misfit(tensor, f"{scale.size} scales and {zero_point.size} zero points along axis {axis}")
    if not (np.isfinite(scale) & (scale >= 0)).all():
        raise _misfit(tensor, "a scale that is negative or not finite")
    shape = () if scale.size == 1 else (-1,) + (1,) * (len(tensor.shape) - 1 - axis)
    uniform = (zero_point == zero_point[0]).all()
    return Quantization(scale.reshape(shape), np.asarray(zero_point[0]) if uniform else zero_point.reshape(shape))


def _blockwise(tensor: Tensor, details: Table, subgraph: Subgraph, limits: Limits) -> Quantization:
    block = details.scalar(2, "i")
    if block < 1 or not tensor.shape or tensor.shape[-1] % block:
        raise _misfit(tensor, f"blocks of {block}")
    shape = (*tensor.shape[:-1], tensor.shape[-1] // block)

    def per_block(index: int) -> np.ndarray:
        source = pick(subgraph.tensors, index, "tensor")
        if source.dtype is None or np.prod(source.shape, dtype=object) != np.prod(shape, dtype=object):
            raise _misfit(tensor, f"the block parameters {source.name!r}")
        return weights.load(source, limits).array().astype(F32).reshape(shape)

    zero_points = details.scalar(1, "i")
    zero_point = np.zeros((), F32) if zero_points == -1 else per_block(zero_points)
    return Quantization(per_block(details.scalar(0, "i")), zero_point, block, weights.bits_of(tensor))


def _misfit(tensor: Tensor, what: str) -> ModelError:
    return ModelError(f"the tensor {tensor.name!r} of shape {tensor.shape} cannot be quantised with {what}")

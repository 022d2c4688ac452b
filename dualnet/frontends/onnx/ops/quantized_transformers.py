"""What ONNX Runtime's quantisers make of an optimised transformer."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from dualnet.errors import require
from dualnet.frontends.onnx.ops import transformers
from dualnet.frontends.onnx.ops.common import keeping_shape, require_rank, scalar
from dualnet.frontends.onnx.ops.microsoft import matmul_to_float
from dualnet.frontends.onnx.ops.normalization import layer_norm
from dualnet.frontends.onnx.ops.quantized import dequantize
from dualnet.frontends.onnx.registry import MICROSOFT, op
from dualnet.frontends.ops.counting import counting
from dualnet.ir.expr import F32, I32, I64
from dualnet.ir.graph import Value
from dualnet.ops.builder import Builder
from dualnet.support.integers import ceil_div

_FP4 = np.array([0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4])
_NF4_BELOW_ZERO = (-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036)
_NF4_FROM_ZERO = (0, 0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1)
_LEVELS = np.array([[*_FP4, *-_FP4], [*_NF4_BELOW_ZERO, *_NF4_FROM_ZERO]], F32)
"""What each code means, for each `quant_type`: a 4-bit float, or a quantile of the normal distribution."""


@op("QAttention", domain=MICROSOFT, forwards_to=[transformers._attend])
def attention(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    w_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    past: Value | None = None,
    *,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
    outputs: int,
    **attributes: Any,
) -> tuple[Value, ...]:
    """Only the projection is in integers."""
    require_rank(x, 3, 3)
    projected = matmul_to_float(b, x, weights, scalar(b, x_scale), w_scale, x_zero, w_zero, bias)
    return transformers.attend_projected(b, projected, mask, past, None, (), outputs, attributes)


@op("QEmbedLayerNormalization", domain=MICROSOFT)
def embed(
    b: Builder, tokens: Value, segments: Value | None, *inputs: Value | None, epsilon: float = 1e-12
) -> tuple[Value, Value]:
    """The inputs are three tables, the norm's gain and offset, and the mask; then their scales, and zero points."""
    require(len(inputs) == 16, f"it takes 18 inputs, but has {len(inputs) + 2}")
    require_rank(tokens, 2, 2)
    stored, mask, scales, zeros = inputs[:5], inputs[5], inputs[6:11], inputs[11:]

    def real(index: int, rows: Value | None = None) -> Value:
        codes, scale = stored[index], scales[index]
        require(codes and scale, f"its input {index + 2} or that one's scale is missing")
        assert codes and scale
        return dequantize(b, b.gather(codes, rows, 0) if rows else codes, scalar(b, scale), zeros[index])

    total = keeping_shape(b, "add", real(0, tokens), real(1, counting(b, 0, tokens.shape[1], 1, I64)))
    total = keeping_shape(b, "add", total, segments and real(2, segments))
    (y,) = layer_norm(b, total, real(3), real(4), epsilon=epsilon, outputs=1)
    return y, transformers.sequence_lengths(b, tokens, mask)


@op("MatMulBnb4", domain=MICROSOFT)
def matmul_bnb4(
    b: Builder,
    x: Value,
    packed: Value,
    scales: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: Literal[0, 1],
    transB: bool = True,
    training_mode: bool = False,
) -> Value:
    """The levels are unevenly spaced, which no kernel reads, so the weights become floats. Blocks run across rows."""
    require(min(K, N, block_size) > 0, "K, N and block_size must be positive")
    count, blocks = N * K, ceil_div(N * K, block_size)
    fits = packed.dtype == np.uint8 and (packed.size, scales.size) == (ceil_div(count, 2), blocks)
    require(fits, f"{packed} and {scales} do not hold {N}x{K} weights in blocks of {block_size}")
    pairs = _LEVELS[quant_type][np.stack(np.divmod(np.arange(256), 16), 1)]  # the high half of a byte comes first
    levels = b.narrow(b.reshape(b.gather(b.constant(pairs), b.cast(packed, I32), 0), (-1,)), 0, 0, count)
    levels = b.reshape(b.pad(levels, (0,), (blocks * block_size - count,)), (blocks, block_size))
    weights = b.reshape(b.map("mul", levels, b.reshape(b.cast(scales, F32), (blocks, 1))), (-1,))
    weights = b.cast(b.reshape(b.narrow(weights, 0, 0, count), (N, K)), x.dtype)
    return b.matmul(x, b.transpose(weights, (1, 0)) if transB else weights)

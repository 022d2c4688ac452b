"""Matrix products, and attention as a fused pair of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dualnet.errors import ModelError
from dualnet.ir.expr import F64, compute_dtype
from dualnet.ir.graph import Op, Type, Value
from dualnet.ops.elementwise import broadcast_shapes
from dualnet.ops.reduction import Softmax


@dataclass(frozen=True)
class MatMul(Op):
    """(..., m, k) times (..., k, n), with the leading axes broadcast. A fully connected layer has a constant (k, n)."""

    def infer(self, a: Value, b: Value) -> Type:
        if a.rank < 2 or b.rank < 2 or a.shape[-1] != b.shape[-2]:
            raise ModelError(f"cannot multiply the matrices {a} and {b}: the inner sizes must agree")
        if compute_dtype(a.dtype) != compute_dtype(b.dtype) or a.dtype.kind == "b":
            raise ModelError(f"cannot multiply {a.dtype} by {b.dtype} matrices")
        return Type((*broadcast_shapes([a.shape[:-2], b.shape[:-2]]), a.shape[-2], b.shape[-1]), a.dtype)

    def reference(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if a.dtype.kind == "f":
            return a.astype(F64) @ b.astype(F64)
        # NumPy's integer product is a slow plain loop, and float64 is exact while sums stay below 2**53.
        largest = [float(np.abs(matrix.astype(F64)).max(initial=0)) for matrix in (a, b)]
        if largest[0] * largest[1] * a.shape[-1] < 2**53:
            return (a.astype(F64) @ b.astype(F64)).astype(np.int64).astype(a.dtype)
        return a @ b

    def terms(self, *inputs: Value) -> int:
        return inputs[0].shape[-1]

    def flops(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> int:
        return 2 * self.terms(*inputs) * outputs[0].size


@dataclass(frozen=True)
class Attention(Op):
    """`softmax(scale * queries @ keys + mask) @ values`.

    Queries are (batch, heads, m, depth), keys (batch, heads, depth, n) and values (batch, heads, n, width). The
    optional float mask broadcasts to (batch, heads, m, n). With `zero_masked_rows`, a row whose softmax is NaN, as
    when all its keys are masked with -inf, has weights of 0.
    """

    scale: float = 1.0
    zero_masked_rows: bool = False

    def infer(self, queries: Value, keys: Value, values: Value, *mask: Value) -> Type:
        inputs = queries, keys, values
        if any(x.rank != 4 or x.shape[:2] != queries.shape[:2] or x.dtype.kind != "f" for x in inputs):
            raise ModelError(f"attention needs floats of four axes with the same batch and heads, not {inputs}")
        scores = (*queries.shape[:3], keys.shape[3])
        if queries.shape[3] != keys.shape[2] or keys.shape[3] != values.shape[2]:
            raise ModelError(f"queries {queries}, keys {keys} and values {values} do not fit together")
        if any(x.dtype.kind != "f" or broadcast_shapes([x.shape, scores]) != scores for x in mask):
            raise ModelError(f"the mask {mask[0]} does not suit scores of shape {scores}")
        return Type((*queries.shape[:3], values.shape[3]), queries.dtype)

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        queries, keys, values, *mask = (array.astype(F64) for array in arrays)
        weights = Softmax(3).reference(queries @ keys * self.scale + sum(mask))
        return (np.nan_to_num(weights) if self.zero_masked_rows else weights) @ values

    def terms(self, *inputs: Value) -> int:
        return sum(inputs[1].shape[2:])

    def flops(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> int:
        return 2 * inputs[1].shape[3] * (inputs[0].size + outputs[0].size)

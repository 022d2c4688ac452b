"""Matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dualnet.errors import ModelError
from dualnet.ir.expr import F64, compute_dtype
from dualnet.ir.graph import Op, Type, Value
from dualnet.ops.elementwise import broadcast_shapes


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

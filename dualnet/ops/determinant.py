"""The determinant."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dualnet.errors import ModelError
from dualnet.ir.expr import F64
from dualnet.ir.graph import Op, Type, Value


@dataclass(frozen=True)
class Determinant(Op):
    """Of each square matrix in (..., n, n)."""

    def infer(self, x: Value) -> Type:
        if x.rank < 2 or x.shape[-1] != x.shape[-2] or x.dtype.kind != "f":
            raise ModelError(f"a determinant needs square matrices of floats, not {x}")
        return Type(x.shape[:-2], x.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return np.linalg.det(x.astype(F64))

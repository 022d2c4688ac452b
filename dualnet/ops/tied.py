"""Embeddings that are tied to a product's weights."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dualnet.errors import ModelError
from dualnet.ir.graph import Op, Type, Value
from dualnet.ops.builder import Builder
from dualnet.ops.decompositions import decompose
from dualnet.ops.movement import Gather


@dataclass(frozen=True)
class GatherWeights(Op):
    """Rows (`axis` 0) or columns of a `MatMul`'s constant matrix, each along the result's last axis.

    Its kernels read the product's own packed copy.
    """

    axis: int
    moves_data = True

    def infer(self, weights: Value, indices: Value) -> Type:
        if weights.rank != 2 or weights.dtype.kind != "f":
            raise ModelError(f"{weights} is no matrix of floats")
        Gather(self.axis).infer(weights, indices)
        return Type((*indices.shape, weights.shape[1 - self.axis]), weights.dtype)

    def reference(self, weights: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return Gather(0).reference(weights.T if self.axis else weights, indices)


@decompose.register
def _as_gather(op: GatherWeights, b: Builder, weights: Value, indices: Value) -> Value:
    return b.gather(b.transpose(weights, (op.axis, 1 - op.axis)), indices, 0)

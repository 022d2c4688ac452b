"""Reading the bits of one type as another."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dualnet.errors import ModelError
from dualnet.ir.graph import Op, Type, Value


@dataclass(frozen=True)
class BitCast(Op):
    """The same bits as a type of the same width. As bool, any byte but 0 is true."""

    dtype: np.dtype
    takes_halves = False

    def infer(self, x: Value) -> Type:
        if x.dtype.itemsize != self.dtype.itemsize:
            raise ModelError(f"cannot read the bits of {x.dtype} as {self.dtype}: their widths differ")
        return Type(x.shape, self.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x != 0 if self.dtype.kind == "b" else x.view(self.dtype)

    def exact(self, *arrays: np.ndarray) -> np.ndarray:
        return self.reference(*arrays)

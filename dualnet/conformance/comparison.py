"""Whether a returned tensor is the expected one, in layout, values and margins."""

from __future__ import annotations

import numpy as np

from dualnet.ir.expr import F64, convert
from dualnet.ir.layout import Layout
from dualnet.ir.tensor import Tensor


def difference(got: Tensor, want: Tensor, tolerance: float | np.ndarray) -> str | None:
    """The first thing that is wrong, if any. Floats may be off by `tolerance`, but NaN and infinities must match."""
    layout = want.layout
    if got.layout != layout:
        return f"the layout is {got.layout}, not {layout}"
    values, expected = got.numpy(), want.numpy()
    right = values == expected
    if expected.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            right |= np.isfinite(expected) & (np.abs(values.astype(F64) - expected) <= tolerance)
        right |= np.isnan(values) & np.isnan(expected)
    if not right.all():
        at = tuple(map(int, np.argwhere(~right)[0]))
        return f"{(~right).sum()} of {right.size} values are wrong; at {at} it is {values[at]}, not {expected[at]}"
    return None if _margins_are_filled(got) else f"a margin cell does not hold the fill {layout.fill}"


def _margins_are_filled(tensor: Tensor) -> bool:
    layout = tensor.layout
    if not layout.padding:
        return True
    whole = Tensor(Layout(layout.buffer_shape, layout.dtype, layout.format), tensor.memory()).numpy()
    fill = (1 if layout.fill > 0 else -1) if layout.dtype == "bin" else convert(np.asarray(layout.fill), whole.dtype)
    expected = np.pad(tensor.numpy(), list(zip(*layout.padding, strict=True)), constant_values=fill)
    return np.array_equal(whole, expected, equal_nan=True)

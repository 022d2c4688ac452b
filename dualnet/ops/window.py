"""The geometry that convolution and pooling share."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dualnet.errors import ModelError, describe_shape
from dualnet.ir.graph import Shape
from dualnet.ir.sizes import largest, smallest
from dualnet.ops.movement import last_axes


@dataclass(frozen=True)
class Window:
    """A window sliding over the axes after batch and features. Each field has one entry for each such axis."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def span(self) -> tuple[int, ...]:
        return tuple((size - 1) * dilation + 1 for size, dilation in zip(self.size, self.dilation, strict=True))

    def validate(self, shape: Shape) -> None:
        if len(shape) != self.rank + 2 or not self.rank:
            raise ModelError(f"a window of {self.rank} axes does not suit an input of shape {describe_shape(shape)}")
        if any(len(field) != self.rank for field in (self.stride, self.dilation, self.before, self.after)):
            raise ModelError(f"strides, dilations and pads need {self.rank} entries each: {self}")
        if smallest(*self.size, *self.stride, *self.dilation) < 1 or smallest(*self.before, *self.after) < 0:
            raise ModelError(f"sizes, strides and dilations must be positive, and pads 0 or more: {self}")
        if largest(*self.span, *self.stride, *self.dilation, *self.before, *self.after) >= 1 << 30:
            raise ModelError(f"the window is too large for 32-bit coordinates: {self}")

    def positions(self, image: Shape) -> Shape:
        """How many whole windows fit along each axis of the padded image."""
        padded = tuple(map(sum, zip(image, self.before, self.after, strict=True)))
        if any(span > size for span, size in zip(self.span, padded, strict=True)):
            raise ModelError(
                f"the window {describe_shape(self.span)} is larger than the padded input {describe_shape(padded)}"
            )
        return tuple((n - span) // step + 1 for n, span, step in zip(padded, self.span, self.stride, strict=True))

    def taps(self, x: np.ndarray, counts: Shape, fill: float) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
        """Each cell of the window, with what it sees at all `counts` positions. Outside the image it sees `fill`."""
        reach = [(count - 1) * step + 1 for count, step in zip(counts, self.stride, strict=True)]
        axes = zip(self.before, reach, self.span, x.shape[2:], strict=True)
        margins = [(before, max(0, far + span - 1 - before - size)) for before, far, span, size in axes]
        padded = np.pad(x, [(0, 0), (0, 0), *margins], constant_values=fill)
        for tap in itertools.product(*map(range, self.size)):
            cuts = zip(tap, self.dilation, reach, self.stride, strict=True)
            yield tap, last_axes(padded, (slice(i * gap, i * gap + far, step) for i, gap, far, step in cuts))

    def along(self, *axes: int | None) -> Window:
        """The window over some of its axes. None stands for a new axis that the window does not slide over."""
        fields = [(self.size, 1), (self.stride, 1), (self.dilation, 1), (self.before, 0), (self.after, 0)]
        return Window(*(tuple(unit if axis is None else field[axis] for axis in axes) for field, unit in fields))


def is_planar(op: Any) -> bool:
    """Whether an op's window slides over two axes. Kernels serve only those, and the others decompose into them."""
    return bool(op.window.rank == 2)

"""Core ops between a layout's buffer and the tensor in it: `ir.layout.to_memory` and `from_memory` inside a graph.

Declared layouts exist only at a network's edges. Inside, a tensor is logical and lies wherever its kernels like, which
is why a format or a padding can never change a result. Format b_fs_yx_32fp alone stays packed.
"""

from __future__ import annotations

import math

from dualnet.ir.graph import Value
from dualnet.ir.layout import PACKED_FEATURES, PACKED_WEIGHTS, Layout, axis_order, memory_shape
from dualnet.ops import bits
from dualnet.ops.builder import Builder
from dualnet.ops.movement import Transpose


def from_buffer(layout: Layout, b: Builder, buffer: Value) -> Value:
    shape = layout.buffer_shape
    if layout.format == PACKED_FEATURES:
        if not layout.padding or not layout.padding[0][1]:
            return _inside(b, buffer, layout, memory_shape(Layout(layout.shape, "bin", PACKED_FEATURES)))
        return bits.pack(b, _inside(b, bits.unpack(b, buffer, 1, shape[1]), layout, layout.shape), 1)
    if layout.format == PACKED_WEIGHTS:
        matrix = b.reshape(b.transpose(buffer, (1, 0, 2)), (buffer.shape[1], buffer.shape[0] * 4, 1, 1))
        return b.crop(matrix, (0, 0, 0, 0), shape)
    if layout.dtype == "bin":
        whole = b.reshape(bits.unpack(b, buffer, 0, math.prod(shape)), shape)
    else:
        whole = b.transpose(buffer, Transpose(axis_order(layout)).inverse)
    return _inside(b, whole, layout, layout.shape)


def _inside(b: Builder, whole: Value, layout: Layout, shape: tuple[int, ...]) -> Value:
    return b.crop(whole, layout.padding[0], shape) if layout.padding else whole


def to_buffer(layout: Layout, b: Builder, value: Value) -> Value:
    if layout.format == PACKED_FEATURES:
        if not layout.padding:
            return value
        return bits.pack(b, b.pad(bits.unpack(b, value, 1, layout.shape[1]), *layout.padding, layout.fill > 0), 1)
    if layout.format == PACKED_WEIGHTS:
        matrix = b.pad(value, (0, 0, 0, 0), [-size % 4 for size in value.shape[:2]] + [0, 0])
        return b.transpose(b.reshape(matrix, (matrix.shape[0], matrix.shape[1] // 4, 4)), (1, 0, 2))
    if layout.padding:
        value = b.pad(value, *layout.padding, layout.fill > 0 if layout.dtype == "bin" else layout.fill)
    if layout.dtype == "bin":
        return bits.pack(b, b.reshape(value, (value.size,)), 0)
    return b.transpose(value, axis_order(layout))

"""Turns a tensor's bytes into a constant. Packed and sparse weights are expanded only when they are read."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from dualnet.errors import ModelError, describe_shape
from dualnet.frontends.tflite import schema
from dualnet.frontends.tflite.flatbuffer import Table
from dualnet.frontends.tflite.model import Tensor
from dualnet.ir.constant import Constant
from dualnet.limits import Limits
from dualnet.support.integers import ceil_div

_INDEX_CODES = {1: "i", 2: "H", 3: "B"}
_DENSE = 0


def load(tensor: Tensor, limits: Limits) -> Constant:
    dtype, shape = tensor.dtype, tensor.shape
    assert dtype is not None
    limits.check_tensor(shape, dtype)
    if tensor.sparsity is None:
        values = _elements(tensor, dtype, math.prod(shape))
        return Constant(shape, dtype, lambda: values().reshape(shape))
    places = _sparse_places(tensor, tensor.sparsity)
    values = _elements(tensor, dtype, len(places))

    def densify() -> np.ndarray:
        dense = np.zeros(math.prod(shape), dtype)
        dense[places] = values()
        return dense.reshape(shape)

    return Constant(shape, dtype, densify)


def bits_of(tensor: Tensor) -> int:
    narrow = schema.NARROW_TYPES.get(tensor.type)
    return narrow[0] if narrow else 8 * schema.PLAIN_TYPES[tensor.type].itemsize


def _elements(tensor: Tensor, dtype: np.dtype, count: int) -> Callable[[], np.ndarray]:
    bits = bits_of(tensor)
    size = ceil_div(count * bits, 8)
    if len(tensor.data) < size:
        raise ModelError(
            f"the {describe_shape(tensor.shape)} {tensor.type} tensor {tensor.name!r} needs {size:,} bytes, "
            f"but the file holds {len(tensor.data):,}"
        )
    data = tensor.data[:size]
    if tensor.type == "bfloat16":
        return lambda: (data.view("<u2").astype(np.uint32) << 16).view(dtype)
    if bits < 8:  # lowest bits first: move each field to the top of its byte, and shift it back with its sign
        lifts = np.arange(8 - bits, -1, -bits, dtype=np.uint8)
        return lambda: (data[:, None] << lifts).view(dtype).ravel()[:count] >> (8 - bits)
    array = data != 0 if dtype.kind == "b" else np.require(data.view(dtype.newbyteorder("<")), dtype, "A")
    return lambda: array


def _sparse_places(tensor: Tensor, sparsity: Table) -> np.ndarray:
    """The flat position of each stored element.

    Some axes are cut into blocks, which adds axes. All are then walked in the traversal order, and each level is
    either dense, or lists for each entry of the level above the indices that are present.
    """

    def require(holds: object, fault: str) -> None:
        if not holds:
            raise ModelError(f"the sparse tensor {tensor.name!r} is damaged: {fault}")

    order, blocked, levels = sparsity.numbers(0), sparsity.numbers(1), sparsity.tables(2)
    rank = len(tensor.shape)
    require(len(levels) == rank + len(blocked), "it needs one level for each axis and each blocked axis")
    require(sorted(order) == list(range(len(levels))), "its traversal order is not an order of its levels")
    sizes, strides = list(tensor.shape), [math.prod(tensor.shape[axis + 1 :]) for axis in range(rank)]
    for position, axis in enumerate(blocked):
        block = levels[order.index(rank + position)].scalar(1, "i")
        require(0 <= axis < rank and block > 0 and sizes[axis] % block == 0, "its blocks do not divide its shape")
        sizes.append(block)
        strides.append(strides[axis])
        sizes[axis] //= block
        strides[axis] *= block

    lists = [(_indices(level, 2), _indices(level, 4)) for level in levels]
    most = max([len(tensor.data) * 8 // bits_of(tensor), *(len(segments) for segments, _ in lists)])
    places = np.zeros(1, np.int64)
    for axis, level, (segments, indices) in zip(order, levels, lists, strict=True):
        if level.scalar(0, "b") == _DENSE:
            require(level.scalar(1, "i") == sizes[axis], "a dense level does not have the size of its axis")
            require(len(places) * sizes[axis] <= most, "it holds fewer values than its indices name")
            places = (places[:, None] + np.arange(sizes[axis] if len(places) else 0) * strides[axis]).ravel()
            continue
        require(len(segments) == len(places) + 1, "a level has the wrong number of segments")
        counts = np.diff(segments)
        require(segments[0] == 0 and segments[-1] == len(indices) and (counts >= 0).all(), "its segments overlap")
        require(((indices >= 0) & (indices < sizes[axis])).all(), "an index is outside its shape")
        places = np.repeat(places, counts) + indices * strides[axis]
    return places


def _indices(level: Table, slot: int) -> np.ndarray:
    code, vector = _INDEX_CODES.get(level.scalar(slot, "B")), level.table(slot + 1)
    return vector.array(0, code).astype(np.int64) if code and vector else np.zeros(0, np.int64)

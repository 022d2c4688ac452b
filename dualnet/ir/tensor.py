"""Tensors as users hold them: a layout, and memory on the host or on a device."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from dualnet.errors import InputError
from dualnet.ir.layout import Layout, from_memory, memory_dtype, memory_shape


class DeviceArray(ABC):
    """A dense C-order array on a device. It never changes, and outlives the network that made it."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @abstractmethod
    def download(self) -> np.ndarray:
        """A new copy on the host."""


AnyArray = np.ndarray | DeviceArray


def on_host(memory: AnyArray) -> np.ndarray:
    return memory if isinstance(memory, np.ndarray) else memory.download()


def as_array(data: Any, dtype: np.dtype | None, what: str) -> np.ndarray:
    """`data` as an array of `dtype`. Floats may be rounded, but not to infinity; no other value may change."""
    try:
        array = np.asarray(data)
    except (ValueError, TypeError) as error:
        raise InputError(f"{what} is not an array: {error}") from None
    if dtype is not None and array.dtype == dtype:
        return array
    if array.dtype.kind not in "biuf":
        raise InputError(f"{what} must hold real numbers, but its type is {array.dtype}")
    if dtype is None:
        return array.astype(array.dtype.newbyteorder("="), copy=False)
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    if dtype.kind != "f" and not np.array_equal(converted, array):
        raise InputError(f"{what} has {array.dtype} values that {dtype} cannot hold")
    if dtype.kind == "f" and (lost := array[np.isinf(converted) & np.isfinite(array)]).size:
        raise InputError(f"{what} holds {lost[0]:g}, which overflows {dtype}, whose limit is {np.finfo(dtype).max:g}")
    return converted


class Tensor:
    """`memory` is the flat buffer of `layout`, margins included, with uint32 words for type "bin". It is copied."""

    __module__ = "dualnet"  # for pickles
    __slots__ = ("_layout", "_memory")
    _memory: AnyArray

    def __init__(self, layout: Layout, memory: Any) -> None:
        if not isinstance(layout, Layout):
            raise InputError(f"a Tensor needs a Layout, not {layout!r}")
        array, shape = as_array(memory, memory_dtype(layout), "a tensor's memory"), memory_shape(layout)
        if array.size != math.prod(shape):
            raise InputError(f"{layout} needs a buffer of {math.prod(shape)} values, but got {array.size}")
        self._layout, self._memory = layout, array.reshape(shape).copy()

    @property
    def layout(self) -> Layout:
        return self._layout

    def memory(self) -> np.ndarray:
        """A copy of the flat buffer, exactly as the layout declares it."""
        return self._host_copy().ravel()

    def numpy(self) -> np.ndarray:
        """A copy in logical order, without margins. Bits come as int8 +1 and -1."""
        return from_memory(self._layout, self._host_copy())

    def _host_copy(self) -> np.ndarray:
        return self._memory.copy() if isinstance(self._memory, np.ndarray) else self._memory.download()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, (self._layout, self.memory())

    def __repr__(self) -> str:
        return f"Tensor({self._layout})"


def wrap(layout: Layout, memory: AnyArray) -> Tensor:
    """A tensor that takes over `memory`, which has the layout's memory shape."""
    tensor = Tensor.__new__(Tensor)
    tensor._layout, tensor._memory = layout, memory
    return tensor


def unwrap(tensor: Tensor) -> AnyArray:
    return tensor._memory

"""`OrtValue`: a tensor that shares a caller's memory, or stays on the device between runs."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from dualnet.errors import InputError, UnsupportedError, describe_shape
from dualnet.frontends.onnx.datatypes import CODES
from dualnet.ir.layout import Layout
from dualnet.ir.tensor import Tensor, as_array, unwrap, wrap
from dualnet.network import Network
from dualnet.session.descriptions import element_dtype, tensor_type

CPU = "cpu"
_handles: WeakValueDictionary[int, OrtValue] = WeakValueDictionary()
"""An OpenCL buffer has no address, so a device value's `data_ptr` is a key to this."""


class OrtValue:
    """On "cpu" it is an array. On any other device it is a `Tensor`, which moves there with the first run that reads
    it. A device's tensors never change, so writing to such a value gives it another."""

    def __init__(self, data: Any, device_type: str = CPU) -> None:
        """`data` is an array, a `Tensor`, a list of either for a sequence, or None for an empty optional."""
        self._data, self._device_type = data, device_type.lower()
        self._uploaded = True

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: Any, device_type: str = CPU, device_id: int = 0) -> OrtValue:
        """On the CPU it shares the array's memory, unless that has gaps."""
        array = as_array(numpy_obj, None, "an OrtValue")
        value = cls(np.asarray(array, element_dtype(array.dtype), order="C"), device_type)
        if value._device_type != CPU:
            value._hold_copy(array)
        return value

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = CPU, device_id: int = 0
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(np.zeros(_sizes(shape), element_dtype(element_type)), device_type, device_id)

    @classmethod
    def from_dlpack(cls, data: Any) -> OrtValue:
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    def numpy(self) -> np.ndarray:
        """The value's own memory on the CPU, and a copy from any other device."""
        self._memory()
        return np.asarray(self._data)

    def update_inplace(self, data: Any) -> None:
        self.store(data._data if isinstance(data, OrtValue) else as_array(data, None, "the new value"))

    def data_ptr(self) -> int:
        if self._device_type == CPU:
            self._data = np.asarray(self._memory(), order="C")
            return self._data.ctypes.data
        _handles[id(self)] = self
        return id(self)

    def device_name(self) -> str:
        return self._device_type

    def shape(self) -> list[int]:
        return list(self._memory().shape)

    def data_type(self) -> str:
        if self.is_tensor_sequence():
            return f"seq({tensor_type(OrtValue(self._data[0])._memory().dtype if self._data else None)})"
        return tensor_type(self._memory().dtype)

    def element_type(self) -> int:
        return CODES[self._memory().dtype]

    def tensor_size_in_bytes(self) -> int:
        return math.prod(self.shape()) * self._memory().dtype.itemsize

    def has_value(self) -> bool:
        return self._data is not None

    def is_tensor(self) -> bool:
        return isinstance(self._data, np.ndarray | Tensor)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._data, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **keywords: Any) -> Any:
        return self.numpy().__dlpack__(**keywords)

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()

    def check_room_for(self, data: Any) -> None:
        own, new = self._memory(), OrtValue(data)._memory()
        if (own.shape, own.dtype) != (new.shape, new.dtype):
            raise InputError(
                f"it is {new.dtype}[{describe_shape(new.shape)}], "
                f"but the memory for it is {own.dtype}[{describe_shape(own.shape)}]"
            )
        if isinstance(self._data, np.ndarray) and not self._data.flags.writeable:
            raise InputError("the memory for it is read-only")

    def store(self, data: np.ndarray | Tensor) -> None:
        self.check_room_for(data)
        if self._device_type == CPU:
            np.copyto(self._data, data if isinstance(data, np.ndarray) else data.numpy())
        elif isinstance(data, Tensor):
            self._data, self._uploaded = data, True
        else:
            self._hold_copy(data)

    def _hold_copy(self, array: np.ndarray) -> None:
        self._data, self._uploaded = wrap(Layout(array.shape, array.dtype), array.copy()), False

    def _memory(self) -> Any:
        if not self.is_tensor():
            raise InputError(f"the OrtValue holds {'a sequence' if self.has_value() else 'nothing'}, not a tensor")
        return unwrap(self._data) if isinstance(self._data, Tensor) else self._data


def at_address(device_type: str, element_type: Any, shape: Sequence[int], address: int) -> OrtValue:
    """A caller's memory, which the caller must keep alive."""
    dtype, shape = element_dtype(element_type), _sizes(shape)
    if device_type.lower() != CPU:
        if (value := _handles.get(address)) is None:
            raise UnsupportedError(
                f"another library's {device_type} memory cannot be bound, since dualnet reaches GPUs through OpenCL. "
                "Bind an OrtValue or the host's memory. In optimum, choose provider='OpenCLExecutionProvider'"
            )
        value.check_room_for(np.broadcast_to(dtype.type(), shape))
        return value
    if not (nbytes := math.prod(shape) * dtype.itemsize):
        return OrtValue(np.empty(shape, dtype))
    if not isinstance(address, int) or address <= 0:
        raise InputError(f"buffer_ptr must be an address, not {address!r}")
    return OrtValue(np.ndarray(shape, dtype, memoryview((ctypes.c_char * nbytes).from_address(address))))


def feeds_of(values: Mapping[str, OrtValue], network: Network) -> dict[str, Any]:
    """What to feed. Device values that still lie on the host move now, once and for all."""
    for name, value in values.items():
        if not isinstance(value, OrtValue):
            raise InputError(f"the input {name!r} must be an OrtValue, not a {type(value).__name__}")
    feeds = {name: value._data for name, value in values.items()}
    if waiting := [name for name, value in values.items() if not value._uploaded]:
        feeds = network.upload(feeds)
        for name in waiting:
            values[name].store(feeds[name])
    return feeds


def _sizes(shape: Sequence[int]) -> tuple[int, ...]:
    if not hasattr(shape, "__iter__") or not all(isinstance(size, int | np.integer) and size >= 0 for size in shape):
        raise InputError(f"a shape is a list of sizes, not {shape!r}")
    return tuple(map(int, shape))

"""Host memory in which an array grows without moving."""

from __future__ import annotations

import numpy as np

from dualnet.backend.rooms import Room
from dualnet.ir.graph import Shape
from dualnet.ir.tensor import AnyArray, on_host
from dualnet_cpu.host.allocation import aligned_zeros


class HostRoom(Room):
    def __init__(self, nbytes: int) -> None:
        self._memory, self.capacity = aligned_zeros(nbytes), nbytes
        self._data = self._memory.ctypes.data, False

    def array(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        """Through NumPy's array interface, which makes the room the array's base."""
        self.__array_interface__ = {"version": 3, "shape": shape, "typestr": dtype.str, "data": self._data}
        return np.asarray(self)


def with_room(array: np.ndarray, nbytes: int) -> AnyArray:
    moved = HostRoom(nbytes).hold(array.shape, array.dtype)
    np.copyto(on_host(moved), array)
    return moved

"""Device memory in which an array grows without moving."""

from __future__ import annotations

import math

import numpy as np

from dualnet.backend.rooms import Room
from dualnet.ir.graph import Shape
from dualnet.ir.tensor import AnyArray
from dualnet_opencl.driver.runtime import Allocation, ClArray, driver_call


class ClRoom(Room):
    def __init__(self, like: ClArray, nbytes: int) -> None:
        self.runtime, self.allocation, self.capacity = like.runtime, Allocation(like.runtime, nbytes), nbytes

    def array(self, shape: Shape, dtype: np.dtype) -> ClArray:
        return _Start(self, shape, dtype)


class _Start(ClArray):
    """The first bytes of a room, whose buffer it is not to hand back."""

    def __init__(self, room: ClRoom, shape: Shape, dtype: np.dtype) -> None:
        self.base, self.runtime, self.allocation = room, room.runtime, room.allocation
        self.shape, self.dtype = shape, dtype

    def __del__(self) -> None:
        pass


def with_room(array: ClArray, nbytes: int) -> AnyArray:
    with driver_call("making room for a cache"):
        room = ClRoom(array, min(nbytes, array.runtime.target.max_buffer_bytes))
        array.runtime.copy(
            room.allocation.buffer, array.allocation.buffer, math.prod(array.shape) * array.dtype.itemsize
        )
    return room.hold(array.shape, array.dtype)

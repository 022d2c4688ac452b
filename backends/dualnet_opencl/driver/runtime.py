"""A device's context and memory, which all the networks of a process share."""

from __future__ import annotations

import itertools
import math
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from dualnet.errors import BackendError
from dualnet.ir.tensor import DeviceArray
from dualnet.support.integers import round_up
from dualnet_opencl.device.devices import Found
from dualnet_opencl.device.isolation import claim_driver
from dualnet_opencl.driver.forks import keep_in_children

os.environ.setdefault("PYOPENCL_NO_CACHE", "1")  # we cache programs ourselves, and its cache fails on a read-only disk

import pyopencl as cl

from dualnet_opencl.driver.programs import Programs

_STAGING_BYTES = 4 << 20
_SMALL_BYTES, _MAX_SPARE_BYTES = 4 << 20, 256 << 20
_runtimes: dict[Found, Runtime] = {}
_serials = itertools.count()
_opening = threading.Lock()


def open_runtime(found: Found) -> Runtime:
    with driver_call(f"opening {found.name}"), _opening:
        if found not in _runtimes:
            _runtimes[found] = Runtime(found)
        return _runtimes[found]


class driver_call:
    """A class, since every run passes through it, and a generator would take several times as long."""

    def __init__(self, what: str) -> None:
        self._what = what

    def __enter__(self) -> None:
        claim_driver()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, cl.Error):
            raise BackendError(f"the OpenCL driver failed while {self._what}: {error}") from error


class Allocation:
    """A buffer that counts toward the device's memory while it lives."""

    def __init__(self, runtime: Runtime, nbytes: int) -> None:
        self._runtime, self.nbytes = runtime, 0
        self.serial = next(_serials)
        """Unlike an address, it never comes back."""
        # Drivers grant any amount and fail at its first use, some by ending the process.
        if runtime.allocated + nbytes > runtime.target.memory_bytes:
            runtime.drop_spares()
        room = min(runtime.target.max_buffer_bytes, runtime.target.memory_bytes - runtime.allocated)
        if nbytes > room:
            raise BackendError(f"{runtime.name} is out of memory: {nbytes:,} bytes are needed, and {room:,} can be had")
        self.buffer = cl.Buffer(runtime.context, cl.mem_flags.READ_WRITE, nbytes)
        self.nbytes = nbytes
        runtime.allocated += nbytes
        keep_in_children(self)

    def __del__(self) -> None:
        self._runtime.allocated -= self.nbytes


class ClArray(DeviceArray):
    """Its buffer is used again after its death, since a GPU takes longer to allocate than to run a small network."""

    def __init__(self, runtime: Runtime, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.runtime, self.shape, self.dtype = runtime, shape, dtype
        self.allocation = runtime.borrow(math.prod(shape) * dtype.itemsize)

    def __del__(self) -> None:
        if hasattr(self, "allocation"):
            self.runtime.give_back(self.allocation)

    def download(self) -> np.ndarray:
        array = np.empty(self.shape, self.dtype)
        with driver_call("reading a tensor"):
            self.runtime.read(self.allocation.buffer, array)
        return array


class Runtime:
    def __init__(self, found: Found) -> None:
        platform, index = found.place
        self.name, self.target = found.name, found.target
        self.context = cl.Context([cl.get_platforms()[platform].get_devices()[index]])
        self.programs = Programs(self.context, found.target)
        self.allocated = 0
        self._spares: dict[int, list[Allocation]] = defaultdict(list)
        self.spare_bytes = 0
        self._queue = cl.CommandQueue(self.context)
        self._transferring = threading.Lock()
        self._staging = [self.pinned(_STAGING_BYTES) for _ in range(2 if found.target.type == "gpu" else 0)]
        keep_in_children(self)

    def pinned(self, nbytes: int) -> np.ndarray:
        """Host memory that the device can reach by itself, which is many times faster to copy from."""
        buffer = cl.Buffer(self.context, cl.mem_flags.ALLOC_HOST_PTR, nbytes)
        flags: Any = cl.map_flags.READ | cl.map_flags.WRITE
        return cl.enqueue_map_buffer(self._queue, buffer, flags, 0, (nbytes,), np.dtype(np.uint8))[0]

    def _spare_size(self, nbytes: int) -> int:
        """Few sizes let tensors of changing shapes find spares: powers of two, then three significant bits."""
        bits = (nbytes - 1).bit_length()
        step = 1 << (max(bits, 12) if nbytes <= _SMALL_BYTES else bits - 3)
        return min(round_up(max(nbytes, 1), step), max(nbytes, self.target.max_buffer_bytes))

    def borrow(self, nbytes: int) -> Allocation:
        size = self._spare_size(nbytes)
        try:
            allocation = self._spares[size].pop()
        except IndexError:
            return Allocation(self, size)
        self.spare_bytes -= size
        return allocation

    def give_back(self, allocation: Allocation) -> None:
        """Finalisers call this, so it must take no lock."""
        if self.spare_bytes + allocation.nbytes > min(_MAX_SPARE_BYTES, self.target.memory_bytes // 16):
            self.drop_spares()
        else:
            self.spare_bytes += allocation.nbytes
            self._spares[allocation.nbytes].append(allocation)

    def drop_spares(self) -> None:
        self._spares, self.spare_bytes = defaultdict(list), 0

    def upload(self, array: np.ndarray) -> ClArray:
        with driver_call("uploading a tensor"):
            uploaded = ClArray(self, array.shape, array.dtype)
            self.write(uploaded.allocation.buffer, array)
        return uploaded

    def write(self, buffer: cl.Buffer, array: np.ndarray) -> None:
        self._transfer(self._write, buffer, np.ascontiguousarray(array))

    def read(self, buffer: cl.Buffer, array: np.ndarray) -> None:
        self._transfer(self._read, buffer, array)

    def copy(self, target: cl.Buffer, source: cl.Buffer, nbytes: int) -> None:
        cl.enqueue_copy(self._queue, target, source, byte_count=nbytes).wait()

    def _transfer(self, copy: Callable[[cl.Buffer, np.ndarray], None], buffer: cl.Buffer, array: np.ndarray) -> None:
        """Even an interrupted transfer ends with the staging areas at rest."""
        if array.size:
            with self._transferring:
                try:
                    copy(buffer, array.reshape(-1).view(np.uint8))
                finally:
                    self._queue.finish()

    def _write(self, buffer: cl.Buffer, content: np.ndarray) -> None:
        """One staging area is filled while the other travels."""
        if not self._staging:
            cl.enqueue_copy(self._queue, buffer, content)
            return
        copies: list[Any] = []
        for number, (start, part, staging) in enumerate(self._pieces(content)):
            if number >= 2:
                copies[number - 2].wait()
            staging[:] = part
            copies.append(cl.enqueue_copy(self._queue, buffer, staging, dst_offset=start, is_blocking=False))
            self._queue.flush()

    def _read(self, buffer: cl.Buffer, content: np.ndarray) -> None:
        if not self._staging:
            cl.enqueue_copy(self._queue, content, buffer)
            return
        arrived: tuple[np.ndarray, np.ndarray] = (content[:0], content[:0])
        for start, part, staging in self._pieces(content):
            copy = cl.enqueue_copy(self._queue, staging, buffer, src_offset=start, is_blocking=False)
            self._queue.flush()
            np.copyto(*arrived)
            copy.wait()
            arrived = (part, staging)
        np.copyto(*arrived)

    def _pieces(self, content: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        for number, start in enumerate(range(0, content.size, _STAGING_BYTES)):
            part = content[start : start + _STAGING_BYTES]
            yield start, part, self._staging[number % 2][: part.size]

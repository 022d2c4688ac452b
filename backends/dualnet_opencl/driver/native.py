"""The driver calls on the path of every run, made without Python's overhead.

A launch costs about twice as much through pyopencl, and at batch 1 the launches set a network's time.
"""

from __future__ import annotations

import ctypes
import sys
import weakref
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import pyopencl as cl

from dualnet.errors import BackendError
from dualnet.support.locks import aside, importing

# Enqueues each row (kernel, global size, local size) of a table, without events, and waits for the queue.
_REPLAY = """
define i32 @replay(ptr %enqueue, ptr %finish, ptr %queue, ptr %table, i64 %rows) {
entry:
  br label %check
check:
  %row = phi i64 [0, %entry], [%next, %launch]
  %done = icmp eq i64 %row, %rows
  br i1 %done, label %wait, label %launch
launch:
  %kernel_at = getelementptr [3 x i64], ptr %table, i64 %row, i64 0
  %global = getelementptr [3 x i64], ptr %table, i64 %row, i64 1
  %local = getelementptr [3 x i64], ptr %table, i64 %row, i64 2
  %kernel = load ptr, ptr %kernel_at
  %status = call i32 %enqueue(ptr %queue, ptr %kernel, i32 1, ptr null, ptr %global, ptr %local,
                              i32 0, ptr null, ptr null)
  %next = add i64 %row, 1
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %stop, label %check
stop:
  ret i32 %status
wait:
  %finished = call i32 %finish(ptr %queue)
  ret i32 %finished
}
"""
_POINTER = ctypes.c_void_p
# The loader that pyopencl uses. Elsewhere than on Windows, a library also finds the symbols of what it links to.
_loader = ctypes.CDLL("OpenCL.dll" if sys.platform == "win32" else cl._cl.__file__)
_loader.clCreateKernel.argtypes, _loader.clCreateKernel.restype = [_POINTER, ctypes.c_char_p, _POINTER], _POINTER
_loader.clSetKernelArg.argtypes = [_POINTER, ctypes.c_uint, ctypes.c_size_t, ctypes.c_char_p]
_loader.clReleaseKernel.argtypes = [_POINTER]
_loader.clEnqueueNDRangeKernel.argtypes = [_POINTER, _POINTER, ctypes.c_uint, *[_POINTER] * 3, ctypes.c_uint]
_loader.clEnqueueNDRangeKernel.argtypes += [_POINTER, _POINTER]
_ENQUEUE, _FINISH = (ctypes.cast(call, _POINTER) for call in (_loader.clEnqueueNDRangeKernel, _loader.clFinish))


@cache
def _replay() -> Any:
    """llvmlite's lock survives neither a fork nor Ctrl-C."""
    return next(aside([_compile_replay]))


def _compile_replay() -> Any:
    with importing:
        from llvmlite import binding

        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        machine = binding.Target.from_default_triple().create_target_machine(opt=0)
        engine = binding.create_mcjit_compiler(binding.parse_assembly(_REPLAY, binding.create_context()), machine)
        engine.finalize_object()
        signature = ctypes.CFUNCTYPE(ctypes.c_int, *[_POINTER] * 4, ctypes.c_int64)
        function: Any = signature(engine.get_function_address("replay"))
    function.engine = engine  # owns the code
    return function


def _check(status: int, what: str) -> None:
    if status:
        codes: Any = cl.status_code
        raise BackendError(f"the OpenCL driver failed while {what}: {codes.to_string(status, '%d')}")


def _release(handles: list[int]) -> None:
    for handle in handles:
        _loader.clReleaseKernel(handle)


class LaunchTable:
    """Kernel objects with their arguments and sizes, in the order in which they run. For one thread at a time."""

    def __init__(self, launches: Sequence[tuple[Any, str, int, int]]) -> None:
        """Each launch is a program, its kernel's name, the number of work-groups and their size."""
        self._names = [name for _, name, _, _ in launches]
        self._handles: list[int] = []
        weakref.finalize(self, _release, self._handles).atexit = False
        status = ctypes.c_int()
        for program, name, _, _ in launches:
            handle = _loader.clCreateKernel(program.int_ptr, name.encode(), ctypes.byref(status))
            _check(status.value, f"creating the kernel {name}")
            self._handles.append(handle)
        rows = [
            (handle, count * size, size) for handle, (_, _, count, size) in zip(self._handles, launches, strict=True)
        ]
        self._table = np.array(rows, np.uint64)
        self._address = self._table.ctypes.data

    def set_bytes(self, launch: int, index: int, content: bytes) -> None:
        _check(_loader.clSetKernelArg(self._handles[launch], index, len(content), content), "binding an argument")

    def set_memory(self, launch: int, index: int, memory: Any) -> None:
        """The caller keeps the buffer or image alive."""
        self.set_bytes(launch, index, memory.int_ptr.to_bytes(8, sys.byteorder, signed=True))

    def run(self, queue: cl.CommandQueue) -> None:
        """Everything, from native code. Returns when the device is done."""
        _check(_replay()(_ENQUEUE, _FINISH, queue.int_ptr, self._address, len(self._handles)), "running a plan")

    def enqueue(self, queue: cl.CommandQueue, launch: int) -> cl.Event:
        row, event = self._address + launch * self._table.strides[0], _POINTER()
        status = _loader.clEnqueueNDRangeKernel(
            queue.int_ptr, self._handles[launch], 1, None, row + 8, row + 16, 0, None, ctypes.byref(event)
        )
        _check(status, f"launching the kernel {self._names[launch]}")
        return cl.Event.from_int_ptr(event.value or 0, retain=False)

"""The driver calls on the path of every run, made without Python's overhead.

A launch costs about twice as much through pyopencl, and at batch 1 the launches set a network's time.
"""

from __future__ import annotations

import ctypes
import sys
import weakref
from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyopencl as cl

from dualnet.errors import BackendError
from dualnet.support.locks import aside, importing
from dualnet.support.system import library_behind

# `replay` enqueues each row (kernel, global size, local size) of a table, without events, and waits for the queue.
# `resize` sets an argument for each row (kernel, index, bytes, offset among the words) of another, and the global size.
_SOURCE = """
define i32 @resize(ptr %set, ptr %words, ptr %launches, ptr %table, i64 %rows) {
entry:
  br label %check
check:
  %row = phi i64 [0, %entry], [%next, %assign]
  %status = phi i32 [0, %entry], [%result, %assign]
  %is_last = icmp eq i64 %row, %rows
  %failed = icmp ne i32 %status, 0
  %done = or i1 %is_last, %failed
  br i1 %done, label %stop, label %assign
assign:
  %row_at = getelementptr [4 x i64], ptr %table, i64 %row
  %fields = load [4 x i64], ptr %row_at
  %kernel = load ptr, ptr %row_at
  %wide_index = extractvalue [4 x i64] %fields, 1
  %index = trunc i64 %wide_index to i32
  %bytes = extractvalue [4 x i64] %fields, 2
  %offset = extractvalue [4 x i64] %fields, 3
  %count_at = getelementptr i32, ptr %words, i64 %row
  %global_at = getelementptr [3 x i64], ptr %launches, i64 %row, i64 1
  %local_at = getelementptr [3 x i64], ptr %launches, i64 %row, i64 2
  %count = load i32, ptr %count_at
  %groups = sext i32 %count to i64
  %local = load i64, ptr %local_at
  %global = mul i64 %groups, %local
  store i64 %global, ptr %global_at
  %value = getelementptr i8, ptr %words, i64 %offset
  %result = call i32 %set(ptr %kernel, i32 %index, i64 %bytes, ptr %value)
  %next = add i64 %row, 1
  br label %check
stop:
  ret i32 %status
}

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
_loader = library_behind(cl._cl.__file__, "opencl")  # the loader that pyopencl uses
_loader.clCreateKernel.argtypes, _loader.clCreateKernel.restype = [_POINTER, ctypes.c_char_p, _POINTER], _POINTER
_loader.clSetKernelArg.argtypes = [_POINTER, ctypes.c_uint, ctypes.c_size_t, ctypes.c_char_p]
_loader.clReleaseKernel.argtypes = [_POINTER]
_loader.clEnqueueNDRangeKernel.argtypes = [_POINTER, _POINTER, ctypes.c_uint, *[_POINTER] * 3, ctypes.c_uint]
_loader.clEnqueueNDRangeKernel.argtypes += [_POINTER, _POINTER]
_loader.clEnqueueReadBuffer.argtypes = [_POINTER, _POINTER, ctypes.c_uint, ctypes.c_size_t, ctypes.c_size_t, _POINTER]
_loader.clEnqueueReadBuffer.argtypes += [ctypes.c_uint, _POINTER, _POINTER]
_ENQUEUE, _FINISH, _FLUSH, _SET = (
    ctypes.cast(_loader[name], _POINTER) for name in ("clEnqueueNDRangeKernel", "clFinish", "clFlush", "clSetKernelArg")
)


@cache
def _native() -> Any:
    """llvmlite's lock survives neither a fork nor Ctrl-C."""
    return next(aside([_compile]))


def _compile() -> Any:
    with importing:
        from llvmlite import binding

        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        machine = binding.Target.from_default_triple().create_target_machine(opt=0)
        engine = binding.create_mcjit_compiler(binding.parse_assembly(_SOURCE, binding.create_context()), machine)
        engine.finalize_object()
        functions = {
            name: ctypes.CFUNCTYPE(ctypes.c_int, *[_POINTER] * pointers, ctypes.c_int64)(
                engine.get_function_address(name)
            )
            for name, pointers in (("replay", 4), ("resize", 4))
        }
    return SimpleNamespace(engine=engine, **functions)  # the engine owns the code


def _check(status: int, what: str) -> None:
    if status:
        codes: Any = cl.status_code
        raise BackendError(f"the OpenCL driver failed while {what}: {codes.to_string(status, '%d')}")


class Mailbox:
    """Pinned memory for one number, which a queue reads in its turn. Its owner keeps it alive until then."""

    def __init__(self, memory: np.ndarray) -> None:
        self._memory, self._address = memory, memory.ctypes.data

    def order(self, queue: cl.CommandQueue, buffer: cl.Buffer, nbytes: int, event: Any = None) -> None:
        status = _loader.clEnqueueReadBuffer(
            queue.int_ptr, buffer.int_ptr, False, 0, nbytes, self._address, 0, None, event
        )
        _check(status, "reading a result")

    def order_with_event(self, queue: cl.CommandQueue, buffer: cl.Buffer, nbytes: int) -> cl.Event:
        self.order(queue, buffer, nbytes, ctypes.byref(event := _POINTER()))
        return cl.Event.from_int_ptr(event.value or 0, retain=False)

    def number(self, nbytes: int) -> int:
        return int.from_bytes(ctypes.string_at(self._address, nbytes), sys.byteorder, signed=True)


def _release(handles: list[int]) -> None:
    for handle in handles:
        _loader.clReleaseKernel(handle)


class LaunchTable:
    """Kernel objects with their arguments and sizes, in the order in which they run. For one thread at a time."""

    def __init__(self, launches: Sequence[tuple[Any, str, int, int, int]]) -> None:
        """Each launch is a program, its kernel's name, its group size, and the index and words of its argument `n`."""
        self._names = [name for _, name, *_ in launches]
        self._handles: list[int] = []
        weakref.finalize(self, _release, self._handles).atexit = False
        status = ctypes.c_int()
        for program, name, *_ in launches:
            handle = _loader.clCreateKernel(program.int_ptr, name.encode(), ctypes.byref(status))
            _check(status.value, f"creating the kernel {name}")
            self._handles.append(handle)
        handles = np.array(self._handles, np.int64)
        group_sizes, indices, words = np.array([launch[2:] for launch in launches], np.int64).reshape(-1, 3).T
        self._table = np.stack([handles, group_sizes, group_sizes], 1)
        self._arguments = np.stack([handles, indices, 4 * words, 4 * (len(handles) + words.cumsum() - words)], 1)
        self._address, self._arguments_address = self._table.ctypes.data, self._arguments.ctypes.data
        self._words: np.ndarray | None = None

    def set_sizes(self, words: np.ndarray) -> None:
        """Each launch's number of groups, and then each one's argument `n`, in int32. They must not change later."""
        if words is not self._words:
            self._words = None
            status = _native().resize(_SET, words.tobytes(), self._address, self._arguments_address, len(self._handles))
            _check(status, "setting sizes")
            self._words = words

    def set_memory(self, launch: int, index: int, memory: Any) -> None:
        """The caller keeps the buffer or image alive."""
        pointer = memory.int_ptr.to_bytes(8, sys.byteorder, signed=True)
        _check(_loader.clSetKernelArg(self._handles[launch], index, 8, pointer), "binding an argument")

    def run(self, queue: cl.CommandQueue, waits: bool = True) -> None:
        """Everything, from native code. If it `waits`, it returns when the device is done."""
        _check(
            _native().replay(_ENQUEUE, _FINISH if waits else _FLUSH, queue.int_ptr, self._address, len(self._handles)),
            "running a plan",
        )

    def enqueue(self, queue: cl.CommandQueue, launch: int) -> cl.Event:
        row, event = self._address + launch * self._table.strides[0], _POINTER()
        status = _loader.clEnqueueNDRangeKernel(
            queue.int_ptr, self._handles[launch], 1, None, row + 8, row + 16, 0, None, ctypes.byref(event)
        )
        _check(status, f"launching the kernel {self._names[launch]}")
        return cl.Event.from_int_ptr(event.value or 0, retain=False)

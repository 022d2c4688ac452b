"""Builds programs, and keeps them in memory and in the disk cache."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import pyopencl as cl

from dualnet.errors import BackendError
from dualnet.support import cache
from dualnet.support.locks import aside
from dualnet.support.progress import progress
from dualnet_opencl.codegen.launch import Launch
from dualnet_opencl.device import hopper
from dualnet_opencl.device.target import Target

_MAX_IN_MEMORY = 2048


class _Key(NamedTuple):
    source: tuple[str, ...]
    options: tuple[str, ...]
    registers: int


class Program(NamedTuple):
    handle: Any
    max_group: int
    """The kernel's own limit, which its registers may put below the device's."""


class Programs:
    """The programs of one device, shared by all its networks."""

    def __init__(self, context: cl.Context, target: Target) -> None:
        self._context, (self._device,) = context, context.devices
        self._options = ("-cl-std=CL1.2", "-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * target.exact_division)
        device = self._device
        self._identity = (device.platform.version, device.name, device.version, device.driver_version, hopper.REVISION)
        self._ptx = target.ptx
        # PoCL keeps a cache of its own, and compiles a program a second time when it is asked for the binary.
        self.uses_disk = "PoCL" not in device.platform.version
        self._threads = min(os.cpu_count() or 1, 16) if target.type == "gpu" else 1
        self._builders = threading.Semaphore(self._threads)
        self._built: OrderedDict[_Key, Program] = OrderedDict()
        self._lock = threading.Lock()
        self.compiled = 0
        """How many programs this process has had to build from source."""

    def get(self, launches: Sequence[Launch]) -> list[Program | BackendError]:
        """Each launch's program, or why it does not build. Other threads build, so that this one hears Ctrl-C."""
        keys = [_Key(launch.source(), self._options, launch.registers) for launch in launches]
        names = {key: launch.name for key, launch in zip(keys, launches, strict=True)}
        found: dict[_Key, Any] = {key: self._recall(key) for key in names}
        builds = [partial(self._provide, key, name) for key, name in names.items() if found[key] is None]
        found.update(progress(aside(builds, self._threads), len(builds), "compiling OpenCL kernels", delay=2))
        return [found[key] for key in keys]

    def _recall(self, key: _Key) -> Program | None:
        with self._lock:
            if key in self._built:
                self._built.move_to_end(key)
            return self._built.get(key)

    def _provide(self, key: _Key, name: str) -> tuple[_Key, Program | BackendError]:
        with self._builders:
            if program := self._recall(key):
                return key, program
            try:
                handle = self._build(key, name)
            except BackendError as error:
                return key, error
        program = Program(handle, _largest_group(handle, name, self._device))
        with self._lock:
            self._built[key] = program
            if len(self._built) > _MAX_IN_MEMORY:
                self._built.popitem(last=False)
        return key, program

    def _build(self, key: _Key, name: str) -> Any:
        source, options = "".join(key.source), " ".join(key.options).encode()
        digest = cache.digest(self._identity, options, source, key.registers)
        # pyopencl's public class adds a second cache, and warns whenever a compiler has anything to say.
        raw_program: Any = cl._cl._Program
        if self.uses_disk and (binary := cache.load("opencl", digest)) is not None:
            try:
                program = raw_program(self._context, [self._device], [binary])
                program._build(options)
                return program
            except cl.Error:
                pass  # the driver has changed under the same version
        program = raw_program(self._context, source)
        try:
            program._build(options)
            if self._ptx >= 80 and (edited := _edited(_binary(program), self._ptx, key.registers)):
                program = raw_program(self._context, [self._device], [edited])
                program._build(options)
        except cl.Error as error:
            log = program.get_build_info(self._device, cl.program_build_info.LOG)
            raise BackendError(f"{self._device.name} cannot build the kernel {name}: {error}\n{log}") from None
        self.compiled += 1
        if self.uses_disk:
            cache.store("opencl", digest, _binary(program))
        return program


def _largest_group(program: Any, name: str, device: Any) -> int:
    return int(cl.Kernel(program, name).get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device))


def _edited(ptx: bytes, capability: int, registers: int) -> bytes | None:
    edited = hopper.allow_registers(ptx, registers)
    if capability >= 90:
        edited = hopper.shield_negations(hopper.activate(edited) if hopper.MARK.encode() in ptx else edited)
    return None if edited == ptx else edited


def _binary(program: Any) -> bytes:
    return bytes(program.get_info(cl.program_info.BINARIES)[0])

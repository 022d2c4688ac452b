"""Builds programs, and keeps them in memory and in the disk cache."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any

import pyopencl as cl
from tqdm import tqdm

from dualnet.errors import BackendError
from dualnet.support import cache
from dualnet_opencl.codegen.launch import Launch
from dualnet_opencl.device import hopper
from dualnet_opencl.device.target import Target

_MAX_IN_MEMORY = 2048
_Key = tuple[tuple[str, ...], tuple[str, ...]]


class Programs:
    """The programs of one device, shared by all its networks."""

    def __init__(self, context: cl.Context, target: Target) -> None:
        self._context, (self._device,) = context, context.devices
        self._options = ("-cl-std=CL1.2", "-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * target.exact_division)
        device = self._device
        self._identity = (device.platform.version, device.name, device.version, device.driver_version, hopper.REVISION)
        self._edits_ptx = target.ptx >= 90
        # PoCL keeps a cache of its own, and compiles a program a second time when it is asked for the binary.
        self.uses_disk = "PoCL" not in device.platform.version
        self._builders = ThreadPoolExecutor(min(os.cpu_count() or 1, 16) if target.type == "gpu" else 1)
        self._builds: OrderedDict[_Key, Future[Any]] = OrderedDict()
        self._lock = threading.Lock()
        self.compiled = 0
        """How many programs this process has had to build from source."""

    def get(self, launches: Sequence[Launch]) -> list[Any]:
        """Building happens in other threads, even with only one, so that this thread hears Ctrl-C."""
        keys = [(launch.source(), (*self._options, *launch.build_options)) for launch in launches]
        with self._lock:
            builds = [self._find_or_start(key, launch.name) for key, launch in zip(keys, launches, strict=True)]
        try:
            if pending := [build for build in dict.fromkeys(builds) if not build.done()]:
                for build in tqdm(pending, "compiling OpenCL kernels", leave=False, disable=None, delay=2):
                    build.result()
            return [build.result() for build in builds]
        except CancelledError:  # by another thread, which was interrupted
            return self.get(launches)
        except KeyboardInterrupt:
            for build in builds:
                build.cancel()  # or Python would wait for them all before it exits
            raise

    def _find_or_start(self, key: _Key, name: str) -> Future[Any]:
        build = self._builds.pop(key, None)
        if build is None or build.cancelled() or (build.done() and build.exception()):
            build = self._builders.submit(self._build, key, name)
        self._builds[key] = build
        if len(self._builds) > _MAX_IN_MEMORY:
            self._builds.popitem(last=False)
        return build

    def _build(self, key: _Key, name: str) -> Any:
        source, options = "".join(key[0]), " ".join(key[1]).encode()
        digest = cache.digest(self._identity, options, source)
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
            if self._edits_ptx and (edited := _edited(_binary(program), source)):
                program = raw_program(self._context, [self._device], [edited])
                program._build(options)
        except cl.Error as error:
            log = program.get_build_info(self._device, cl.program_build_info.LOG)
            raise BackendError(f"{self._device.name} cannot build the kernel {name}: {error}\n{log}") from None
        self.compiled += 1
        if self.uses_disk:
            cache.store("opencl", digest, _binary(program))
        return program


def _edited(ptx: bytes, source: str) -> bytes | None:
    edited = hopper.shield_negations(hopper.activate(ptx) if hopper.MARK in source else ptx)
    return None if edited == ptx else edited


def _binary(program: Any) -> bytes:
    return bytes(program.get_info(cl.program_info.BINARIES)[0])

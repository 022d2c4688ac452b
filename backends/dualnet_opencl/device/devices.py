"""Finds the OpenCL devices, says why one cannot be used, and picks one."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from dualnet.backend import Device
from dualnet.errors import BackendError, InputError
from dualnet.support import cache as disk_cache
from dualnet_opencl.device import probe
from dualnet_opencl.device.isolation import FORKED, TOO_SLOW, is_forked, is_sheltered, probe_code, run_probe
from dualnet_opencl.device.target import Target

_INSTALL = (
    "install your GPU vendor's OpenCL driver, or for a CPU `apt install pocl-opencl-icd` "
    "or `pip install 'pyopencl[pocl]'`"
)


@dataclass(frozen=True, eq=False)
class Found:
    """A device as its driver describes it, before any kernel has run on it."""

    index: int
    name: str
    driver: str
    place: tuple[int, int]
    """The numbers of its platform, and of itself on that."""
    target: Target


@cache
def _listing() -> tuple[list[Found], list[Device]]:
    """The devices, and an entry for each driver that gave none."""
    reports, death = run_probe("list")
    described = [report for report in reports if "target" in report]
    found = [
        Found(index, report["name"], report["driver"], tuple(report["place"]), Target(**report["target"]))
        for index, report in enumerate(described)
    ]
    problems = [(report["driver"], report["problem"]) for report in reports if "problem" in report]
    if death:
        problem = f"an OpenCL driver {death} while devices were listed; remove it, or set OCL_ICD_VENDORS to another"
        return [], [_nothing("", problem, broken=True)]
    if not reports:
        problems.append(("", f"no OpenCL driver was found; {_INSTALL}"))
    return found, [_nothing(*problem) for problem in problems]


def _nothing(driver: str, problem: str, broken: bool = False) -> Device:
    return Device("opencl", "none", "none", driver, storages=(), precisions=(), problem=problem, broken=broken)


@cache
def _trial(found: Found) -> tuple[tuple[str, ...], str | None]:
    """The storages on which a kernel gives the known answer, or why even buffers do not work."""
    # PoCL needs a linker from PATH, so a device that worked under one PATH may abort under another.
    key = disk_cache.digest(probe_code(), found.name, found.driver, os.environ.get("PATH"))
    if (known := disk_cache.load("opencl-devices", key)) is not None:
        return tuple(known.decode().split()), None
    images = found.target.image_limits if is_sheltered() else ()  # some drivers crash on them
    untried, problems = ["buffer", *images], dict[str, str | None]()
    untried += [probe.WARPGROUPS] * (found.target.ptx == 90)
    while untried and not problems.get("buffer"):
        reports, death = run_probe("try", *found.place, *untried)
        problems.update((report["storage"], report["problem"]) for report in reports)
        untried = untried[len(reports) :]
        if untried:
            problems[untried.pop(0)] = f"the driver {death or 'quit'} on a test kernel"
    if problems["buffer"]:
        return (), problems["buffer"]
    storages = tuple(storage for storage, problem in problems.items() if not problem)
    too_slow = any(TOO_SLOW in (problem or "") for problem in problems.values())  # that may be the machine's load
    if is_sheltered() and not too_slow:
        disk_cache.store("opencl-devices", key, " ".join(storages).encode())
    return storages, None


def target_of(found: Found, storage: str) -> Target:
    return replace(found.target, storage=storage, warpgroups=probe.WARPGROUPS in _trial(found)[0])


def describe(found: Found) -> Device:
    working, problem = _trial(found)
    storages = tuple(name for name in working if name != probe.WARPGROUPS)
    problem = problem or (FORKED if is_forked() else None)
    names = (found.name, found.target.type, found.driver)
    return Device("opencl", *names, found.index, storages, problem=problem, broken=bool(problem))


def list_devices(only_type: str | None = None) -> list[Device]:
    found, failures = _listing()
    return [describe(one) for one in found if only_type in (None, one.target.type)] + failures


def _preference(found: Found) -> tuple[bool, bool, int, int]:
    """Discrete GPUs, then integrated ones. Vendors count compute units differently, so memory says more."""
    target = found.target
    return target.type != "gpu", target.integrated, -round(target.memory_bytes / 2**30), -target.compute_units


def best_first(devices: list[Device]) -> list[Device]:
    found = _listing()[0]
    return sorted(devices, key=lambda device: _preference(found[device.index]) if device.type != "none" else (2,))


def choose(wanted: Any) -> Found:
    """`wanted` is None, a `Device`, its index, its type, or part of its name."""
    found, failures = _listing()
    matching = [x for x in found if Device("opencl", x.name, x.target.type, index=x.index).answers_to(wanted)]
    if found and not matching:
        listing = ", ".join(f"{one.index} ({one.name})" for one in found)
        raise InputError(f"there is no OpenCL device {wanted!r}; the devices are {listing}")
    for one in sorted(matching, key=_preference):
        if not describe(one).problem:
            return one
    reasons = [f"{device.name}: {device.problem}" for device in map(describe, matching)]
    reasons += [f"{device.driver}: {device.problem}".removeprefix(": ") for device in failures]
    raise BackendError(f"no OpenCL device can be used: {'; '.join(reasons)}")

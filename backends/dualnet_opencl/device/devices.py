"""Finds the OpenCL devices, says why one cannot be used, and picks one. No driver is loaded into this process here."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import Any

from dualnet.backend import Device
from dualnet.errors import BackendError, InputError
from dualnet.support import cache as disk_cache
from dualnet_opencl.device import probe
from dualnet_opencl.device.target import Target

PROBE_SECONDS = 120
_TOO_SLOW = "gave no answer"
_INSTALL = (
    "install your GPU vendor's OpenCL driver, or for a CPU `apt install pocl-opencl-icd` "
    "or `pip install 'pyopencl[pocl]'`"
)
_FORKED = (
    "OpenCL does not survive a fork, and this process was forked after its parent had opened a device; "
    "start workers with multiprocessing's 'spawn' or 'forkserver' method"
)
_driver_process: int | None = None


def claim_driver() -> None:
    """Call before any use of a driver. In a forked child that use would hang, so this raises instead."""
    global _driver_process
    if _forked():
        raise BackendError(_FORKED)
    _driver_process = os.getpid()


def _forked() -> bool:
    return _driver_process not in (None, os.getpid())


@dataclass(frozen=True, eq=False)
class Found:
    """A device as its driver describes it, before any kernel has run on it."""

    index: int
    name: str
    driver: str
    place: tuple[int, int]
    """The numbers of its platform, and of itself on that."""
    target: Target


def _run_probe(*arguments: object) -> tuple[list[dict[str, Any]], str | None]:
    """What the probe reported, and how it died if it did."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "PYOPENCL_NO_CACHE": "1"}
    command = [sys.executable, "-P", probe.__file__, *map(str, arguments)]
    try:
        done = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=PROBE_SECONDS
        )
        output, code = done.stdout, done.returncode
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300]
        ending = f"crashed with signal {-code}" if code < 0 else f"failed with status {code}"
        death = f"{ending}{f' ({last_words})' if last_words else ''}" if code else None
    except subprocess.TimeoutExpired as expired:
        output, death = expired.stdout or b"", f"{_TOO_SLOW} in {PROBE_SECONDS} s"
    except OSError as error:
        output, death = b"", f"could not be probed, since Python did not start ({error})"
    lines = output.decode(errors="replace").splitlines()
    return [json.loads(line.removeprefix(probe.MARK)) for line in lines if line.startswith(probe.MARK)], death


@cache
def _listing() -> tuple[list[Found], list[Device]]:
    """The devices, and an entry for each driver that gave none."""
    reports, death = _run_probe("list")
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
    key = disk_cache.digest(Path(probe.__file__).read_bytes(), found.name, found.driver, os.environ.get("PATH"))
    if (known := disk_cache.load("opencl-devices", key)) is not None:
        return tuple(known.decode().split()), None
    untried, problems = ["buffer", *found.target.image_limits], dict[str, str | None]()
    untried += [probe.WARPGROUPS] * (found.target.ptx == 90)
    while untried and not problems.get("buffer"):
        reports, death = _run_probe("try", *found.place, *untried)
        problems.update((report["storage"], report["problem"]) for report in reports)
        untried = untried[len(reports) :]
        if untried:
            problems[untried.pop(0)] = f"the driver {death or 'quit'} on a test kernel"
    if problems["buffer"]:
        return (), problems["buffer"]
    storages = tuple(storage for storage, problem in problems.items() if not problem)
    if not any(_TOO_SLOW in (problem or "") for problem in problems.values()):  # that may be the machine's load
        disk_cache.store("opencl-devices", key, " ".join(storages).encode())
    return storages, None


def target_of(found: Found, storage: str) -> Target:
    return replace(found.target, storage=storage, warpgroups=probe.WARPGROUPS in _trial(found)[0])


def describe(found: Found) -> Device:
    working, problem = _trial(found)
    storages = tuple(name for name in working if name != probe.WARPGROUPS)
    problem = problem or (_FORKED if _forked() else None)
    names = (found.name, found.target.type, found.driver)
    return Device("opencl", *names, found.index, storages, problem=problem, broken=bool(problem))


def list_devices(only_type: str | None = None) -> list[Device]:
    found, failures = _listing()
    return [describe(one) for one in found if only_type in (None, one.target.type)] + failures


def choose(wanted: Any) -> Found:
    """`wanted` is None, a `Device`, its index, its type, or part of its name. GPUs go first, the largest in front."""
    found, failures = _listing()
    matching = [one for one in found if _matches(one, wanted)]
    if found and not matching:
        listing = ", ".join(f"{one.index} ({one.name})" for one in found)
        raise InputError(f"there is no OpenCL device {wanted!r}; the devices are {listing}")
    for one in sorted(matching, key=lambda one: (one.target.type != "gpu", -one.target.compute_units)):
        if not describe(one).problem:
            return one
    reasons = [f"{device.name}: {device.problem}" for device in map(describe, matching)]
    reasons += [f"{device.driver}: {device.problem}".removeprefix(": ") for device in failures]
    raise BackendError(f"no OpenCL device can be used: {'; '.join(reasons)}")


def _matches(found: Found, wanted: Any) -> bool:
    if isinstance(wanted, Device):
        return (wanted.backend, wanted.index, wanted.name) == ("opencl", found.index, found.name)
    if isinstance(wanted, str) and wanted.isdecimal():
        return int(wanted) == found.index
    if isinstance(wanted, str):
        by_type = wanted in ("cpu", "gpu", "accelerator")
        return wanted == found.target.type if by_type else wanted.lower() in found.name.lower()
    return wanted is None or (isinstance(wanted, Integral) and wanted == found.index)

"""ONNX Runtime's functions that concern the whole process."""

from __future__ import annotations

from typing import Any

from dualnet.support.version import VERSION

INTERFACE_VERSION = "1.32.0"
"""The release of ONNX Runtime whose interface this follows. Libraries compare it to choose what they call."""
seed = 0


def set_seed(value: int) -> None:
    """For the random ops of sessions that are made from now on."""
    global seed
    seed = int(value) % (1 << 32)


def get_version_string() -> str:
    return INTERFACE_VERSION


def get_build_info() -> str:
    return f"dualnet {VERSION}, with the interface of ONNX Runtime {INTERFACE_VERSION}"


def set_default_logger_severity(severity: int) -> None:
    """Changes nothing: dualnet reports through Python's `warnings`."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Changes nothing: dualnet keeps no log."""


def disable_telemetry_events() -> None:
    """Changes nothing: dualnet has no telemetry."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: Any = None) -> None:
    """Changes nothing: dualnet needs none of those libraries."""

"""Which backend and device each of ONNX Runtime's execution providers stands for."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from dualnet.backend.discovery import backend_class
from dualnet.errors import DualnetWarning, InputError

Provider = str | tuple[str, Mapping[str, Any]]
CPU, OPENCL, _CUDA = "CPUExecutionProvider", "OpenCLExecutionProvider", "CUDAExecutionProvider"
_ON_GPUS = [f"{name}ExecutionProvider" for name in ("CUDA", "Tensorrt", "Dml", "ROCM", "MIGraphX", "CoreML", "WebGpu")]
_ON_THE_CPU = [f"{name}ExecutionProvider" for name in ("Dnnl", "OpenVINO", "Xnnpack", "Azure", "CPU")]


def get_all_providers() -> list[str]:
    return [OPENCL, *_ON_GPUS, *_ON_THE_CPU]


def get_available_providers() -> list[str]:
    """Any vendor's GPU answers to CUDA's name, since programs look for that. It does not come first, since a library
    that takes the first would hand us CUDA's memory."""
    return [OPENCL, _CUDA, CPU] if _gpus() else [CPU]


def get_device() -> str:
    return "GPU" if _gpus() else "CPU"


def _gpus() -> list[int]:
    """The best first, so that device 0 is a laptop's discrete GPU, as it is in CUDA."""
    return [device.index for device in backend_class("opencl").gpus() if not device.problem]


def choose(
    providers: Sequence[Provider], options: Sequence[Mapping[str, Any]] | None, may_fall_back: bool
) -> tuple[str, dict[str, str], dict[str, Any]]:
    """The first provider that can be used, its settings as ONNX Runtime reports them, and the network's options."""
    if isinstance(providers, str) or (options is not None and len(options) != len(providers)):
        raise InputError("providers must be a list, and provider_options a list of the same length")
    if not providers:
        return OPENCL, {}, {}
    entries = [(p, options[i] if options else {}) if isinstance(p, str) else p for i, p in enumerate(providers)]
    if not all(isinstance(entry, tuple | list) and len(entry) == 2 for entry in entries):
        raise InputError(f"a provider is a name, or a pair of a name and its options, but they are {providers!r}")
    obstacles = []
    for name, _ in entries:
        if not (obstacle := _obstacle(name)):
            break
        obstacles.append(obstacle)
    name, settings = [*entries, (CPU, {})][len(obstacles)]
    if not may_fall_back and len(obstacles) == len(entries):
        raise InputError(f"{obstacles[0]}, and the fallback is disabled")
    if obstacles:
        warnings.warn(f"{obstacles[0]}. Using {name}.", DualnetWarning, stacklevel=4)
    return name, *_placement(name, settings.get("device_id"))


def _obstacle(name: str) -> str | None:
    if name not in get_all_providers():
        return f"the provider {name!r} is unknown to dualnet"
    return f"{name} needs a GPU, and none was found" if name in _ON_GPUS and not _gpus() else None


def _placement(name: str, number: Any) -> tuple[dict[str, str], dict[str, Any]]:
    if name in _ON_THE_CPU:
        return {}, {"backend": "cpu"}
    if name == OPENCL:
        return {}, {"backend": "opencl", "device": int(str(number)) if str(number).isdecimal() else number}
    gpus = _gpus()
    if str(number or 0) not in map(str, range(len(gpus))):
        raise InputError(f"device_id is {number}, but the GPUs here are numbered 0 to {len(gpus) - 1}")
    return {"device_id": str(number or 0)}, {"backend": "opencl", "device": gpus[int(number or 0)]}

"""ONNX Runtime's calling convention, so that code written for it runs after `import dualnet.session as ort`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np

from dualnet.backend.discovery import backend_class
from dualnet.errors import DualnetWarning, InputError, UnsupportedError
from dualnet.ir.program import Port
from dualnet.network import Network

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "RunOptions",
    "SessionOptions",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
]

_CPU, _OPENCL, _GPU = "CPUExecutionProvider", "OpenCLExecutionProvider", "CUDAExecutionProvider"
_GPU_PROVIDERS = [
    f"{name}ExecutionProvider" for name in ("CUDA", "Tensorrt", "Dml", "ROCM", "MIGraphX", "CoreML", "WebGpu")
]
_CPU_PROVIDERS = [f"{name}ExecutionProvider" for name in ("CPU", "Dnnl", "OpenVINO", "Xnnpack", "Azure")]
_TYPE_NAMES = {"float32": "float", "float64": "double"}
Provider = str | tuple[str, Mapping[str, Any]]


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass(slots=True)
class SessionOptions:
    """The thread count and the optimisation level take effect. The rest tune what dualnet does not have."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: int = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: int = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    enable_profiling: bool = False
    """Refused if set: use `Network.profile`."""
    optimized_model_filepath: str = ""
    """Refused if set."""
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise InputError(f"the session options have no entry {key!r}")
        return self._entries[key]


@dataclass(slots=True)
class RunOptions:
    """dualnet keeps no log, so these change nothing."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


class InferenceSession:
    """A `Network` behind ONNX Runtime's methods. Further keywords are the network's options, and overrule the rest."""

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        self._model, self._options = path_or_bytes, options
        self._session_options = SessionOptions() if sess_options is None else sess_options
        self.set_providers(providers, provider_options)

    def set_providers(
        self, providers: Sequence[Provider] | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        """Load the model again, on the first of these that can be used."""
        provider, placement = _choose_provider(providers or (), provider_options)
        self.network = Network(self._model, **(_network_options(self._session_options) | placement | self._options))
        """The network itself, for `explain`, `profile` and the rest."""
        if self.network.backend != "opencl":
            self._providers = [_CPU]
        else:
            self._providers = [provider if provider in _GPU_PROVIDERS else _OPENCL, _CPU]

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[np.ndarray]:
        """The outputs that are named, or all of them for None."""
        known = self.network.outputs
        if isinstance(output_names, str) or any(name not in known for name in output_names or ()):
            raise InputError(f"output_names must be a list from {list(known)}, not {output_names!r}")
        results = self.network.run(input_feed)
        return [results[name] for name in output_names or known]

    def get_inputs(self) -> list[NodeArg]:
        return [_describe(port) for port in self.network.inputs.values() if not port.has_default]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [_describe(port) for port in self.network.inputs.values() if port.has_default]

    def get_outputs(self) -> list[NodeArg]:
        return [_describe(port) for port in self.network.outputs.values()]

    def get_modelmeta(self) -> ModelMetadata:
        metadata = self.network._program.metadata
        return ModelMetadata(
            **{name: metadata[name] for name in ModelMetadata.__dataclass_fields__ if name in metadata}
        )

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {} if name == _CPU else {"device_id": str(self.network.device.index)} for name in self._providers}

    def get_session_options(self) -> Any:
        return self._session_options


def _describe(port: Port) -> NodeArg:
    element = "undefined" if port.dtype is None else _TYPE_NAMES.get(port.dtype.name, port.dtype.name)
    kind = f"seq(tensor({element}))" if port.sequence else f"tensor({element})"
    shape = [] if port.sequence else list(port.shape or ())
    return NodeArg(port.name, f"optional({kind})" if port.optional and not port.has_default else kind, shape)


def _network_options(given: Any) -> dict[str, Any]:
    """`given` may be ONNX Runtime's own object."""
    for name in ("enable_profiling", "optimized_model_filepath"):
        if getattr(given, name, None):
            raise UnsupportedError(f"SessionOptions.{name} is not supported; see session.network.profile and explain")
    try:
        return {"threads": given.intra_op_num_threads or None, "optimize": int(given.graph_optimization_level) != 0}
    except AttributeError:
        raise InputError(f"sess_options must be a SessionOptions, not {given!r}") from None


def _gpus() -> list[int]:
    """The best first, so that device 0 is a laptop's discrete GPU, as it is in CUDA."""
    return [device.index for device in backend_class("opencl").gpus() if not device.problem]


def _choose_provider(
    providers: Sequence[Provider], options: Sequence[Mapping[str, Any]] | None
) -> tuple[str | None, dict[str, Any]]:
    """The first provider that can be used, and the network's options for it."""
    if isinstance(providers, str) or (options is not None and len(options) != len(providers)):
        raise InputError("providers must be a list, and provider_options a list of the same length")
    known = [*_CPU_PROVIDERS, _OPENCL, *_GPU_PROVIDERS]
    entries = [(p, options[i] if options else {}) if isinstance(p, str) else p for i, p in enumerate(providers)]
    for name, _ in entries:
        if name not in known:
            raise InputError(f"unknown provider {name!r}; choose from {', '.join(known)}")
    if not entries:
        return None, {}
    gpus = _gpus() if entries[0][0] in _GPU_PROVIDERS else []
    name, settings = next((entry for entry in entries if gpus or entry[0] not in _GPU_PROVIDERS), (_CPU, {}))
    if name != entries[0][0]:
        warnings.warn(f"{entries[0][0]} needs a GPU, and none was found. Using {name}.", DualnetWarning, stacklevel=4)
    if name in _CPU_PROVIDERS:
        return name, {"backend": "cpu"}
    number = settings.get("device_id")
    if name == _OPENCL:
        return name, {"backend": "opencl", "device": int(str(number)) if str(number).isdecimal() else number}
    if str(number or 0) not in map(str, range(len(gpus))):
        raise InputError(f"device_id is {number}, but the GPUs here are numbered 0 to {len(gpus) - 1}")
    return name, {"backend": "opencl", "device": gpus[int(number or 0)]}


def get_available_providers() -> list[str]:
    """In order of preference. Any vendor's GPU answers to CUDA's name, since that is what programs look for."""
    return [_GPU, _OPENCL, _CPU] if _gpus() else [_CPU]


def get_device() -> str:
    return "GPU" if _gpus() else "CPU"


def set_default_logger_severity(severity: int) -> None:
    """Changes nothing: dualnet reports through Python's `warnings`."""

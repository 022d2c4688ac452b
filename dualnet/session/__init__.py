"""ONNX Runtime's Python interface. After `install()`, this is what `import onnxruntime` gives."""

from dualnet.session.binding import IOBinding
from dualnet.session.descriptions import ModelMetadata, NodeArg
from dualnet.session.inference import InferenceSession
from dualnet.session.installation import install
from dualnet.session.options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from dualnet.session.process import (
    INTERFACE_VERSION,
    disable_telemetry_events,
    get_build_info,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_seed,
)
from dualnet.session.providers import get_all_providers, get_available_providers, get_device
from dualnet.session.values import OrtValue

__version__ = INTERFACE_VERSION
__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]

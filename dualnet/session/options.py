"""The options of a session and of a run, and which of a network's options they stand for."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np

from dualnet.errors import DualnetError, DualnetWarning, InputError, UnsupportedError
from dualnet.session import process
from dualnet.session.values import OrtValue


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True)
class SessionOptions:
    """Those that `network_options` and the profile do not read tune what dualnet does not have."""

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
    optimized_model_filepath: str = ""
    """Refused if set."""
    profile_file_prefix: str = "onnxruntime_profile_"
    execution_order: int = ExecutionOrder.DEFAULT
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict, repr=False)
    _initializers: dict[str, OrtValue] = field(default_factory=dict, repr=False)
    _sizes: dict[str, int] = field(default_factory=dict, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_initializer(self, name: str, ort_value: OrtValue) -> None:
        """Takes the place of the model's tensor. It is read whenever a session loads the model."""
        if not isinstance(ort_value, OrtValue):
            raise InputError(f"the initializer {name!r} must be an OrtValue, not a {type(ort_value).__name__}")
        if name in self._initializers:
            raise InputError(f"the initializer {name!r} has been added already")
        self._initializers[name] = ort_value

    def add_external_initializers(self, names: list[str], values: list[OrtValue]) -> None:
        if len(names) != len(values):
            raise InputError(f"there are {len(names)} names for {len(values)} initializers")
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._sizes[denotation.upper()] = size

    def register_custom_ops_library(self, path: str) -> None:
        raise UnsupportedError(f"{path!r} is built for ONNX Runtime; pass the session custom_ops=[dualnet.CustomOp...]")


@dataclass(slots=True)
class RunOptions:
    """Only `terminate` takes effect."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise InputError(f"the options have no entry {key!r}")
    return entries[key]


def check_terminate(run_options: RunOptions) -> None:
    if run_options.terminate:
        raise DualnetError("the run was ended, because RunOptions.terminate is set")


def network_options(given: SessionOptions) -> dict[str, Any]:
    if not hasattr(given, "intra_op_num_threads"):
        raise InputError(f"sess_options must be a SessionOptions, not {given!r}")
    if not isinstance(given, SessionOptions):
        warnings.warn(
            "ONNX Runtime's own SessionOptions do not show the initializers and sizes that were added to them, so any "
            "such are ignored. Call dualnet.session.install() before anything imports onnxruntime",
            DualnetWarning,
            stacklevel=3,
        )
    own = given if isinstance(given, SessionOptions) else SessionOptions()
    if given.optimized_model_filepath:
        raise UnsupportedError("SessionOptions.optimized_model_filepath is not supported; see session.network.explain")
    return {
        "threads": given.intra_op_num_threads if given.intra_op_num_threads > 0 else None,
        "optimize": int(given.graph_optimization_level) != 0,
        "initializers": {name: np.asarray(value) for name, value in own._initializers.items()},
        "sizes": dict(own._sizes),
        "seed": process.seed,
    }

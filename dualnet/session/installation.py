"""Puts dualnet in ONNX Runtime's place, in this process's modules and in its list of installed packages."""

from __future__ import annotations

import importlib.metadata
import os
import sys
import warnings
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from dualnet import errors
from dualnet.session.descriptions import TypeHelper
from dualnet.session.process import INTERFACE_VERSION
from dualnet.support.locks import importing

_NAME = "onnxruntime"
_ERRORS = {
    "EPFail": errors.BackendError,
    "EngineError": errors.BackendError,
    "Fail": errors.DualnetError,
    "InvalidArgument": errors.InputError,
    "InvalidGraph": errors.ModelError,
    "InvalidProtobuf": errors.ModelError,
    "NoSuchFile": errors.InputError,
    "NotImplemented": errors.UnsupportedError,
    "RuntimeException": errors.DualnetError,
}


def install() -> None:
    """From now on, `import onnxruntime` gives dualnet, whether or not ONNX Runtime is installed."""
    with importing:
        if _Distribution in sys.meta_path:
            return
        if sys.modules.get(_NAME) is not None:
            warnings.warn(
                "ONNX Runtime was imported before install(), so the modules that imported it go on using it",
                errors.DualnetWarning,
                stacklevel=2,
            )
        for name in [name for name in sys.modules if name.partition(".")[0] == _NAME]:
            del sys.modules[name]
        session = sys.modules[__package__]
        names = {name: getattr(session, name) for name in (*session.__all__, "__version__")}
        _add_module(_NAME, {**names, "is_dualnet": True})
        _add_module(f"{_NAME}.capi", {})
        _add_module(f"{_NAME}.capi.onnxruntime_inference_collection", names)
        _add_module(f"{_NAME}.capi.onnxruntime_pybind11_state", names | _ERRORS)
        _add_module(f"{_NAME}.capi._pybind_state", names | _ERRORS)
        _add_module(f"{_NAME}.transformers", {})
        _add_module(f"{_NAME}.transformers.io_binding_helper", {"TypeHelper": TypeHelper})
        sys.meta_path.insert(0, _Distribution)


def _add_module(name: str, members: dict[str, Any]) -> None:
    """Its path is empty, so that no part of an installed ONNX Runtime is found beneath it."""
    module = sys.modules[name] = ModuleType(name, "dualnet, in ONNX Runtime's place")
    vars(module).update(members, __spec__=ModuleSpec(name, None, is_package=True), __path__=[])
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)


class _Distribution(importlib.metadata.Distribution):
    """Libraries ask for the package's metadata to learn whether they may import it. The class is its own finder."""

    @staticmethod
    def find_spec(*_: Any) -> None:
        return None

    @classmethod
    def find_distributions(cls, context: Any = None) -> list[_Distribution]:
        """Only by name: a list of what is installed stays true."""
        return [cls()] if getattr(context, "name", None) == _NAME else []

    def read_text(self, filename: str) -> str | None:
        metadata = f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: {INTERFACE_VERSION}\nSummary: dualnet\n"
        return metadata if filename == "METADATA" else None

    def locate_file(self, path: str | os.PathLike[str]) -> Any:
        return Path(__file__).parent / path

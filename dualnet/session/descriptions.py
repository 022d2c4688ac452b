"""How ONNX Runtime describes a model, its inputs and outputs, and their types."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dualnet.errors import InputError
from dualnet.frontends.onnx import datatypes
from dualnet.ir.program import Port
from dualnet.support.locks import import_late

_TYPE_NAMES = {"float32": "float", "float64": "double"}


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


def tensor_type(dtype: np.dtype | None) -> str:
    return f"tensor({'undefined' if dtype is None else _TYPE_NAMES.get(dtype.name, dtype.name)})"


def describe(port: Port) -> NodeArg:
    kind = f"seq({tensor_type(port.dtype)})" if port.sequence else tensor_type(port.dtype)
    shape = [] if port.sequence else list(port.shape or ())
    return NodeArg(port.name, f"optional({kind})" if port.optional and not port.has_default else kind, shape)


def element_dtype(element_type: Any) -> np.dtype:
    """From a NumPy type, or ONNX's number for one."""
    if isinstance(element_type, int):
        return datatypes.native(element_type)
    for dtype in datatypes.CODES:
        if element_type is not None and dtype == element_type:
            return dtype
    raise InputError(f"an element type is a NumPy type of real numbers or ONNX's number for one, not {element_type!r}")


class TypeHelper:
    """The part of `onnxruntime.transformers.io_binding_helper` with which libraries bind tensors."""

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        for dtype in datatypes.CODES:
            if tensor_type(dtype) == ort_type:
                return dtype.type
        raise InputError(f"{ort_type!r} has no NumPy type")

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return getattr(import_late("torch"), np.dtype(TypeHelper.ort_type_to_numpy_type(ort_type)).name)

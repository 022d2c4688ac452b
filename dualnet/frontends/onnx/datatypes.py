"""ONNX's element types, and the types of a graph's inputs and outputs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dualnet.errors import UnsupportedError
from dualnet.frontends.onnx import proto
from dualnet.ir.program import Port

_NATIVE_NAMES = {1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool"}
_NATIVE_NAMES |= {10: "float16", 11: "float64", 12: "uint32", 13: "uint64"}
NATIVE = {code: np.dtype(name) for code, name in _NATIVE_NAMES.items()}
CODES = {dtype: code for code, dtype in NATIVE.items()}


class Narrow(NamedTuple):
    """A type that models store weights in. It is held as a wider one, and only quantisation and casts may read it."""

    name: str
    bits: int
    held_as: np.dtype


NARROW = {
    code: Narrow(name, bits, np.dtype(held_as))
    for code, name, bits, held_as in (
        (16, "bfloat16", 16, "float32"),
        (17, "float8_e4m3fn", 8, "float32"),
        (18, "float8_e4m3fnuz", 8, "float32"),
        (19, "float8_e5m2", 8, "float32"),
        (20, "float8_e5m2fnuz", 8, "float32"),
        (21, "uint4", 4, "uint8"),
        (22, "int4", 4, "int8"),
        (23, "float4_e2m1fn", 4, "float32"),
        (24, "float8_e8m0fnu", 8, "float32"),
        (25, "uint2", 2, "uint8"),
        (26, "int2", 2, "int8"),
    )
}
_OTHER_NAMES = {0: "undefined", 8: "string", 14: "complex64", 15: "complex128", 27: "float6_e2m3", 28: "float6_e3m2"}


def name_of(code: int) -> str:
    return NARROW[code].name if code in NARROW else (_NATIVE_NAMES | _OTHER_NAMES).get(code, f"number {code}")


def unsupported(code: int) -> UnsupportedError:
    return UnsupportedError(f"the type {name_of(code)}")


def native(code: int) -> np.dtype:
    if code not in NATIVE:
        raise unsupported(code)
    return NATIVE[code]


def port(info: proto.ValueInfo) -> Port:
    kind, optional, sequence = info.type, False, False
    if kind and kind.optional:
        kind, optional = kind.optional.element, True
    if kind and kind.sequence:
        kind, sequence = kind.sequence.element, True
    if kind and (kind.map or kind.opaque or kind.sparse or kind.sequence or kind.optional):
        raise UnsupportedError("a map, a sparse tensor, an opaque value or a nested sequence as an input or output")
    tensor = (kind and kind.tensor) or proto.TensorType()
    dtype = native(tensor.data_type) if tensor.data_type else None
    return Port(info.name, dtype, shape_of(tensor), optional=optional, sequence=sequence)


def shape_of(tensor: proto.TensorType) -> tuple[int | str | None, ...] | None:
    return None if tensor.shape is None else tuple(map(_size, tensor.shape.dims))


def _size(dimension: proto.Dimension) -> int | str | None:
    if dimension.size is not None and dimension.size >= 0:  # some exporters write -1 for a free size
        return dimension.size
    return dimension.symbol if dimension.symbol not in ("", "?") else None

"""The shapes of a model's outputs for all inputs, from the onnx package. Our own shape rules answer for one range."""

# ruff: noqa: RUF009 (`one` and `many` return dataclass fields)

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from dualnet.frontends.onnx import datatypes, proto, wire
from dualnet.frontends.onnx.wire import Kind, Span, many, one
from dualnet.frontends.source import Source
from dualnet.ir.program import Port
from dualnet.options import Options
from dualnet.support.locks import importing

_MOST_VALUES_READ = 1024
"""A larger initializer decides no shape, so it stays in the file."""
_DEPTH = 8


@dataclass(eq=False)
class _Graph:
    nodes: list[Span] = many(1, Kind.SPAN)
    initializers: list[Span] = many(5, Kind.SPAN)
    inner_types: list[Span] = many(13, Kind.SPAN)


@dataclass(eq=False)
class _Model:
    graph: _Graph = one(7, lambda: _Graph)
    opsets: list[Span] = many(8, Kind.SPAN)
    functions: list[Span] = many(25, Kind.SPAN)


def completed(
    source: Source, options: Options, inputs: Mapping[str, Port], outputs: Mapping[str, Port]
) -> dict[str, Port]:
    """The outputs, with whatever can be inferred of the types and sizes that the file leaves open."""
    symbols = {size for port in inputs.values() for size in port.shape or () if isinstance(size, str)}
    if all(_is_complete(port, symbols) for port in outputs.values()):
        return dict(outputs)
    with importing:
        import onnx

    try:
        graph = onnx.shape_inference.infer_shapes(_skeleton(onnx, source, options, inputs), data_prop=True).graph
    except onnx.shape_inference.InferenceError:  # it refuses some files that we run, such as ones out of order
        return dict(outputs)
    found = {info.name: info for info in (*graph.input, *graph.value_info) if info.name in outputs}
    return {
        name: _merged(port, found[name].type.tensor_type, symbols) if name in found else port
        for name, port in outputs.items()
    }


def _is_complete(port: Port, symbols: set[str]) -> bool:
    sizes_known = port.shape is not None and all(isinstance(size, int) or size in symbols for size in port.shape)
    return port.sequence or (port.dtype is not None and sizes_known)


def _skeleton(onnx: Any, source: Source, options: Options, inputs: Mapping[str, Port]) -> Any:
    """The model with its weights as inputs, and no declared outputs that the inference could disagree with."""

    def content(span: Span) -> bytes:
        return source.read(span.start, span.stop).tobytes()

    def declare(name: str, code: int, shape: Any) -> None:
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, shape))

    spans, model = wire.decode(_Model, source, _DEPTH), onnx.ModelProto(ir_version=onnx.IR_VERSION)
    model.opset_import.extend(onnx.OperatorSetIdProto.FromString(content(span)) for span in spans.opsets)
    model.functions.extend(onnx.FunctionProto.FromString(content(span)) for span in spans.functions)
    for span in spans.graph.nodes:
        node = onnx.NodeProto.FromString(content(span))
        if not any(name in options.initializers for name in node.output):
            model.graph.node.append(node)
    model.graph.value_info.extend(onnx.ValueInfoProto.FromString(content(span)) for span in spans.graph.inner_types)
    for port in inputs.values():
        if port.dtype is not None and not port.sequence:
            declare(port.name, datatypes.CODES[port.dtype], port.shape)
    for span in spans.graph.initializers:
        tensor = wire.decode_part(proto.Tensor, span, _DEPTH)
        if tensor.name in inputs:
            continue
        if tensor.name in options.initializers or tensor.is_external or math.prod(tensor.dims) > _MOST_VALUES_READ:
            declare(tensor.name, tensor.data_type, tensor.dims)
        else:
            model.graph.initializer.append(onnx.TensorProto.FromString(content(span)))
    return model


def _merged(port: Port, inferred: Any, symbols: set[str]) -> Port:
    """A number beats the file's symbol, which beats an inferred one."""
    dtype = datatypes.NATIVE.get(inferred.elem_type) if port.dtype is None else port.dtype
    sizes = [
        size.dim_value if size.HasField("dim_value") else size.dim_param if size.dim_param in symbols else None
        for size in inferred.shape.dim
    ]
    declared = [None] * len(sizes) if port.shape is None else port.shape
    if not inferred.HasField("shape") or len(declared) != len(sizes):
        return replace(port, dtype=dtype)
    shape = tuple(
        new if old is None or (isinstance(old, str) and isinstance(new, int)) else old
        for old, new in zip(declared, sizes, strict=True)
    )
    return replace(port, dtype=dtype, shape=shape)

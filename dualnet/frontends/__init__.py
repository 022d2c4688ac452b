"""Readers that turn a model into a `Program`. The quirks of each format end here. They may use `ops` and `ir`."""

from __future__ import annotations

import copy
import os
from pathlib import Path
from typing import Any

from dualnet.errors import InputError
from dualnet.frontends.source import Source, is_tflite, open_source
from dualnet.frontends.summary import Summary
from dualnet.ir.program import Program
from dualnet.options import Options
from dualnet.support.locks import import_late, importing


def open_model(model: Any) -> Any:
    """The model in a form that later changes to the user's file or object do not reach."""
    if isinstance(model, str | os.PathLike):
        return open_source(Path(model))
    if isinstance(model, bytes | bytearray | memoryview):
        return Source(bytes(model))
    if type(model).__name__ == "ModelProto":
        return Source(_serialize(model))
    return copy.copy(model) if type(model).__name__ == "Topology" else model


def read_model(model: Any, options: Options) -> Program:
    model = open_model(model)
    if isinstance(model, Program):
        return model
    if isinstance(model, Source):
        return _read_source(model, options)
    _refuse_signature(options)
    _refuse_overrides(options)
    with importing:
        from dualnet.frontends import topology

    if isinstance(model, topology.Topology):
        return topology.to_program(model, options)
    raise InputError(f"a model is a path, bytes, an onnx.ModelProto or a Topology, not a {type(model).__name__}")


def summarize(source: Source, options: Options) -> Summary:
    if is_tflite(source):
        return import_late("dualnet.frontends.tflite.summary").summarize(source.whole(), options)
    _refuse_signature(options)
    return import_late("dualnet.frontends.onnx").summarize(source, options)


def _refuse_signature(options: Options) -> None:
    if options.signature is not None:
        raise InputError("only TFLite models have signatures; to choose among a model's results, pass outputs=")


def _refuse_overrides(options: Options) -> None:
    if options.initializers or options.sizes:
        raise InputError("only ONNX models take the options initializers and sizes")


def _serialize(model: Any) -> bytes:
    with importing:
        from google.protobuf.message import EncodeError  # type: ignore[import-untyped]

    try:
        return model.SerializeToString()
    except (EncodeError, ValueError) as error:
        raise InputError(f"the ModelProto cannot be encoded ({error}). Above 2 GB, save it and pass the path") from None


def _read_source(source: Source, options: Options) -> Program:
    if is_tflite(source):
        _refuse_overrides(options)
        with importing:
            from dualnet.frontends import tflite

        return tflite.read(source.whole(), options)
    _refuse_signature(options)
    with importing:
        from dualnet.frontends import onnx

    return onnx.read(source, options)

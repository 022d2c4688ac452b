"""Readers that turn a model into a `Program`. The quirks of each format end here."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from dualnet.errors import InputError
from dualnet.options import Options
from dualnet.program import Program


def read_model(model: Any, options: Options) -> Program:
    if isinstance(model, Program):
        return model
    if isinstance(model, str | os.PathLike):
        return _read_bytes(Path(model).read_bytes(), Path(model), options)
    if isinstance(model, bytes | bytearray | memoryview):
        return _read_bytes(bytes(model), None, options)
    if type(model).__name__ == "ModelProto":
        from dualnet.frontends import onnx

        return onnx.read(model, None, options)
    from dualnet import topology

    if isinstance(model, topology.Topology):
        return topology.to_program(model, options)
    raise InputError(f"cannot read a model from a {type(model).__name__}")


def _read_bytes(content: bytes, path: Path | None, options: Options) -> Program:
    if content[4:8] == b"TFL3":
        from dualnet.frontends import tflite

        return tflite.read(content, options)
    from dualnet.frontends import onnx

    return onnx.read(content, path, options)

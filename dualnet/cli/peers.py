"""Other engines, for `dualnet bench` to time. Each raises `ImportError` if absent, and is None for a foreign format."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dualnet.frontends.source import is_tflite, open_source

Run = Callable[[], dict[str, Any]]


def _is_tflite(path: str) -> bool:
    return is_tflite(open_source(Path(path)))


def _onnxruntime(path: str, feeds: Mapping[str, Any], threads: int) -> Run | None:
    if _is_tflite(path):
        return None
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda: dict(zip(names, session.run(None, feeds), strict=True))


def _litert(path: str, feeds: Mapping[str, Any], threads: int) -> Run | None:
    if not _is_tflite(path):
        return None
    from ai_edge_litert.interpreter import Interpreter

    engine = Interpreter(path, num_threads=threads)
    inputs = {port["index"]: feeds[port["name"]] for port in engine.get_input_details()}
    for index, array in inputs.items():
        engine.resize_tensor_input(index, array.shape)
    engine.allocate_tensors()
    outputs = {port["name"]: port["index"] for port in engine.get_output_details()}

    def run() -> dict[str, Any]:
        for index, array in inputs.items():
            engine.set_tensor(index, array)
        engine.invoke()
        return {name: engine.get_tensor(index) for name, index in outputs.items()}

    return run


def _openvino(path: str, feeds: Mapping[str, Any], threads: int) -> Run | None:
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # so it cannot be imported
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(array.shape) for name, array in feeds.items()})
    options = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(model, "CPU", options).create_infer_request()
    return lambda: {name: array for port, array in request.infer(feeds).items() for name in port.names}


PEERS = {"ONNX Runtime": _onnxruntime, "LiteRT": _litert, "OpenVINO": _openvino}

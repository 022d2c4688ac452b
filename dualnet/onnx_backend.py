"""The `onnx.backend` interface. Device "CPU" is the CPU backend, and "CUDA" is any GPU, through OpenCL."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, defs, helper
from onnx.backend import base

from dualnet.errors import InputError, UnsupportedError
from dualnet.frontends import read_model
from dualnet.options import Options
from dualnet.session import InferenceSession, get_device

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class PreparedModel(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` are a dict, a list in the model's order, or one array. The results also answer to their names."""
        if kwargs:
            raise InputError(f"run takes no options, but got {', '.join(kwargs)}; pass them to prepare")
        if not isinstance(inputs, Mapping):
            names = [port.name for port in self.session.get_inputs()]
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(given) > len(names):
                raise InputError(f"the model takes {len(names)} inputs, but got {len(given)}")
            inputs = dict(zip(names, given, strict=False))
        results = self.session.network.run(inputs)
        return base.namedtupledict("Outputs", list(results))(*results.values())


class Backend(base.Backend):
    """Keywords are the options of `dualnet.load`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device == "CPU" or (device.partition(":")[0] == "CUDA" and get_device() == "GPU")

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            read_model(model, Options.parse(kwargs))
        except UnsupportedError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        if not cls.supports_device(device):
            raise InputError(f"there is no device {device!r} here; the choices are 'CPU' and, with a GPU, 'CUDA'")
        kind, _, number = device.partition(":")
        provider = (f"{kind}ExecutionProvider", {"device_id": number or 0})
        return PreparedModel(InferenceSession(model, providers=[provider], **kwargs))

    @classmethod
    def run_model(cls, model: ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls, node: NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """`opset_version=` chooses the opset, by default the newest. The results' types need no `outputs_info`."""
        opset = kwargs.pop("opset_version", defs.onnx_opset_version())
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping):
            if len(inputs) != len(names):
                raise InputError(f"the node takes {len(names)} inputs, but got {len(inputs)}")
            inputs = dict(zip(names, map(np.asarray, inputs), strict=True))
        untyped = helper.make_empty_tensor_value_info
        graph = helper.make_graph([node], "node", [*map(untyped, inputs)], [*map(untyped, filter(None, node.output))])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
        return cls.run_model(model, inputs, device, **kwargs)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device

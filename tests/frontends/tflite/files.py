"""Writes small TFLite files with LiteRT's own schema classes, and runs them there and here."""

from dataclasses import dataclass, field

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from flatbuffers import flexbuffers

import dualnet as dn
from graphs import assert_close, random

SAME, VALID = 0, 1
RELU, RELU_N1_TO_1, RELU6, TANH = 1, 2, 3, 4


@dataclass
class Tensor:
    """An operand. It is fed `fed`, or holds `data`, or is computed."""

    type: str = "float32"
    shape: tuple = ()
    fed: np.ndarray | None = None
    data: bytes | None = None
    scale: object = None
    zero: object = 0
    axis: int = 0
    fields: dict = field(default_factory=dict)
    """Anything else of the schema's tensor, such as `name` or `shapeSignature`."""


def fed(content, scale=None, zero=0, **fields):
    """An input: an array, or the shape of random floats."""
    array = random(content) if isinstance(content, tuple) else np.asarray(content)
    return Tensor(array.dtype.name, array.shape, fed=array, scale=scale, zero=zero, fields=fields)


def constant(array, scale=None, zero=0, axis=0, **fields):
    """Python's own numbers become int32 or float32."""
    if not isinstance(array, np.ndarray | np.generic):
        array = np.asarray(array)
        array = array.astype({"i": np.int32, "f": np.float32, "b": bool}[array.dtype.kind])
    return Tensor(array.dtype.name, array.shape, data=array.tobytes(), scale=scale, zero=zero, axis=axis, fields=fields)


def result(type="float32", scale=None, zero=0, shape=(), **fields):
    return Tensor(type, shape, scale=scale, zero=zero, fields=fields)


def options(name, /, **values):
    return table(name + "Options", **values)


def table(name, /, **values):
    made = getattr(schema, name + "T")()
    for key, value in values.items():
        assert hasattr(made, key), key
        setattr(made, key, value)
    return made


class Graph:
    def __init__(self, file):
        self._file, self._indices, self.feeds = file, {}, {}
        self.index = len(file.model.subgraphs)
        self.table = table("SubGraph", tensors=[], inputs=[], outputs=[], operators=[])
        file.model.subgraphs.append(self.table)

    def add(self, tensor):
        """The index of a tensor, which joins the graph if it is new."""
        if tensor is None:
            return -1
        tensor = tensor if isinstance(tensor, Tensor) else constant(tensor)
        if id(tensor) not in self._indices:
            index, buffers = len(self.table.tensors), self._file.model.buffers
            fields = {"name": f"t{self.index}_{index}", "shape": list(tensor.shape), "buffer": len(buffers)}
            entry = table("Tensor", type=getattr(schema.TensorType, tensor.type.upper()), **fields | tensor.fields)
            buffers.append(table("Buffer", data=np.frombuffer(tensor.data, np.uint8) if tensor.data else None))
            if tensor.scale is not None:
                scale, zero = np.broadcast_arrays(np.atleast_1d(tensor.scale), tensor.zero)
                entry.quantization = table(
                    "QuantizationParameters", scale=list(scale), zeroPoint=list(zero), quantizedDimension=tensor.axis
                )
            self.table.tensors.append(entry)
            self._indices[id(tensor)] = index, tensor
            if tensor.fed is not None:
                self.table.inputs.append(index)
                self.feeds[entry.name] = tensor.fed
        return self._indices[id(tensor)][0]

    def op(self, kind, inputs, settings=None, out="float32", version=1):
        """`settings` is an options table, or a custom op's dict or bytes. `out` is a type, a tensor or a list."""
        outputs = [result(x) if isinstance(x, str) else x for x in (out if isinstance(out, list) else [out])]
        codes, code = self._file.model.operatorCodes, getattr(schema.BuiltinOperator, kind, None)
        operator = table(
            "Operator", opcodeIndex=len(codes), inputs=list(map(self.add, inputs)), outputs=list(map(self.add, outputs))
        )
        custom, code = (kind, schema.BuiltinOperator.CUSTOM) if code is None else (None, code)
        codes.append(
            table(
                "OperatorCode",
                builtinCode=code,
                deprecatedBuiltinCode=min(code, 127),
                customCode=custom,
                version=version,
            )
        )
        name = type(settings).__name__[:-1]
        if isinstance(settings, dict | bytes):
            operator.customOptions = list(flexbuffers.Dumps(settings) if isinstance(settings, dict) else settings)
        elif hasattr(schema.BuiltinOptions, name):
            operator.builtinOptionsType, operator.builtinOptions = getattr(schema.BuiltinOptions, name), settings
        elif settings is not None:
            operator.builtinOptions2Type, operator.builtinOptions2 = getattr(schema.BuiltinOptions2, name), settings
        self.table.operators.append(operator)
        return outputs if isinstance(out, list) else outputs[0]

    def takes(self, *tensors):
        self.table.inputs = list(map(self.add, tensors))
        return tensors

    def gives(self, *tensors):
        self.table.outputs = list(map(self.add, tensors))
        return self._file


class File:
    def __init__(self):
        self.model = table(
            "Model", version=3, subgraphs=[], operatorCodes=[], buffers=[table("Buffer")], signatureDefs=[]
        )
        self.main = Graph(self)

    @property
    def feeds(self):
        return self.main.feeds

    def content(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())


def single(kind, inputs, settings=None, out="float32", version=1):
    """A file of one operator."""
    graph = File().main
    outputs = graph.op(kind, inputs, settings, out, version)
    return graph.gives(*(outputs if isinstance(outputs, list) else [outputs]))


def litert(file, feeds=None, delegate=False):
    """By default with LiteRT's own kernels: its delegate relies on the declared shapes, which these files omit."""
    resolver = OpResolverType.AUTO if delegate else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    engine = Interpreter(model_content=file.content(), experimental_op_resolver_type=resolver)
    feeds, inputs = feeds or file.feeds, {x["name"]: x["index"] for x in engine.get_input_details()}
    for name, index in inputs.items():
        engine.resize_tensor_input(index, feeds[name].shape)
    engine.allocate_tensors()
    for name, index in inputs.items():
        engine.set_tensor(index, feeds[name])
    engine.invoke()
    return {x["name"]: engine.get_tensor(x["index"]) for x in engine.get_output_details()}


def load(file, backend="reference", **settings):
    return dn.load(file.content(), backend=backend, **{"crosscheck": "off", **settings})


def run(file, backend="reference", **settings):
    """The outputs, in a list."""
    with load(file, backend, **settings) as net:
        return list(net.run(file.feeds).values())


def assert_matches(got, want, steps=0, tolerance=1e-5):
    """Integers may be `steps` apart. LiteRT keeps its state to itself."""
    assert [name for name in got if not name.endswith(":next")] == list(want)
    for name, expected in want.items():
        expected = np.asarray(expected)
        if steps:
            assert (got[name].shape, got[name].dtype) == (expected.shape, expected.dtype)
            assert np.abs(got[name].astype(int) - expected).max() <= steps
        else:
            assert_close(got[name], expected, tolerance)


def check(file, backend="reference", delegate=False, **slack):
    with load(file, backend) as net:
        assert_matches(net.run(file.feeds), litert(file, delegate=delegate), **slack)

"""Builds small ONNX models, and compares dualnet's results for them with ONNX Runtime's."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import dualnet as dn
from graphs import assert_close


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def node(op, inputs, outputs="y", **attributes):
    """Names are separated by commas. An op of another domain is written `domain.Op`."""
    domain, _, op = op.rpartition(".")
    return helper.make_node(op, inputs.split(",") if inputs else [], outputs.split(","), domain=domain, **attributes)


def declare(name, like=None, shape=None):
    """An input or output of the type of the array `like`, and of any shape unless one is given."""
    if like is None:
        return helper.make_empty_tensor_value_info(name)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.asarray(like).dtype), shape)


def graph(nodes, inputs, outputs="y", constants=None):
    """`inputs` maps names to example arrays. A constant is an array or a TensorProto."""
    tensors = [
        data if isinstance(data, onnx.TensorProto) else numpy_helper.from_array(np.asarray(data), name)
        for name, data in (constants or {}).items()
    ]
    outputs = [declare(name) for name in outputs.split(",")] if isinstance(outputs, str) else outputs
    return helper.make_graph(nodes, "test", [declare(*item) for item in inputs.items()], outputs, tensors)


def model(nodes, inputs, outputs="y", constants=None, opset=21, functions=()):
    domains = {item.domain for item in (*nodes, *functions)} - {""}
    opsets = [helper.make_opsetid("", opset), *(helper.make_opsetid(domain, 1) for domain in sorted(domains))]
    body = graph(nodes, inputs, outputs, constants)
    return helper.make_model(body, opset_imports=opsets, ir_version=10, functions=functions)


def single(op, *arrays, fed=1, outputs=1, opset=21, **attributes):
    """A model of one node, and its feeds. The first `fed` arrays are fed, the rest are constants; None is absent."""
    names = ["" if array is None else f"x{index}" for index, array in enumerate(arrays)]
    feeds, constants = (
        {name: np.asarray(array) for name, array in zip(names[part], arrays[part], strict=True) if name}
        for part in (slice(fed), slice(fed, None))
    )
    results = ",".join(f"y{index}" for index in range(outputs))
    return model([node(op, ",".join(names), results, **attributes)], feeds, results, constants, opset), feeds


def load(proto, backend="reference", **options):
    return dn.load(proto, backend=backend, crosscheck="off", **options)


def run(proto, feeds, backend="reference", **options):
    with load(proto, backend, **options) as net:
        return list(net.run(feeds).values())


def peer(proto, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feeds)


def assert_all_close(results, expected, tolerance=1e-5):
    assert len(results) == len(expected)
    for got, want in zip(results, expected, strict=True):
        if isinstance(want, list):
            assert_all_close(got, want, tolerance)
        else:
            assert_close(got, np.asarray(want), tolerance)


def agree(proto, feeds, backend="reference", **options):
    assert_all_close(run(proto, feeds, backend, **options), peer(proto, feeds))


def sweep(count, **choices):
    """`count` combinations of the choices, the same ones on every run."""
    rng = np.random.default_rng(0)
    return [{name: options[rng.integers(len(options))] for name, options in choices.items()} for _ in range(count)]


def describe(case):
    return "-".join(map(str, case.values())).replace(" ", "")

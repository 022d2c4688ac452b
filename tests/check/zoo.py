"""One small ONNX model with a step for each family of kernels, in which to plant faults."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from check.doubles import normal


def zoo():
    nodes, constants, last = [], [], "x"

    def add(name, kind, *operands, first=None, **attributes):
        nonlocal last
        inputs = [first or last]
        for index, operand in enumerate(operands):
            if not isinstance(operand, str):
                constants.append(numpy_helper.from_array(np.asarray(operand), f"{name}.{index}"))
            inputs.append(operand if isinstance(operand, str) else constants[-1].name)
        nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        last = name

    def conv(name, features, depth, size, **attributes):
        weights = normal(features, depth, size, size) / np.float32(size * depth**0.5)
        add(name, "Conv", weights, normal(features), pads=[size // 2] * 4, **attributes)

    conv("stem", 16, 4, 3)
    add("stem_relu", "Relu")
    conv("conv", 24, 16, 3)
    add("conv_relu", "Relu")
    conv("pointwise", 40, 24, 1)
    conv("depthwise", 40, 1, 3, group=40)
    add("max_pool", "MaxPool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    add("mean_pool", "AveragePool", kernel_shape=[3, 3], pads=[1] * 4)
    add("resize", "Resize", "", np.array([1, 1, 1.5, 1.5], np.float32), mode="linear")
    add("pad", "Pad", np.array([0, 0, 1, 2, 0, 0, 2, 1]), np.float32(0.5))
    add("tanh", "Tanh")
    add("mean", "ReduceMean", np.array([2, 3]), keepdims=0)
    add("dense", "Gemm", normal(40, 37), normal(37))
    add("norm", "LayerNormalization", normal(37), normal(37, seed=1))
    add("softmax", "Softmax")
    add("gather", "Gather", "picks", axis=1)
    add("argmax", "ArgMax", first="softmax", axis=1)
    feeds = {"x": normal(1, 4, 14, 14), "picks": np.array([5, 0, 36, -2, 11])}
    inputs = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feeds.items()
    ]
    kinds = {"gather": TensorProto.FLOAT, "argmax": TensorProto.INT64}
    outputs = [helper.make_tensor_value_info(name, kind, None) for name, kind in kinds.items()]
    graph = helper.make_graph(nodes, "zoo", inputs, outputs, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8), feeds

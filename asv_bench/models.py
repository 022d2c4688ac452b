"""ONNX models with seeded weights, in the shapes of well-known networks."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

TO_CHANNELS_FIRST, TO_CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)


class Model(NamedTuple):
    content: bytes
    feeds: dict[str, np.ndarray]


class Graph:
    """Each method adds nodes, and returns the name of their result. The input is "x"."""

    def __init__(self, *shape: int) -> None:
        self._rng, self._nodes, self._weights = np.random.default_rng(0), list[Any](), list[Any]()
        self._input = self.random(*shape)

    def random(self, *shape: int, deviation: float = 1.0) -> np.ndarray:
        return (self._rng.random(shape, np.float32) - 0.5) * (deviation * math.sqrt(12))

    def node(self, kind: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        names = [item if isinstance(item, str) else self._constant(item) for item in inputs]
        name = f"{kind}{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, names, [name], name, **attributes))
        return name

    def _constant(self, array: np.ndarray) -> str:
        self._weights.append(numpy_helper.from_array(array, f"w{len(self._weights)}"))
        return self._weights[-1].name

    def conv(self, x: str, depth: int, features: int, size: int, stride: int = 1, groups: int = 1) -> str:
        weights = self.random(features, depth // groups, size, size, deviation=(depth // groups) ** -0.5 / size)
        return self.node(
            "Conv", x, weights, self.random(features), pads=[size // 2] * 4, strides=[stride] * 2, group=groups
        )

    def linear(self, x: str, depth: int, features: int) -> str:
        product = self.node("MatMul", x, self.random(depth, features, deviation=depth**-0.5))
        return self.node("Add", product, self.random(features))

    def in_blocks(self, x: str, depth: int, features: int, bits: int, accuracy_level: int, dtype: Any) -> str:
        """A product with weights of so many bits, in blocks of 32."""
        codes = self._rng.integers(0, 256, (features, depth // 32, 4 * bits), np.uint8)
        scales = self.random(features, depth // 32, deviation=math.sqrt(12 / depth) / 2**bits).astype(dtype)
        sizes = {"K": depth, "N": features, "bits": bits, "block_size": 32, "accuracy_level": accuracy_level}
        return self.node("MatMulNBits", x, codes, scales, domain="com.microsoft", **sizes)

    def relu6(self, x: str) -> str:
        return self.node("Clip", x, np.array(0, np.float32), np.array(6, np.float32))

    def layer_norm(self, x: str, width: int) -> str:
        return self.node("LayerNormalization", x, self.random(width), self.random(width))

    def attention(self, queries: str, keys: str, values: str, depth: int) -> str:
        """All three are (batch, heads, length, depth)."""
        scores = self.node("MatMul", queries, self.node("Transpose", keys, perm=(0, 1, 3, 2)))
        weights = self.node("Softmax", self.node("Mul", scores, np.array(depth**-0.5, np.float32)))
        return self.node("MatMul", weights, values)

    def classifier(self, x: str, depth: int) -> str:
        return self.linear(self.node("Flatten", self.node("GlobalAveragePool", x)), depth, 1000)

    def finish(self, output: str, free_axis: int | None = None) -> Model:
        shape = ["n" if axis == free_axis else size for axis, size in enumerate(self._input.shape)]
        ends = (
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, s)] for name, s in (("x", shape), (output, None))
        )
        graph = helper.make_graph(self._nodes, "benchmark", *ends, self._weights)
        domains = {node.domain: 1 for node in self._nodes} | {"": 20}
        opsets = [helper.make_opsetid(*pair) for pair in domains.items()]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
        return Model(model.SerializeToString(), {"x": self._input})


class QuantisedGraph(Graph):
    """In QDQ form: uint8 activations between the layers, and int8 weights with a scale for each feature."""

    _GRID = np.array(1 / 32, np.float32), np.array(128, np.uint8)

    def rounded(self, x: str) -> str:
        return super().node("DequantizeLinear", super().node("QuantizeLinear", x, *self._GRID), *self._GRID)

    def node(self, kind: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        first, *others = (self.rounded("x") if isinstance(x, str) and x == "x" else x for x in inputs)
        if kind in ("Conv", "MatMul"):
            axis, weights = int(kind == "MatMul"), np.asarray(others[0])
            scales = np.abs(weights).max(tuple(set(range(weights.ndim)) - {axis}), keepdims=True) / 127
            codes = np.rint(weights / scales).astype(np.int8)
            others[0] = super().node("DequantizeLinear", codes, scales.ravel(), axis=axis)
        return self.rounded(super().node(kind, first, *others, **attributes))


def resnet18(kind: type[Graph] = Graph) -> Model:
    g = kind(1, 3, 224, 224)
    x, depth = g.node("Relu", g.conv("x", 3, 64, 7, 2)), 64
    x = g.node("MaxPool", x, kernel_shape=(3, 3), strides=(2, 2), pads=[1] * 4)
    for features in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = features // depth
        y = g.conv(g.node("Relu", g.conv(x, depth, features, 3, stride)), features, features, 3)
        x, depth = g.node("Relu", g.node("Add", y, x if stride == 1 else g.conv(x, depth, features, 1, 2))), features
    return g.finish(g.classifier(x, depth))


def mobilenet_v2(kind: type[Graph] = Graph) -> Model:
    g = kind(1, 3, 224, 224)
    x, depth = g.conv(g.relu6(g.conv(g.relu6(g.conv("x", 3, 32, 3, 2)), 32, 32, 3, groups=32)), 32, 16, 1), 16
    for features, blocks, first_stride in [(24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]:
        for block in range(blocks):
            wide, stride = 6 * depth, 1 if block else first_stride
            y = g.relu6(g.conv(g.relu6(g.conv(x, depth, wide, 1)), wide, wide, 3, stride, groups=wide))
            y = g.conv(y, wide, features, 1)
            x, depth = g.node("Add", x, y) if block else y, features
    return g.finish(g.classifier(g.relu6(g.conv(x, depth, 1280, 1)), 1280))


def encoder() -> Model:
    """The six layers of MiniLM, for 128 tokens or any other number."""
    g, x, width, heads = Graph(1, 128, 384), "x", 384, 12
    for _ in range(6):
        split = (
            g.node("Reshape", g.linear(x, width, width), np.array([1, -1, heads, width // heads])) for _ in range(3)
        )
        queries, keys, values = (g.node("Transpose", part, perm=(0, 2, 1, 3)) for part in split)
        mixed = g.node("Transpose", g.attention(queries, keys, values, width // heads), perm=(0, 2, 1, 3))
        mixed = g.linear(g.node("Reshape", mixed, np.array([1, -1, width])), width, width)
        x = g.layer_norm(g.node("Add", x, mixed), width)
        y = g.linear(g.node("Gelu", g.linear(x, width, 4 * width)), 4 * width, width)
        x = g.layer_norm(g.node("Add", x, y), width)
    return g.finish(x, free_axis=1)


def small_network() -> Model:
    g = Graph(1, 3, 64, 64)
    x = g.node("MaxPool", g.node("Relu", g.conv("x", 3, 32, 3, 2)), kernel_shape=(2, 2), strides=(2, 2))
    return g.finish(g.classifier(g.node("Relu", g.conv(x, 32, 64, 1)), 64))


NETWORKS = {"resnet18": resnet18, "mobilenet_v2": mobilenet_v2, "encoder": encoder}

"""Each kernel family alone. Images come and go channels-last, so that no copy dilutes a kernel's time."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from onnx import TensorProto
from onnx.helper import np_dtype_to_tensor_dtype

import dualnet as dn

from .common import BACKENDS, OnDevice
from .models import TO_CHANNELS_FIRST, TO_CHANNELS_LAST, Graph, Model, QuantisedGraph
from .single_ops import SINGLE_OPS


def _on_image(size: int, depth: int, layer: Callable[[Graph, str], str], kind: type[Graph] = Graph) -> Model:
    g = kind(1, size, size, depth)
    return g.finish(
        g.node("Transpose", layer(g, g.node("Transpose", "x", perm=TO_CHANNELS_FIRST)), perm=TO_CHANNELS_LAST)
    )


_CONVOLUTIONS = {  # image, then depth, features, window, stride and groups
    "3x3": (56, 64, 64, 3, 1, 1),
    "3x3 strided": (56, 64, 128, 3, 2, 1),
    "1x1": (28, 256, 256, 1, 1, 1),
    "7x7 on RGB": (224, 3, 64, 7, 2, 1),
    "depthwise": (112, 96, 96, 3, 1, 96),
}


class Convolution(OnDevice):
    params, param_names = (BACKENDS, list(_CONVOLUTIONS)), ("backend", "kind")

    def prepare(self, backend: str, kind: str) -> None:
        size, *layer = _CONVOLUTIONS[kind]
        self.open(*_on_image(size, layer[0], lambda g, x: g.node("Relu", g.conv(x, *layer))), backend)

    def time_execute(self, *_: str) -> None:
        self.net.execute(self.tensors)


class IntegerConvolution(OnDevice):
    """With the quantising of its input and the dequantising of its result."""

    params, param_names = (BACKENDS, list(_CONVOLUTIONS)), ("backend", "kind")

    def prepare(self, backend: str, kind: str) -> None:
        size, *layer = _CONVOLUTIONS[kind]
        self.open(*_on_image(size, layer[0], lambda g, x: g.conv(x, *layer), QuantisedGraph), backend)

    def time_execute(self, *_: str) -> None:
        self.net.execute(self.tensors)


class DynamicProduct(OnDevice):
    """A transformer's layer, whose input is quantised in its own range."""

    params, param_names = (BACKENDS, [1, 197]), ("backend", "rows")

    def prepare(self, backend: str, rows: int) -> None:
        g = Graph(rows, 768)
        codes, scales = g.random(768, 3072, deviation=36).astype(np.int8), g.random(3072)
        self.open(*g.finish(g.node("DynamicQuantizeMatMul", "x", codes, scales, domain="com.microsoft")), backend)

    def time_execute(self, *_: str) -> None:
        self.net.execute(self.tensors)


class BinaryConvolution(OnDevice):
    """Four layers, with bits between them."""

    params, param_names = (BACKENDS, [3, 1]), ("backend", "window")

    def prepare(self, backend: str, window: int) -> None:
        def layers(g: Graph, x: str) -> str:
            one = np.array(1, np.float32)
            for _ in range(4):
                signs = g.node("Where", g.node("Greater", x, g.random(256, 1, 1)), one, np.array(-one))
                x = g.node("Conv", signs, np.copysign(one, g.random(256, 256, window, window)), pads=[window // 2] * 4)
            return x

        self.open(*_on_image(28, 256, layers), backend)

    def time_execute(self, *_: str) -> None:
        self.net.execute(self.tensors)


class FullyConnected(OnDevice):
    """One row, so reading the weights is the work."""

    param_names = ("backend", "precision", "storage")
    params = (
        BACKENDS,
        ["f32", "f32_f16", "f16"],
        ["buffer", "image_buffer", "texture_2d", "texture_3d", "texture_array"],
    )

    def prepare(self, backend: str, precision: str, storage: str) -> None:
        g = Graph(1, 2048)
        self.open(*g.finish(g.linear("x", 2048, 1024)), backend, precision=precision, storage=storage)

    def time_execute(self, *_: str) -> None:
        self.net.execute(self.tensors)


_BLOCKS = {  # bits, accuracy_level and the type of the activations
    "4 bits": (4, 0, np.float32),
    "4 bits, 8-bit activations": (4, 4, np.float32),
    "4 bits, halves": (4, 0, np.float16),
    "8 bits, 8-bit activations": (8, 4, np.float32),
}


class BlockProduct(OnDevice):
    """A decoder's feed-forward layers for one token, where reading the weights is the work, and for a prompt."""

    params, param_names = (BACKENDS, list(_BLOCKS), [1, 128]), ("backend", "kind", "rows")

    def prepare(self, backend: str, kind: str, rows: int) -> None:
        g, (bits, level, dtype) = Graph(1, rows, 1024), _BLOCKS[kind]
        x = g.node("Cast", "x", to=np_dtype_to_tensor_dtype(np.dtype(dtype)))
        for _ in range(16 if rows == 1 else 1):  # one row's weights must not fit into a cache
            x = g.in_blocks(g.in_blocks(x, 1024, 4096, bits, level, dtype), 4096, 1024, bits, level, dtype)
        self.open(*g.finish(g.node("Cast", x, to=TensorProto.FLOAT)), backend)

    def time_execute(self, *_: str) -> None:
        self.net.execute(self.tensors)


_ROWS: dict[str, tuple[tuple[int, ...], Callable[[Graph], str]]] = {
    "matrix product": ((256, 512), lambda g: g.linear("x", 512, 1024)),
    "attention": ((1, 12, 197, 64), lambda g: g.attention("x", "x", "x", 64)),
    "softmax": ((1024, 1000), lambda g: g.node("Softmax", "x")),
    "layer norm": ((1024, 768), lambda g: g.layer_norm("x", 768)),
    "gelu": ((1024, 768), lambda g: g.node("Gelu", "x")),
}


class Transformer(OnDevice):
    params, param_names = (BACKENDS, list(_ROWS)), ("backend", "kind")

    def prepare(self, backend: str, kind: str) -> None:
        shape, layer = _ROWS[kind]
        g = Graph(*shape)
        self.open(*g.finish(layer(g)), backend)

    def time_execute(self, *_: str) -> None:
        self.net.execute(self.tensors)


_IMAGES: dict[str, Callable[[Graph, str], str]] = {
    "max": lambda g, x: g.node("MaxPool", x, kernel_shape=(3, 3), strides=(2, 2), pads=[1] * 4),
    "average": lambda g, x: g.node("AveragePool", x, kernel_shape=(3, 3), pads=[1] * 4),
    "global": lambda g, x: g.node("GlobalAveragePool", x),
    "resize": lambda g, x: g.node("Resize", x, "", np.array([1, 1, 1.5, 1.5], np.float32), mode="linear"),
}


class Pooling(OnDevice):
    params, param_names = (BACKENDS, list(_IMAGES)), ("backend", "kind")

    def prepare(self, backend: str, kind: str) -> None:
        self.open(*_on_image(112, 128, _IMAGES[kind]), backend)

    def time_execute(self, *_: str) -> None:
        self.net.execute(self.tensors)


class Reorder(OnDevice):
    params, param_names = (BACKENDS, ["byxf f32", "bfyx f16"]), ("backend", "target")

    def prepare(self, backend: str, target: str) -> None:
        image, topology = Graph(1).random(1, 64, 112, 112), dn.Topology()
        layout, dtype = target.split()
        topology.reorder(topology.input("x", image.shape), dtype=dtype, format=layout)
        self.open(topology, {"x": image}, backend)

    def time_execute(self, *_: str) -> None:
        self.net.execute(self.tensors)


_LONG_TAIL = [
    *("NonMaxSuppression", "TopK", "TopK as a sort", "NonZero", "ScatterND", "ScatterElements", "GatherElements"),
    *("CumSum", "RoiAlign", "GridSample", "Resize cubic", "STFT", "Conv dilated signal", "Conv narrow groups"),
]


class LongTail(OnDevice):
    """What lies between the convolutions of detectors and speech models."""

    params, param_names = (BACKENDS, _LONG_TAIL), ("backend", "kind")

    def prepare(self, backend: str, kind: str) -> None:
        self.open(*SINGLE_OPS[kind].model(), backend)

    def time_execute(self, *_: str) -> None:
        self.net.execute(self.tensors)

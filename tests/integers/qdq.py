import numpy as np

from frontends.onnx.build import model, node
from graphs import random

F = np.float32


class Qdq:
    """Builds a model in which every op stands between DequantizeLinear and QuantizeLinear."""

    def __init__(self, dtype, *shape):
        self.dtype, self.nodes, self.constants = np.dtype(dtype), [], {}
        self.feeds = {"x": random(shape)}
        self.x = self.rounded("x", 0.02, 9)

    def __call__(self, op, *inputs, **attributes):
        names = []
        for value in inputs:
            names.append(value if isinstance(value, str) else f"c{len(self.constants)}")
            self.constants |= {} if isinstance(value, str) else {names[-1]: value}
        self.nodes.append(node(op, ",".join(names), f"t{len(self.nodes)}", **attributes))
        return self.nodes[-1].output[0]

    def rounded(self, x, scale, zero=0):
        parameters = F(scale), self.dtype.type(zero + 128 * (self.dtype == np.uint8))
        self.codes = self("QuantizeLinear", x, *parameters)
        return self("DequantizeLinear", self.codes, *parameters)

    def weights(self, *shape, axis=0):
        scales = np.linspace(0.002, 0.004, shape[axis], dtype=F)
        return self("DequantizeLinear", random(shape, np.int8), scales, axis=axis), scales

    def conv(self, x, shape, step=0.02, op="Conv", **attributes):
        weights, scales = self.weights(*shape, axis=int(op == "ConvTranspose"))
        bias = self("DequantizeLinear", random(scales.shape, np.int32) * 40, scales * F(step), axis=0)
        return self(op, x, weights, bias, **attributes)

    def proto(self, y, scale=0.05, zero=-3):
        self.rounded(y, scale, zero)
        return model(self.nodes, self.feeds, self.codes, self.constants)

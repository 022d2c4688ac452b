"""Random quantised networks in QDQ form, with either signedness, any zero points, and weights per tensor or feature.

Scales are powers of two, so float32 computes the layers without rounding. The unoptimised ONNX Runtime, which does
that, is then an exact oracle, even at ties.
"""

import math

import numpy as np

from frontends.onnx.build import model, peer, run
from integers.qdq import F, Qdq


class _Network(Qdq):
    """Each of `LAYERS` takes a tensor and its shape, and returns the same of a result that is still to be rounded."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        shape = (self.pick([1, 1, 2]), self.pick([1, 3, 8, 16, 20, 33]), *self.rng.integers(3, 12, 2).tolist())
        super().__init__(np.uint8, *shape)
        self.tensors = [self.stored("x", shape)]

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def stored(self, x, shape, odd=False):
        """After a division or a function, an `odd` scale keeps results off the ties. A second rounding ends that."""
        self.dtype = np.dtype(self.pick([self.dtype, self.dtype, np.uint8, np.int8]))
        x = self.rounded(x, 0.0171717, -9) if odd else x
        return self.rounded(
            x, self.pick([1 / 16, 1 / 32]), self.pick([-128, 0, int(self.rng.integers(-99, 99))])
        ), shape

    def parameters(self, *shape, axis=0):
        dtype, each = self.pick([np.int8, np.int8, np.uint8]), self.pick([(), (shape[axis],)])
        middle, spread = 128 * (dtype == np.uint8), self.pick([10, 30, 90])
        codes = (self.rng.normal(0, spread, shape).round().clip(-128, 127) + middle).astype(dtype)
        zeros = (middle + self.rng.integers(-9, 9, each) * self.pick([0, 0, 1])).astype(dtype)
        step = 2.0 ** -round(math.log2(spread * math.sqrt(math.prod(shape) / shape[axis])))
        return self("DequantizeLinear", codes, F(step * 2.0 ** self.rng.integers(0, 2, each)), zeros, axis=axis)

    def bias(self, count):
        return self("DequantizeLinear", self.rng.integers(-999, 999, count, np.int32), F(2.0 ** -self.pick([10, 12])))

    def window(self, image, dilations):
        size, strides, pads = (self.rng.integers(*bounds).tolist() for bounds in ((1, 4, 2), (1, 3, 2), (0, 2, 4)))
        size = [min(taps, (extent - 1) // gap + 1) for taps, extent, gap in zip(size, image, dilations, strict=True)]
        pads = [min(pad, taps - 1) for pad, taps in zip(pads, size * 2, strict=True)]
        room = np.add(image, pads[:2]) + pads[2:] - np.multiply(np.subtract(size, 1), dilations) - 1
        return {"kernel_shape": size, "strides": strides, "pads": pads}, (room // strides + 1).tolist()

    def convolution(self, x, shape):
        groups = self.pick([1, 1, shape[1], math.gcd(shape[1], 4)])
        features, dilations = (
            groups * self.pick([1, 1, 2] if groups == shape[1] > 1 else [5, 16, 24]),
            [self.pick([1, 1, 2])] * 2,
        )
        window, image = self.window(shape[2:], dilations)
        weights = self.parameters(features, shape[1] // groups, *window["kernel_shape"])
        y = self("Conv", x, weights, self.bias(features), group=groups, dilations=dilations, **window)
        return y, (shape[0], features, *image)

    def product(self, x, shape):
        columns = self.pick([3, 9])
        return self("MatMul", x, self.parameters(shape[3], columns, axis=1)), (*shape[:3], columns)

    def scores(self, x, shape):
        return self("Mul", self("MatMul", x, self("Transpose", x, perm=[0, 1, 3, 2])), F(1 / 8)), (*shape[:3], shape[2])

    def pool(self, x, shape):
        (window, image), kind = self.window(shape[2:], [1, 1]), self.pick(["MaxPool", "AveragePool"])
        return self(kind, x, **window), (*shape[:2], *image), kind != "MaxPool"

    def sum(self, x, shape):
        y = self.pick([other for other, its in self.tensors if its == shape])
        return self(self.pick(["Add", "Add", "Sub", "Mul"]), x, y), shape

    def concatenation(self, x, shape):
        y, its = self.pick([pair for pair in self.tensors if pair[1][2:] == shape[2:]])
        return self("Concat", x, y, axis=1), (shape[0], shape[1] + its[1], *shape[2:])

    def activation(self, x, shape):
        return self(self.pick(["Sigmoid", "Tanh", "HardSwish", "LeakyRelu"]), x), shape, True

    def pad(self, x, shape):
        return self("Pad", x, np.array([0, 0, 1, 0, 0, 0, 1, 2])), (*shape[:2], shape[2] + 2, shape[3] + 2)

    LAYERS = (convolution, convolution, convolution, product, scores, pool, sum, sum, concatenation, activation, pad)

    def grow(self):
        y, *rest = self.pick(self.LAYERS)(self, *self.pick(self.tensors[-1:] * 3 + self.tensors[-3:]))
        y = self.pick([lambda: y, lambda: y, lambda: self("Relu", y), lambda: self("Clip", y, F(-1), F(2))])()
        self.tensors.append(self.stored(y, *rest))


def check_quantised_graph(seed, backend):
    network = _Network(seed)
    for _ in range(6):
        network.grow()
    read = {name for node in network.nodes for name in node.input}
    ends = ",".join(name for name, _ in network.tensors if name not in read)
    proto = model(network.nodes, network.feeds, ends, network.constants)
    for got, want in zip(run(proto, network.feeds, backend, strict=True), peer(proto, network.feeds), strict=True):
        np.testing.assert_array_equal(got, want)

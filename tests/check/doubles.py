"""A backend whose steps tests can spoil, and small networks."""

from typing import ClassVar

import numpy as np

import dualnet as dn
from dualnet.ops.convolution import Conv
from dualnet.ops.matmul import MatMul
from dualnet.reference import Reference


class Double(Reference):
    """The reference with fusion. `faults` maps a node's name to a function that changes its step's result."""

    name = "double"
    faults: ClassVar[dict] = {}

    def fuses(self, node):
        return isinstance(node.op, Conv | MatMul)

    def compute(self, node, arrays):
        results = super().compute(node, arrays)
        for name in node.sources:
            if name in self.faults and node.op.label != "copy":
                results[0] = np.asarray(self.faults[name](np.array(results[0])), results[0].dtype)
        return results


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def chain(gains=(1, 1, 1, 1), features=8, size=12):
    """Convolutions conv1, conv2, ... with ReLUs relu1, relu2, ..., each of which scales its input by about its gain."""
    t = dn.Topology()
    x = t.input("x", (1, features, size, size))
    for i, gain in enumerate(gains, 1):
        weights = normal(features, features, 3, 3, seed=i) * np.float32(gain * (2 / (9 * features)) ** 0.5)
        x = t.convolution(x, weights, normal(features, seed=i), pad=1, id=f"conv{i}")
        x = t.activation(x, "relu", id=f"relu{i}")
    return t, {"x": normal(1, features, size, size)}


def gain_network(op, shape=(1, 4, 6, 6)):
    """`op`, named "gain", between two activations."""
    t = dn.Topology()
    x = t.activation(t.input("x", shape), "relu", id="before")
    t.activation(t.custom(op, [x], id="gain"), "negative", id="after")
    return t, {"x": normal(*shape)}


def changed(index, value):
    def change(array):
        array[index] = value(array[index]) if callable(value) else value
        return array

    return change

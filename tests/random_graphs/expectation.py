"""What each layer of a graph should give, and how far rounding alone could move that.

Each layer runs by itself on the reference, where no pass can reach across layers. It then runs again on inputs that
are shaken by their own possible error, and by a rounding of its own. What that does to the result is its possible
error. So a graph of copies must be exact, a deep one gets the room that it needs, and a graph whose result hangs on
a rounding, as when a value lies at a threshold, is found out and never used.
"""

from dataclasses import dataclass

import numpy as np

import dualnet as dn

ROUNDING = {False: 4e-6, True: 1e-3}
"""What one layer may get wrong, as a share of the largest value, in float32 and in float16."""
MOST_ERROR = {False: 1e-3, True: 4e-2}
"""The share beyond which a comparison would prove too little."""
_COPYING = ("reshape", "crop", "concatenation", "prior_box", "binary_convolution", "reorder")
_CHOOSING = ("max", "min", "max_with_argmax", "eq", "ne", "lt", "le", "gt", "ge", "logic_and", "logic_or", "logic_xor")
_EXACT_FUNCTIONS = ("none", "relu", "abs", "sign", "floor", "ceil", "negative", "negation")


class Unstable(Exception):
    """Rounding could change the layer's result by too much for a test."""


@dataclass(frozen=True)
class Expected:
    tensor: dn.Tensor
    error: float = 0.0
    """The most that any one value may be off."""
    halves: bool = False
    """Whether float16 roundings are part of that."""

    @property
    def layout(self):
        return self.tensor.layout


def _rounds(layer):
    arguments = layer.arguments
    if layer.kind == "roi_pooling":
        return arguments.get("mode") == "bilinear"
    copies = layer.kind in _COPYING and "mean" not in arguments
    return not (copies or arguments.get("mode") in _CHOOSING or arguments.get("function") in _EXACT_FUNCTIONS)


def _largest(values):
    return float(np.abs(values.astype(np.float64)).max())


def expect(layer, known, precision="f32", strict=True):
    """The `Expected` of each of the layer's outputs by id, given that of the layers before it."""
    if layer.tensor:
        return {layer.id: Expected(layer.tensor)}
    operands = {id: known[id] for id in layer.reads}
    topology = dn.Topology()
    for id, operand in operands.items():
        topology.input(id, operand.layout)
    layer.add_to(topology)
    with dn.Network(topology, backend="reference", optimize=False, crosscheck="off") as network:
        tensors = network.execute({id: operand.tensor for id, operand in operands.items()})
        narrow = precision != "f32" or tensors[layer.id].layout.dtype == "f16"
        rounding = ROUNDING[narrow] * _rounds(layer)
        shaken = [network.run(feeds) for feeds in _shaken(layer, operands, rounding)]

    halves = narrow or any(x.halves and x.error for x in operands.values())
    results = {}
    for id, tensor in tensors.items():
        values = tensor.numpy()
        size = _largest(values)
        error = np.max([0, *(_largest(run[id].astype(np.float64) - values) for run in shaken)])
        if values.dtype.kind == "f":
            rounded_on_store = error > 0 or (precision != "f32" and (values.astype(np.float16) != values).any())
            error += max(rounding, ROUNDING[narrow] * (narrow and rounded_on_store)) * size
        if strict and not (size < 2e3 and error <= MOST_ERROR[halves] * size * (values.dtype.kind == "f")):
            raise Unstable(f"{id} reaches {size:g}, give or take {error:g}")
        results[id] = Expected(tensor, float(error), halves)
    return results


def _shaken(layer, operands, rounding):
    """Feeds with every inexact value moved both ways, in two patterns."""
    values = {id: operand.tensor.numpy() for id, operand in operands.items()}
    regions = layer.arguments.get("regions")
    reach = {
        id: operands[id].error + rounding * _largest(x) * (id != regions or layer.arguments.get("mode") == "bilinear")
        for id, x in values.items()
        if x.dtype.kind == "f"
    }
    if not any(reach.values()):
        return
    rng = np.random.default_rng(0)
    for _ in range(2):
        steps = {id: rng.choice([-far, -0.6 * far, 0.7 * far, far], values[id].shape) for id, far in reach.items()}
        if regions in steps:
            steps[regions][:, 0] = 0  # an image's index is a whole number
        for sign in (1, -1):
            yield values | {id: values[id] + sign * step for id, step in steps.items()}


def expect_all(recipe, strict=True):
    known = {}
    with np.errstate(all="ignore"):
        for layer in recipe.layers:
            known |= expect(layer, known, recipe.precision, strict)
    return known

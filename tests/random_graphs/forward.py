"""Grows a graph from its inputs: any primitive, with random parameters, types, formats, paddings and branches."""

import math
from contextlib import suppress

import numpy as np

import dualnet as dn
from dualnet.frontends.topology.layers import POOLING_MODES
from dualnet.frontends.topology.pointwise import ACTIVATIONS, ELTWISE_MODES
from dualnet.ir.expr import convert
from dualnet.ir.layout import DTYPES, PACKED_FEATURES, PLAIN_FORMATS
from random_graphs.expectation import Unstable, expect
from random_graphs.recipe import Layer, Recipe, Ref, source

_FEATURES = (1, 2, 3, 4, 5, 8, 9, 12, 16, 17, 24, 32, 33, 40, 64)
_MOST_VALUES = 40_000


class _Unsuitable(Exception):
    """The layer cannot follow this tensor."""


class _Graph:
    """Each method with a primitive's name returns random arguments for one that reads `x`."""

    def __init__(self, seed, precision):
        self.rng, self.precision = np.random.default_rng(seed), precision
        self.layers, self.known, self.pool = [], {}, []

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return self.rng.random() < probability

    def upto(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def pair(self, low, high):
        return (self.upto(low, high),) * 2 if self.chance(0.6) else (self.upto(low, high), self.upto(low, high))

    def padding(self):
        sides = self.rng.integers(0, 3, (2, 4)) * (self.rng.random((2, 4)) < 0.6)
        return tuple(map(tuple, sides.tolist()))

    def layout(self, x):
        return self.known[x].layout

    def add(self, layer):
        self.known |= expect(layer, self.known, self.precision)
        self.layers.append(layer)
        return Ref(layer.id)

    def tensor(self, shape, dtype, low=-1.0, high=1.0, live=0.15, values=None):
        """A new input or constant, in any layout."""
        format = self.pick(PLAIN_FORMATS) if dtype != "bin" and self.chance(0.4) else "bfyx"
        layout = dn.Layout(shape, dtype, format, self.padding() if self.chance(0.15) else None)
        if values is None:
            values = self.rng.uniform(low, high, shape) * (1 if dtype[0] == "f" else 40)
        values = np.reshape(values, shape).astype(np.float32 if self.precision == "f32" else np.float16)
        kind = "input" if self.chance(live) else "data"
        values = values if dtype == "bin" else convert(values, DTYPES[dtype])
        return self.add(source(f"{kind}{len(self.layers)}", kind, layout, values))

    def like(self, x, shape, *bounds, **keywords):
        return self.tensor(shape, self.layout(x).dtype, *bounds, **keywords)

    def per_feature(self, x, count, *bounds):
        return self.like(x, self.pick([(1, count, 1, 1), (1, 1, 1, count)]), *bounds)

    def partner(self, x, fits):
        """A tensor that the graph has already, which makes a branch."""
        found = [y for y in self.pool if self.layout(y).dtype == self.layout(x).dtype and fits(self.layout(y).shape)]
        others = [y for y in found if y != x] or found[: self.chance(0.2)]
        return self.pick(others) if others and self.chance(0.75) else None

    def broadcasting(self, shape):
        return self.pick([shape, (1, shape[1], 1, 1), tuple(self.pick([1, size]) for size in shape)])

    def reorder(self, x):
        dtype = self.pick(["f32", "f32", "f32", "f16", "f16", "i8", "u8", "i32", "i64", "bin"])
        arguments = {"dtype": dtype, "format": PACKED_FEATURES if dtype == "bin" else self.pick(PLAIN_FORMATS)}
        if self.chance(0.25):
            _, *item = self.layout(x).shape
            mean = self.tensor(self.pick([(1, *item), (1, item[0], 1, 1)]), "f32", 0.05, 2)
            arguments |= {"mean": mean, "mean_mode": self.pick(["subtract", "mul", "div"])}
        return arguments

    def reshape(self, x):
        if self.layout(x).format == PACKED_FEATURES:
            raise _Unsuitable
        shape = list(self.layout(x).shape)
        for _ in range(self.upto(1, 3)):
            giver, taker = self.rng.permutation(4)[:2]
            factor = self.pick([n for n in range(1, shape[giver] + 1) if shape[giver] % n == 0])
            shape[giver], shape[taker] = shape[giver] // factor, shape[taker] * factor
        shape[self.upto(0, 3)] = -1
        return {"shape": tuple(shape)}

    def crop(self, x):
        whole = self.layout(x).shape
        shape = tuple(self.pick([size, self.upto(1, size)]) for size in whole)
        return {"shape": shape, "offset": tuple(self.upto(0, n - size) for n, size in zip(whole, shape, strict=True))}

    def concatenation(self, x):
        axis, shape, inputs = self.pick([0, 1, 1, 1, 2, 3]), self.layout(x).shape, [x]
        for _ in range(self.upto(0, 2) or 1):
            other = self.partner(x, lambda s: s[:axis] + s[axis + 1 :] == shape[:axis] + shape[axis + 1 :])
            inputs.append(other or self.like(x, (*shape[:axis], self.upto(1, 5), *shape[axis + 1 :]), live=0.6))
        return {"inputs": [inputs[index] for index in self.rng.permutation(len(inputs))], "axis": "bfyx"[axis]}

    def _filters(self, x, dtype, window):
        depth = self.layout(x).shape[1]
        groups = self.pick([1, 1, 1, depth, self.pick([n for n in range(1, depth + 1) if depth % n == 0])])
        count = self.pick([depth, self.pick(_FEATURES)]) if groups == 1 else groups * self.pick([1, 1, 2, 3])
        shape = (count, depth // groups, *window)
        bound = 1 if dtype == "bin" else math.sqrt(3 / math.prod(shape[1:]))
        arguments = {"weights": self.tensor(shape, dtype, -bound, bound), "groups": groups}
        return arguments | ({"bias": self.per_feature(x, count)} if dtype != "bin" and self.chance(0.7) else {})

    def convolution(self, x, dtype=None):
        window = self.pick([(1, 1), (3, 3), self.pair(1, 5)])
        geometry = {"pad": tuple(size // 2 for size in window)}
        if self.chance(0.5):
            geometry = {"stride": self.pair(1, 3), "pad": self.pair(0, 3), "dilation": self.pick([1, self.pair(1, 3)])}
        dilation = np.broadcast_to(geometry.get("dilation", 1), 2)
        if ((np.array(window) - 1) * dilation >= np.array(geometry["pad"]) * 2 + self.layout(x).shape[2:]).any():
            raise _Unsuitable
        return self._filters(x, dtype or self.layout(x).dtype, window) | geometry

    def binary_convolution(self, x):
        if self.layout(x).dtype != "bin":
            x = self.add(Layer(f"n{len(self.layers)}", "reorder", {"x": x, "dtype": "bin", "format": PACKED_FEATURES}))
        choices = {"pad_value": self.upto(-1, 1), "dtype": self.pick(["f32", "f16"])}
        return {"x": x, **self.convolution(x, "bin"), **choices}

    def deconvolution(self, x):
        window, stride = self.pair(1, 4), self.pair(1, 3)
        pad = tuple(self.upto(0, (size - 1) // 2) for size in window)
        arguments = self._filters(x, self.layout(x).dtype, window) | {"stride": stride, "pad": pad}
        return arguments | ({"output_size": self.pair(1, 14)} if self.chance(0.25) else {})

    def fully_connected(self, x):
        item, count = self.layout(x).shape[1:], self.pick(_FEATURES)
        depth = math.prod(item)
        weights = self.like(x, (count, *self.pick([item, (depth, 1, 1)])), -math.sqrt(3 / depth), math.sqrt(3 / depth))
        return {"weights": weights} | ({"bias": self.per_feature(x, count)} if self.chance(0.7) else {})

    def pooling(self, x):
        floats = self.layout(x).dtype[0] == "f"
        arguments = {"mode": self.pick([mode for mode in POOLING_MODES if floats or mode.startswith("max")])}
        if self.chance(0.15):
            return arguments
        window = self.pair(1, 4)
        return arguments | {
            "window": window,
            "stride": self.pair(1, 3),
            "pad": tuple(self.upto(0, k - 1) for k in window),
        }

    def lrn(self, x):
        numbers = {"k": self.pick([1, 2]), "alpha": self.pick([1e-4, 0.5]), "beta": self.pick([0.75, 0.4])}
        return {"size": self.pick([1, 3, 5]), "region": self.pick(["across", "within"]), **numbers}

    def softmax(self, x):
        return {"axis": self.pick(["f", "y", "x", "fyx", "all"])}

    def batch_norm(self, x):
        count = self.layout(x).shape[1]
        arguments = {"mean": self.per_feature(x, count), "variance": self.per_feature(x, count, 0.2, 2)}
        return arguments | {name: self.per_feature(x, count) for name in ("gamma", "beta") * self.chance(0.6)}

    def scale(self, x):
        shape = self.broadcasting(self.layout(x).shape)
        return {name: self.like(x, shape, -2, 2) for name in ("factor", "bias")[: self.upto(1, 2)]}

    def eltwise(self, x):
        shape, floats = self.layout(x).shape, self.layout(x).dtype[0] == "f"
        mode = self.pick(["sum", self.pick(ELTWISE_MODES)])
        if not floats and mode in ("pow", "squared_diff", "floor_mod"):
            raise _Unsuitable
        inputs, bounds = [x], (0.5, 2) if mode in ("div", "mod", "floor_mod", "pow") else (-1, 1)
        for _ in range(self.pick([1, 1, 1, 2, 3])):
            other = self.partner(x, lambda s: all(a in (1, b) for a, b in zip(s, shape, strict=True)))
            inputs.append(other or self.like(x, self.broadcasting(shape), *bounds, live=0.5))
        arguments = {"inputs": inputs[:: self.pick([1, 1, -1])], "mode": mode}
        if mode == "sum" and self.chance(0.3):
            arguments["coefficients"] = tuple(self.pick([0.5, -1, 1, 2] if floats else [1, 2]) for _ in inputs)
        return arguments

    def activation(self, x):
        floats = self.layout(x).dtype[0] == "f"
        function = self.pick(
            ["relu", self.pick([f for f, rule in ACTIVATIONS.items() if floats or rule.takes_integers])]
        )
        numbers = {"a": self.pick([-0.5, 0.25, 0.375]), "b": self.pick([0.5, 1.5])} if floats else {"a": 2, "b": 9}
        if function == "relu_negative_slope" and self.chance(0.5):
            numbers["a"] = self.per_feature(x, self.layout(x).shape[1])
        if function == "pow":
            numbers["a"] = self.pick([2, 3, 0.5])
        return {"function": function, **dict(list(numbers.items())[: len(ACTIVATIONS[function].defaults)])}

    def prior_box(self, x):
        sizes = {"image_size": self.pair(50, 300), "min_sizes": (20, 40), "max_sizes": self.pick([(), (40, 70)])}
        return sizes | {"aspect_ratios": (2, 3)[: self.upto(0, 2)], "flip": self.chance(0.5), "clip": self.chance(0.5)}

    def _regions(self, x, scale, shares=False):
        batch, _, height, width = self.layout(x).shape
        if not shares and self.chance(0.3):
            deltas = self.tensor((batch, 4 * 2, height, width), "f32", -0.5, 0.5, live=0.8)
            scores = self.tensor((batch, 2 * 2, height, width), "f32", 0, 1, live=0.8)
            arguments = self._proposal(scores, deltas, (1,), (1, 2), round(1 / scale))
            return self.add(Layer(f"n{len(self.layers)}", "proposal", arguments))
        count = self.upto(1, 5)
        extent = 1 if shares else np.array([width, height] * 2) / scale
        corners = np.sort(self.rng.uniform(-0.15, 1.15, (count, 2, 2)), 1).reshape(count, 4) * extent
        rows = np.column_stack([self.rng.integers(-self.chance(0.3), batch, count), corners])
        return self.like(x, (count, 5, 1, 1), live=0.8, values=rows)

    def roi_pooling(self, x):
        mode, scale = self.pick(["max", "max", "bilinear"]), self.pick([1, 0.5, 0.0625])
        regions = self._regions(x, scale, shares=mode == "bilinear")
        return {"regions": regions, "size": self.pair(1, 5), "spatial_scale": scale, "mode": mode}

    def psroi_pooling(self, x):
        side = self.pick([n for n in (1, 2, 2, 3, 4) if self.layout(x).shape[1] % (n * n) == 0])
        scale = self.pick([1, 0.5, 0.0625])
        return {"regions": self._regions(x, scale), "group_size": side, "spatial_scale": scale}

    def proposal(self, x):
        batch, features, *grid = self.layout(x).shape
        if features % 2 or features > 24:
            raise _Unsuitable
        ratios = self.pick([r for r in ((1,), (0.5, 2), (0.5, 1, 2)) if features // 2 % len(r) == 0])
        scales = tuple(range(1, features // 2 // len(ratios) + 1))
        return self._proposal(x, self.like(x, (batch, 2 * features, *grid), -0.5, 0.5, live=0.8), ratios, scales, 8)

    def _proposal(self, scores, deltas, ratios, scales, stride):
        if self.precision != "f32":
            raise _Unsuitable  # boxes are then rounded before they are compared, which no shaken input imitates
        height, width = (size * stride for size in self.layout(scores).shape[2:])
        info = self.tensor((1, 3, 1, 1), "f32", live=0.5, values=[height, width, self.pick([1, 1.5])])
        return {
            "scores": scores,
            "deltas": deltas,
            "image_info": info,
            "ratios": ratios,
            "scales": scales,
            "base_size": 8,
            "feature_stride": stride,
            "min_size": self.pick([0, 3.3]),
            "pre_nms_topn": self.upto(1, 200),
            "post_nms_topn": self.upto(1, 8),
            "iou_threshold": self.pick([0.31, 0.71]),
        }

    def try_layer(self):
        """Add one layer, unless it does not suit the tensor drawn for it or gives a result that would prove little."""
        x = self.pool[-1] if self.chance(0.7) else self.pick(self.pool)
        dtype = self.layout(x).dtype
        kind = self.pick(_FOR_BITS if dtype == "bin" else _FOR_FLOATS if dtype[0] == "f" else _FOR_INTEGERS)
        with suppress(_Unsuitable, Unstable), np.errstate(all="ignore"):
            arguments = getattr(self, kind)(x)
            if "inputs" not in arguments and "scores" not in arguments:
                arguments = {"x": x} | arguments
            if self.chance(0.25):
                arguments |= {"padding": self.padding(), "fill": self.upto(0, 3)}
            layer = Layer(f"n{len(self.layers)}", kind, arguments)
            values = self.known[self.add(layer)].tensor.numpy().astype(np.float64)
            if values.size <= _MOST_VALUES and np.abs(values).max() > 1e-2 and (values.size < 4 or np.ptp(values)):
                self.pool += [Ref(id) for id in reversed(layer.ids)]
                return True
        return False


_FOR_BITS = ("reorder", "crop", "concatenation", "binary_convolution", "binary_convolution")
_FOR_INTEGERS = ("reorder", "reorder", "reshape", "crop", "concatenation", "pooling", "scale", "eltwise", "activation")
_FOR_FLOATS = (
    *_FOR_INTEGERS,
    *("convolution", "convolution", "convolution", "convolution", "activation", "eltwise", "eltwise", "concatenation"),
    *("deconvolution", "binary_convolution", "fully_connected", "lrn", "softmax", "batch_norm"),
    *("prior_box", "roi_pooling", "psroi_pooling", "proposal"),
)
PRIMITIVES = frozenset(_FOR_FLOATS)


def random_graph(seed, precision="f32"):
    """Two to eight layers on live inputs. For a half `precision`, the graph is one that stays stable in it."""
    graph = _Graph(seed, precision)
    image = graph.pair(1, 12) if graph.chance(0.9) else graph.pair(13, 24)
    dtype = graph.pick(["f32"] * 7 + ["f16", "f16", graph.pick(["i8", "u8", "i32", "i64"])])
    graph.pool.append(graph.tensor((graph.pick([1, 1, 2, 3]), graph.pick(_FEATURES), *image), dtype, -2, 2, live=1))
    wanted = graph.upto(2, 8)
    for _ in range(200):
        if wanted:
            wanted -= graph.try_layer()
    read = {id for layer in graph.layers if layer.id in graph.pool for id in layer.reads}
    outputs = tuple(str(id) for id in graph.pool if id not in read or graph.chance(0.1))
    return Recipe(tuple(graph.layers), outputs, precision).trimmed()

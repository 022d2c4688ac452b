"""Grows a graph of three layers back from its output's layout, by the `topology_generator` of the test vectors."""

import math
from collections import deque

import numpy as np

import dualnet as dn
from dualnet.ir.layout import DTYPES
from frontends.topology.vectors import VECTORS
from random_graphs.recipe import Layer, Recipe, Ref, source

_RULES = VECTORS["topology_generator"]
LAYER_TYPES = (*(entry["op"] for entry in _RULES["layer_types"]), *_RULES["types_to_add"])
OUTPUT_LAYOUTS = [dn.Layout(**entry) for entry in _RULES["output_layouts"]]


def _pick_lists():
    """Each added type brings ten lists that use it and only earlier types, so that older graphs never change."""
    lists = [(len(_RULES["layer_types"]), tuple(picks)) for picks in _RULES["picks"]]
    for newest in range(len(_RULES["layer_types"]), len(LAYER_TYPES)):
        rng = np.random.default_rng(newest)
        for number in range(_RULES["pick_lists_per_type_count"]):
            picks = rng.integers(0, newest + 1, _RULES["layers_per_graph"]).tolist()
            picks[number % len(picks)] = newest
            lists.append((newest + 1, tuple(picks)))
    return lists


PICK_LISTS = _pick_lists()
"""How many types there are to wrap round, and the picks."""


class _Growth:
    """Each method with a type's name returns the arguments that give `shape`, or None if that type cannot."""

    def __init__(self, dtype, seed):
        self.dtype, self.rng = dtype, np.random.default_rng(seed)
        self.layers, self.wanted, self.count = [], deque(), 0

    def open(self, *shape):
        self.count += 1
        self.wanted.append((Ref(f"n{self.count}"), shape))
        return self.wanted[-1][0]

    def constant(self, *shape, format="bfyx", low=-1, values=None, kind="data"):
        step, id = _RULES["value_step"][self.dtype], f"{kind}{len(self.layers)}"
        if values is None:
            values = self.rng.integers(low / step, 1 / step + 1, shape) * step
        layout = dn.Layout(shape, self.dtype, format)
        self.layers.append(source(id, kind, layout, np.reshape(values, shape).astype(DTYPES[self.dtype])))
        return Ref(id)

    def lrn(self, shape, last):
        return {"x": self.open(*shape), **_RULES["layer_types"][0]["params"]}

    def pooling(self, shape, last):
        return {"x": self.open(*shape), **_RULES["layer_types"][1]["shape_preserving_params"]}

    def convolution(self, shape, last):
        weights, bias = self.constant(shape[1], shape[1], 1, 1, format="yxfb"), self.constant(1, 1, 1, shape[1])
        return {"x": self.open(*shape), "weights": weights, "bias": bias}

    def fully_connected(self, shape, last):
        if not last and shape[2:] != (1, 1):
            return None
        weights, bias = self.constant(shape[1], shape[1], 100, 100), self.constant(1, 1, 1, shape[1])
        return {"x": self.open(*shape[:2], 100, 100), "weights": weights, "bias": bias}

    def reorder(self, shape, last):
        return {"x": self.open(*shape)}

    def activation(self, shape, last):
        return {"x": self.open(*shape), "function": "relu"}

    def concatenation(self, shape, last):
        return {"inputs": [self.open(shape[0], n, *shape[2:]) for n in (shape[1] - 1, 1)]} if shape[1] > 1 else None

    def eltwise(self, shape, last):
        return {"inputs": [self.open(*shape), self.constant(*shape)], "mode": "max"}

    def scale(self, shape, last):
        return {"x": self.open(*shape), "factor": self.constant(*shape)}

    def softmax(self, shape, last):
        return {"x": self.open(*shape)}

    def batch_norm(self, shape, last):
        return {"x": self.open(*shape), "mean": self.constant(shape[1]), "variance": self.constant(shape[1], low=0.25)}

    def crop(self, shape, last):
        return {"x": self.open(*np.add(shape, (0, 1, 2, 3)).tolist()), "shape": shape, "offset": (0, 1, 1, 2)}

    def deconvolution(self, shape, last):
        x = self.open(*shape[:2], *(math.ceil(size / 2) for size in shape[2:]))
        weights = self.constant(shape[1], shape[1], 3, 3)
        return {"x": x, "weights": weights, "stride": 2, "pad": 1, "output_size": shape[2:]}

    def prior_box(self, shape, last):
        return {"x": self.open(*shape), "image_size": 300, "min_sizes": (30,), "aspect_ratios": (2,)} if last else None

    def _regions(self, count):
        corners = np.sort(self.rng.integers(0, 20, (count, 2, 2)), 1).reshape(count, 4)
        return self.constant(count, 5, 1, 1, values=np.column_stack([self.rng.integers(0, 2, count), corners]))

    def roi_pooling(self, shape, last):
        return {"x": self.open(2, shape[1], 20, 20), "regions": self._regions(shape[0]), "size": shape[2:]}

    def psroi_pooling(self, shape, last):
        if not last and shape[2:] != (1, 1):
            return None
        side = min(*shape[2:], 3)
        return {"x": self.open(2, shape[1] * side**2, 20, 20), "regions": self._regions(shape[0]), "group_size": side}

    def proposal(self, shape, last):
        if not last:
            return None
        # These graphs are fixed, so no choice may hang on a rounding: scores lie far apart, and no box is suppressed.
        spread = np.tile(self.rng.permutation(120) / 128, shape[0])
        scores, info = self.constant(shape[0], 4, 5, 6, values=spread), self.constant(3, values=[80, 96, 1])
        anchors = {"ratios": (1,), "scales": (1, 2), "post_nms_topn": 10, "min_size": 0, "iou_threshold": 1}
        return {"scores": scores, "deltas": self.open(shape[0], 8, 5, 6), "image_info": info, **anchors}


def grown_graph(layout, pick_list, live=False):
    """With `live`, the loose ends are inputs, so that the kernels run instead of constant folding."""
    type_count, picks = pick_list
    growth = _Growth(layout.dtype, [*picks, *layout.shape])
    output, made = growth.open(*layout.shape), []
    for pick in picks:
        id, shape = growth.wanted.popleft()
        kinds = (LAYER_TYPES[(pick + step) % type_count] for step in range(type_count))
        made.append(next(Layer(id, k, given) for k in kinds if (given := getattr(growth, k)(shape, id == output))))
    for id, shape in growth.wanted:
        made.append(Layer(id, "reorder", {"x": growth.constant(*shape, kind="input" if live else "data")}))
    return Recipe((*growth.layers, *reversed(made)), (str(output),))

"""Puts NaN, infinity and huge values into a graph's inputs and constants, and compares what becomes of them.

The reference runs the graph without passes, and again with every number slightly shaken. An element is compared only
if the shaking leaves it NaN, the same infinity, or finite. It may then be off by what the shaking did to it.
"""

from dataclasses import replace

import numpy as np

import dualnet as dn
from random_graphs.expectation import expect_all
from random_graphs.recipe import source

_MARKS = {"f32": [np.nan, np.inf, -np.inf, 1e9, -1e15, 1e30], "f16": [np.nan, np.inf, -np.inf, 3e4]}
_SHAKE = {False: 1e-4, True: 2e-2}
_SHAKINGS = 6


def _changed(recipe, change):
    """Boxes are spared: an image's index is a whole number, and which boxes are kept is tested elsewhere."""
    boxes = {x.arguments["regions"] for x in recipe.layers if "regions" in x.arguments}
    boxes |= {id for x in recipe.layers if x.kind == "proposal" for id in x.reads}
    spared = {x.id for x in replace(recipe, outputs=tuple(boxes)).trimmed().layers}

    def changed(layer):
        if not layer.tensor or layer.id in spared or (layout := layer.tensor.layout).dtype not in _MARKS:
            return layer
        values = layer.tensor.numpy()
        return source(layer.id, layer.kind, layout, change(layer, values.copy()).astype(values.dtype))

    return replace(recipe, layers=tuple(map(changed, recipe.layers)))


def marked(recipe, seed):
    """Odd seeds mark the constants, and even ones the inputs."""
    rng = np.random.default_rng(seed)

    def mark(layer, values):
        if layer.kind == ("input", "data")[seed % 2] and rng.random() < 0.7:
            values.flat[rng.integers(values.size)] = rng.choice(_MARKS[layer.tensor.layout.dtype])
        return values

    return _changed(recipe, mark)


def _run(recipe, **options):
    with dn.Network(recipe.topology(), outputs=recipe.outputs, crosscheck="off", **options) as network:
        return {id: tensor.numpy().astype(np.float64) for id, tensor in network.execute(recipe.feeds).items()}


def _same(a, b):
    return (a == b) | (np.isnan(a) & np.isnan(b))


@np.errstate(all="ignore")
def misplaced(recipe, seed, backends):
    """What each backend gets wrong in the marked graph."""
    known, rng, recipe = expect_all(recipe, strict=False), np.random.default_rng(seed), marked(recipe, seed)
    reach = _SHAKE[any(x.layout.dtype == "f16" for x in known.values())]
    shaken = (_changed(recipe, lambda _, x: x * (1 + rng.uniform(-reach, reach, x.shape))) for _ in range(_SHAKINGS))
    expected, *others = (_run(graph, backend="reference", optimize=False) for graph in (recipe, *shaken))
    results = {backend: _run(recipe, backend=backend) for backend in backends}
    problems = []
    for id, want in expected.items():
        moved = np.max([np.where(_same(other[id], want), 0, np.abs(other[id] - want)) for other in others], 0)
        steady = np.isfinite(moved)
        room = 4 * moved + known[id].error + reach * np.abs(want)
        for backend, got in results.items():
            wrong = steady & ~_same(got[id], want) & ~(np.isfinite(want) & (np.abs(got[id] - want) <= room))
            if wrong.any():
                example = f"{got[id][wrong][0]} for {want[wrong][0]} at {np.argwhere(wrong)[0].tolist()}"
                problems.append(f"{backend} has {wrong.sum()} wrong values in {id!r}, such as {example}")
    return problems

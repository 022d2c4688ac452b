"""Runs a graph on backends, and shrinks one that fails."""

from dataclasses import dataclass, replace

import dualnet as dn
from dualnet.conformance.comparison import difference
from random_graphs.expectation import Unstable, expect_all
from random_graphs.recipe import Layer, source

BACKENDS = ("reference", "cpu", "opencl")


@dataclass(frozen=True)
class Failure:
    options: dict
    problem: str


def _problem(recipe, known, options):
    settings = {"outputs": recipe.outputs, "precision": recipe.precision, "crosscheck": "off", "strict": True}
    try:
        with dn.Network(recipe.topology(), **settings, **options) as network:
            results = network.execute(recipe.feeds)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    if tuple(results) != recipe.outputs:
        return f"the outputs are {list(results)}"
    found = ((id, difference(results[id], known[id].tensor, known[id].error)) for id in recipe.outputs)
    return next((f"output {id!r}, which may be off by {known[id].error:.2g}: {why}" for id, why in found if why), None)


def first_failure(recipe, backends=BACKENDS, storage="buffer", optimizing=(False, True)):
    """Each backend must run every step itself and give the expected results, with `optimize` on and off."""
    known = expect_all(recipe, strict=False)
    for backend in backends:
        for optimize in optimizing:
            options = {
                "backend": backend,
                "optimize": optimize,
                "storage": storage if backend == "opencl" else "buffer",
            }
            if problem := _problem(recipe, known, options):
                return Failure(options, problem)
    return None


def shrink(recipe, failure):
    """A smallest graph that still fails with the same options, and how it fails."""
    while True:
        for smaller in _simplifications(recipe, expect_all(recipe, strict=False)):
            smaller = smaller.trimmed()
            try:
                problem = _problem(smaller, expect_all(smaller), failure.options)
            except (dn.DualnetError, Unstable):  # the edit broke the graph
                continue
            if problem:
                recipe, failure = smaller, replace(failure, problem=problem)
                break
        else:
            return recipe, failure


def _simplifications(recipe, known):
    """Smaller graphs, the boldest first."""
    computed = [layer for layer in recipe.layers if not layer.tensor]

    def swapped(old, new):
        return replace(recipe, layers=tuple(new if layer is old else layer for layer in recipe.layers))

    yield from (replace(recipe, outputs=(id,)) for x in computed for id in x.ids if (id,) != recipe.outputs)
    for id in recipe.outputs[: len(recipe.outputs) * (len(recipe.outputs) > 1)]:
        yield replace(recipe, outputs=tuple(other for other in recipe.outputs if other != id))
    for layer in reversed(computed):
        if layer.id not in recipe.outputs:
            yield swapped(layer, Layer(layer.id, "input", tensor=known[layer.id].tensor))
            yield replace(recipe, layers=tuple(x.redirected(layer.id, layer.reads[0]) for x in recipe.layers))
    for layer in computed:
        for names in (("padding", "fill"), ("bias",), ("gamma", "beta"), ("stride",), ("dilation",), ("pad",)):
            if names[0] in layer.arguments:
                yield swapped(
                    layer, replace(layer, arguments={k: v for k, v in layer.arguments.items() if k not in names})
                )
    for layer in recipe.layers:
        if layer.tensor:
            layout, values = layer.tensor.layout, layer.tensor.numpy()
            halved = [values.take(range(n // 2), axis) for axis, n in enumerate(layout.shape) if n > 1]
            for part in [values] * (layout != dn.Layout(layout.shape, layout.dtype)) + halved * (layer.kind == "input"):
                yield swapped(layer, source(layer.id, layer.kind, dn.Layout(part.shape, layout.dtype), part))


def report(name, recipe, failure):
    small, failure = shrink(recipe, failure)
    return f"{name} fails with {failure.options}: {failure.problem}\nIt shrinks to:\n{small}"

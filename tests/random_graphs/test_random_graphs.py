"""A quick seeded set. `fuzz.py` runs as many as it is asked to."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import dualnet as dn
from dualnet.conformance import CASES
from dualnet.ir.expr import call, where
from dualnet.ops.convolution import Conv
from dualnet.ops.elementwise import Map
from dualnet.passes import simplify
from random_graphs import random_graph
from random_graphs.backward import LAYER_TYPES, OUTPUT_LAYOUTS, PICK_LISTS, grown_graph
from random_graphs.expectation import Unstable, expect_all
from random_graphs.extremes import misplaced
from random_graphs.judging import first_failure, report, shrink
from random_graphs.recipe import Layer, Recipe, Ref, source

SEEDS = range(30)
LIVE_LISTS = [number for number in range(len(PICK_LISTS)) if number % 10 in (0, 4, 5)]  # three for each added type


def assert_right(name, recipe, **settings):
    failure = first_failure(recipe, **settings)
    assert failure is None, report(name, recipe, failure)


@pytest.mark.parametrize("seed", SEEDS)
def test_backends_agree(seed):
    assert_right(f"seed {seed}", random_graph(seed))


@pytest.mark.parametrize("seed", SEEDS[1::3])
def test_nan_infinity_and_huge_values_fall_where_they_should(seed):
    for marking in (2 * seed, 2 * seed + 1):
        assert misplaced(random_graph(seed), marking, ("cpu", "opencl")) == []


def test_a_misplaced_nan_is_found(monkeypatch):
    def swallow_nan(b, node):
        if isinstance(node.op, Conv) and not isinstance(node.inputs[0].op, Map):
            return b.add(node.op, b.map(lambda x: where(call("eq", x, x), x, 0), node.inputs[0]), node.inputs[1])
        return None

    monkeypatch.setattr(simplify, "absorb_pad", swallow_nan)
    assert any(misplaced(random_graph(seed), 2 * seed, ["reference"]) for seed in SEEDS)


@pytest.mark.parametrize("seed", range(100, 106))
def test_backends_agree_in_half_precision(seed):
    assert_right(f"seed {seed}", random_graph(seed, "f16"))


@pytest.mark.parametrize("pick_list", PICK_LISTS[:10], ids=str)
def test_grown_graphs_without_inputs(pick_list):
    for layout in OUTPUT_LAYOUTS:
        assert_right(layout, grown_graph(layout, pick_list), backends=("cpu", "opencl"), optimizing=[True])


def live_graph(number):
    return grown_graph(OUTPUT_LAYOUTS[number % len(OUTPUT_LAYOUTS)], PICK_LISTS[number], live=True)


@pytest.mark.parametrize("number", LIVE_LISTS)
def test_grown_graphs_with_live_inputs(number):
    recipe = live_graph(number)
    result = expect_all(recipe, strict=False)[recipe.outputs[0]]
    assert result.error <= 0.1 * np.abs(result.tensor.numpy()).max(), "the comparison would prove nothing"
    assert_right(f"list {number}", recipe, backends=("cpu", "opencl"))


def test_the_quick_set_reaches_every_primitive():
    kinds = Counter(layer.kind for seed in SEEDS for layer in random_graph(seed).layers if not layer.tensor)
    assert set(kinds) == {case.primitive for case in CASES if not case.lower}
    grown = map(live_graph, LIVE_LISTS)
    assert {layer.kind for recipe in grown for layer in recipe.layers if not layer.tensor} == set(LAYER_TYPES)
    assert len(LAYER_TYPES) == 17


def test_a_seed_gives_one_graph():
    first, second = random_graph(7), random_graph(7)
    assert str(first) == str(second) != str(random_graph(8))
    assert all(first.feeds[id].memory().tobytes() == x.memory().tobytes() for id, x in second.feeds.items())


def test_copies_must_be_exact_and_a_value_at_a_threshold_is_never_used():
    x = source("x", "input", dn.Layout((1, 1, 1, 2)), [[[[0.25, 2]]]])
    moved, tripled = (
        Layer("a", "reorder", {"x": Ref("x"), "format": "yxfb"}),
        Layer("b", "scale", {"x": Ref("a"), "factor": 3}),
    )
    known = expect_all(Recipe((x, moved, tripled), ("b",)))
    assert known["a"].error == 0 < known["b"].error < 1e-4
    np.testing.assert_array_equal(known["b"].tensor.memory(), [0.75, 6])
    with pytest.raises(Unstable):
        expect_all(Recipe((x, moved, tripled, Layer("c", "activation", {"x": Ref("b"), "function": "floor"})), ("c",)))


def test_a_planted_fault_is_found_and_shrinks_to_one_layer(monkeypatch):
    def misplace_the_padding(b, node):
        if isinstance(op := node.op, Conv) and op.window.before[1]:
            window = replace(
                op.window, before=(op.window.before[0], 0), after=(op.window.after[0], 2 * op.window.after[1])
            )
            return b.add(replace(op, window=window), *node.inputs)
        return None

    monkeypatch.setattr(simplify, "absorb_pad", misplace_the_padding)
    large = (recipe for recipe in map(random_graph, SEEDS) if len(recipe.layers) > 10)
    recipe, failure = next((x, failure) for x in large if (failure := first_failure(x, ["reference"])))
    assert failure.options["optimize"]
    small, _ = shrink(recipe, failure)
    assert [layer.kind for layer in small.layers if not layer.tensor] == ["convolution"]
    assert all(x.layout == dn.Layout(x.layout.shape, x.layout.dtype) for x in small.feeds.values())

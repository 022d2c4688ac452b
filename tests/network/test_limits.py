"""Each stated limit stops a model before anything is allocated, and can be raised."""

import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import dualnet as dn
from graphs import random


def tensor(name, kind=TensorProto.FLOAT, shape=None):
    return helper.make_tensor_value_info(name, kind, shape)


def model(nodes, **constants):
    initializers = [numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "g", [tensor("x", shape=[1])], [tensor("y")], initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])


def expanded(*shape):
    return model([helper.make_node("Expand", ["x", "shape"], ["y"])], shape=shape)


def nested(depth):
    node = helper.make_node("Neg", ["x"], ["y0"])
    for level in range(depth):
        branch = helper.make_graph([node], "then", [], [tensor(f"y{level}")])
        other = helper.make_graph([helper.make_node("Abs", ["x"], [f"z{level}"])], "else", [], [tensor(f"z{level}")])
        node = helper.make_node("If", ["yes"], [f"y{level + 1}"], then_branch=branch, else_branch=other)
    return model([node, helper.make_node("Identity", [f"y{depth}"], ["y"])], yes=True)


def looping(turns):
    flags = [tensor(name, TensorProto.BOOL, []) for name in ("go", "again")]
    nodes = [helper.make_node("Neg", ["carried"], ["next"]), helper.make_node("Identity", ["go"], ["again"])]
    inputs = [tensor("turn", TensorProto.INT64, []), flags[0], tensor("carried")]
    body = helper.make_graph(nodes, "body", inputs, [flags[1], tensor("next")])
    return model([helper.make_node("Loop", ["turns", "yes", "x"], ["y"], body=body)], turns=turns, yes=True)


def long_chain(count):
    names = ["x", *map(str, range(count - 1)), "y"]
    return model([helper.make_node("Neg", [a], [b]) for a, b in pairwise(names)])


@pytest.mark.parametrize(
    ("limit", "enough", "build"),
    [
        ("memory", 4000, lambda: expanded(1000)),
        ("rank", 6, lambda: expanded(1, 1, 1, 1, 1, 2)),
        ("nesting", 4, lambda: nested(4)),
        ("iterations", 300, lambda: looping(300)),
        ("nodes", 50, lambda: long_chain(50)),
    ],
)
def test_a_limit_is_exact_and_says_how_to_raise_it(limit, enough, build):
    feeds = {"x": np.ones(1, np.float32)}
    with pytest.raises(dn.DualnetError, match=rf"limits=dualnet\.Limits\({limit}="):
        dn.load(build(), backend="reference", limits=dn.Limits(**{limit: enough - 1})).run(feeds)
    result = dn.load(build(), backend="reference", limits=dn.Limits(**{limit: enough})).run(feeds)["y"]
    assert np.all(np.abs(result) == 1)


@pytest.mark.parametrize("shape", [(1 << 33,), (1 << 40, 1 << 40), (0, 1 << 62, 1 << 62)])
def test_a_huge_tensor_is_refused_before_it_is_allocated(backend, shape):
    dn.load(expanded(2), backend=backend)
    tracemalloc.start()
    try:
        with pytest.raises(dn.DualnetError, match="above the limit"):
            dn.load(expanded(*shape), backend=backend)
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("as_outputs", [False, True], ids=["activations", "outputs"])
def test_many_tensors_that_each_fit_are_refused_together(backend, as_outputs):
    t, shape = dn.Topology(), (1, 4, 50, 50)  # 40 kB
    branches = [t.pooling(t.input("x", shape) if not i else "x", "max", 2 * i + 1, pad=i) for i in range(6)]
    if not as_outputs:
        t.eltwise(branches, "sum")
    with pytest.raises(dn.DualnetError, match="above the limit of 100,000"):
        dn.Network(t, backend=backend, limits=dn.Limits(memory=100_000)).run({"x": random(shape)})


@pytest.mark.parametrize("bound", [0, -1, 1.5, "1"])
def test_a_limit_must_be_a_positive_whole_number(bound):
    with pytest.raises(dn.DualnetError, match="positive whole number"):
        dn.Limits(rank=bound)

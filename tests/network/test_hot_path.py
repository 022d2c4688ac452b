"""Feeds of a kind that has run before skip validation. Nothing that needs it may slip through."""

import sys

import numpy as np
import pytest
from onnx import TensorProto, helper

import dualnet as dn
from graphs import random
from network import served


def python_calls(function, *arguments):
    calls = []
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_qualname) if event == "call" else None)
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
    return calls


def test_a_repeated_run_takes_few_python_calls_whatever_the_depth():
    counts = []
    for repeats in (1, 12):
        net, fed = dn.load(served.model(repeats=repeats), backend="cpu"), served.feeds()
        net.run(fed)
        counts.append(python_calls(net.run, fed))
    assert len(counts[0]) == len(counts[1]) < 40, counts
    assert "accept" not in counts[0]


def test_feeds_that_only_resemble_earlier_ones_are_still_validated(backend):
    net, x = dn.load(served.model(), backend=backend), served.feeds()["x"]
    expected = net.run({"x": x})
    for variant in (np.asfortranarray(x), x.astype(">f4"), x.astype(float), x.tolist(), np.repeat(x, 2, 3)[..., ::2]):
        assert all(served.same(net.run({"x": variant}), expected) for _ in range(2))
    for wrong in ({"x": x[:, :4]}, {"x": x.astype(np.int32)}, {"y": x}, {"x": x, "y": x}, {}, [x]):
        with pytest.raises(dn.DualnetError):
            net.run(wrong)


def test_new_sizes_in_a_plans_range_skip_validation_but_no_others_do():
    ports = [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 3]) for name in "xyz"]
    graph = helper.make_graph([helper.make_node("Add", ["x", "y"], ["z"])], "g", ports[:2], ports[2:])
    net = dn.load(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]), backend="cpu")
    for rows, other, is_new_plan in [(4, 4, True), (9, 9, False), (9, 1, True), (5, 1, False), (0, 0, True)]:
        x, y = random((rows, 3)), random((other, 3), seed=1)
        assert ("accept" in python_calls(net.run, {"x": x, "y": y})) == is_new_plan
        np.testing.assert_array_equal(net.run({"x": x, "y": y})["z"], x + y)
        np.testing.assert_array_equal(net.execute(net.upload({"x": x, "y": y}))["z"].numpy(), x + y)
    for shapes in [((4, 3), (5, 3)), ((4, 2), (4, 2)), ((4, 3, 1), (4,))]:
        with pytest.raises(dn.DualnetError):
            net.run(dict(zip("xy", map(random, shapes), strict=True)))


def test_a_plan_that_depends_on_a_fed_value_is_chosen_anew():
    inputs = [
        helper.make_tensor_value_info(*port)
        for port in (("x", TensorProto.FLOAT, [12]), ("to", TensorProto.INT64, [2]))
    ]
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    graph = helper.make_graph([helper.make_node("Reshape", ["x", "to"], ["y"])], "g", inputs, [y])
    net = dn.load(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]), backend="cpu")
    shapes = [(3, 4), (3, 4), (6, 2)]
    assert [net.run({"x": random((12,)), "to": np.array(shape)})["y"].shape for shape in shapes] == shapes


@pytest.mark.parametrize("layout", [{}, {"format": "byxf"}, {"padding": (0, 0, 1, 1)}])
def test_declared_layouts_hold_on_later_runs(layout):
    t, x = dn.Topology(), random((2, 3, 4, 5))
    t.activation(t.input("x", dn.Layout(x.shape, **layout)), "negative", id="y", padding=layout.get("padding"))
    net = dn.Network(t, backend="cpu")
    for _ in range(2):
        for fed in ({"x": x}, net.upload({"x": x})):
            np.testing.assert_array_equal(net.run(fed)["y"], -x)
            assert net.execute(fed)["y"].layout == dn.Layout(x.shape, **layout)

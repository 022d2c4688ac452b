"""Order, outputs, constants, shared buffers, feeds and dumps."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dualnet as dn
from graphs import random

X = random((2, 4, 3, 5))


def diamond():
    """Added from the last primitive to the first."""
    t = dn.Topology()
    t.eltwise(["left", "right"], "sum", id="sum")
    t.scale("x", "two", id="right")
    t.activation("x", "relu", id="left")
    t.activation("left", "negative", id="side")
    t.data(np.float32([2]), id="two")
    t.input("x", X.shape)
    return t


DIAMOND = {"sum": X.clip(0) + 2 * X, "right": 2 * X, "left": X.clip(0), "side": -X.clip(0), "two": [2], "x": X}


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(
    ("options", "ids"),
    [
        ({}, ["sum", "side"]),
        ({"outputs": ["left", "x", "two", "sum"]}, ["left", "x", "two", "sum"]),
        ({"debug": True}, list(DIAMOND)),
    ],
)
def test_a_run_returns_exactly_the_outputs(backend, optimize, options, ids):
    net = dn.Network(diamond(), backend=backend, optimize=optimize, **options)
    results = net.run({"x": X})
    assert list(results) == list(net.outputs) == ids
    for id in ids:
        assert_array_equal(results[id], DIAMOND[id])


def computed(net):
    return {id for step in net.explain().steps for id in step.nodes}


def test_trimming_drops_work_but_no_input(backend):
    t = diamond()
    t.softmax(t.input("other", (1, 3)), id="unwanted")
    net = dn.Network(t, backend=backend, outputs=["left"], optimize=False)
    assert computed(net) == {"left"}
    assert list(net.run({"x": X, "other": np.zeros((1, 3))})) == ["left"]


@pytest.mark.parametrize("optimize", [True, False])
def test_weights_from_a_constant_subgraph_are_computed_when_building(backend, optimize):
    t, half = dn.Topology(), random((3, 2, 1, 1))
    weights = t.concatenation([t.activation(half, "square"), t.reorder(half, format="yxfb")])
    t.convolution(t.input("x", X.shape), weights, id="conv")
    net = dn.Network(t, backend=backend, optimize=optimize)
    assert computed(net) <= {"conv"}
    expected = np.einsum("oc,bcyx->boyx", np.concatenate([half**2, half], 1)[:, :, 0, 0].astype(float), X)
    assert_allclose(net.run({"x": X})["conv"], expected, atol=1e-5)


def test_a_graph_needs_no_inputs_and_its_results_belong_to_the_caller(backend):
    t = dn.Topology()
    t.activation(t.data(X), "abs", id="out")
    net = dn.Network(t, backend=backend)
    net.run()["out"][...] = 0
    assert_array_equal(net.run({})["out"], abs(X))


def test_prior_box_does_not_compute_its_input(backend):
    t = dn.Topology()
    t.prior_box(t.softmax(t.input("x", X.shape), id="features"), 100, [10], id="boxes")
    assert computed(dn.Network(t, backend=backend, optimize=False)) <= {"boxes"}


@pytest.mark.parametrize("format", ["bfyx", "byxf"])
@pytest.mark.parametrize("optimize", [True, False])
def test_an_inner_reshape_or_crop_adds_no_step(native_backend, format, optimize):
    t = dn.Topology()
    x = t.activation(t.input("x", dn.Layout(X.shape, format=format)), "relu", id="first")
    t.activation(t.crop(t.reshape(x, (1, 6, 10, 2)), (1, 3, 4, 2), (0, 1, 2, 0)), "negative", id="last")
    steps = dn.Network(t, backend=native_backend, optimize=optimize).explain().steps
    assert [step.nodes for step in steps] == [("first",), ("last",)]


def test_producers_write_straight_into_a_concatenation(native_backend):
    t = dn.Topology()
    x = t.input("x", X.shape)
    t.concatenation([t.activation(x, "relu", id="a"), t.activation(x, "abs", id="b")], id="joined")
    assert [step.nodes for step in dn.Network(t, backend=native_backend).explain().steps] == [("a",), ("b",)]


def test_shared_buffers_never_show(backend):
    t = dn.Topology()
    a = t.activation(t.input("x", X.shape), "relu", id="a")
    twice = t.concatenation([a, "x", a], id="twice")
    t.concatenation([t.crop(twice, X.shape, (0, 2, 0, 0)), a], "b", id="again")
    t.reshape(a, X.shape, id="same")
    results = dn.Network(t, backend=backend, outputs=["a", "same", "twice", "again", "x"]).run({"x": X})
    joined = np.concatenate([X.clip(0), X, X.clip(0)], 1)
    expected = [X.clip(0), X.clip(0), joined, np.concatenate([joined[:, 2:6], X.clip(0)]), X]
    for got, want in zip(results.values(), expected, strict=True):
        assert_array_equal(got, want)
        assert not np.shares_memory(got, X)
        got[...] = np.nan  # which no later output may see


def test_a_map_between_two_producers_settles(backend):
    """LRN reads an activation directly and a pool through views, and the passes must choose one to fuse with."""
    t = dn.Topology()
    t.lrn(t.activation(t.input("x", X.shape), "relu"), 1, 2, 1, 1, id="out")
    assert_allclose(dn.Network(t, backend=backend).run({"x": X})["out"], X.clip(0) / (2 + X**2), atol=1e-6)


def test_a_long_chain_needs_no_deep_stack():
    t = dn.Topology()
    for number in reversed(range(1500)):
        t.scale(f"n{number}", 1, 1, id=f"n{number + 1}")
    t.input("n0", (1,))
    assert dn.Network(t, backend="reference", optimize=False).run({"n0": [0.0]})["n1500"] == 1500


def test_a_topology_keeps_copies_and_can_be_copied():
    t, factor, shape = dn.Topology(), np.ones(4), [2, 4, 15, 1]
    t.reshape(t.scale(t.input("x", X.shape), factor), shape, id="out")
    snapshot = copy.copy(t)
    factor[:], shape[:] = 0, [1]
    t.softmax("out")
    for twin in (snapshot, pickle.loads(pickle.dumps(snapshot))):
        assert_array_equal(dn.Network(twin, backend="reference").run({"x": X})["out"], X.reshape(2, 4, 15, 1))


def test_ids_may_look_like_inner_names():
    t = dn.Topology()
    t.activation(t.input("x", dn.Layout(X.shape, format="byxf")), "abs", id="x:values")
    t.activation("x", "negative", id="x:values:buffer")
    results = dn.Network(t, backend="reference").run({"x": X})
    assert_array_equal(list(results.values()), [abs(X), -X])


def test_tensors_of_other_ranks(backend):
    t, x, weights = dn.Topology(), random((3, 6)), random((2, 6))
    product = t.reshape(t.fully_connected(t.input("x", x.shape), weights), (0, -1))
    t.softmax(t.concatenation([product, t.scale("x", 2)], axis=-1), id="out")
    powers = np.exp(np.hstack([x.astype(float) @ weights.T, 2 * x]))
    got = dn.Network(t, backend=backend).run({"x": x})["out"]
    assert_allclose(got, powers / powers.sum(1, keepdims=True), rtol=1e-5)


def test_an_array_in_place_of_an_id_takes_the_type_beside_it():
    t = dn.Topology()
    x = t.input("x", dn.Layout((1, 1, 1, 2), "i32"))
    t.concatenation([[[[[16777217.0]]]], t.eltwise([x, 3], "prod")], "x", id="out")
    got = dn.Network(t, backend="reference").run({"x": [[[[1, -2]]]]})["out"]
    assert_array_equal(got.ravel(), np.int32([16777217, 3, -6]), strict=True)


def test_a_custom_op_sees_logical_order_and_keeps_the_format():
    t, layout = dn.Topology(), dn.Layout(X.shape, format="yxfb", padding=(0, 1, 0, 1))
    running = dn.CustomOp("running", lambda x, axis: x.cumsum(axis), attributes={"axis": 0})
    t.custom(running, [t.input("x", layout)], {"axis": 3}, id="out")
    result = dn.Network(t, backend="reference").execute({"x": X})["out"]
    assert result.layout == dn.Layout(X.shape, format="yxfb")
    assert_allclose(result.numpy(), X.cumsum(3))


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, "'x' was not fed"),
        ({"x": X, "left": X}, "there is no input 'left'"),
        ({"x": X[:1]}, "input 'x': it needs shape 2x4x3x5, but got 1x4x3x5"),
        ({"x": X.astype(int)}, "input 'x': it needs floats"),
        ({"x": dn.Tensor(dn.Layout(X.shape, format="byxf"), X)}, "input 'x': it is declared as"),
        ({"x": dn.Tensor(dn.Layout(X.shape, "f16"), X)}, "input 'x': it is declared as"),
        (X, "feeds are a dict"),
    ],
)
def test_bad_feeds_are_named(feeds, message):
    with pytest.raises(dn.DualnetError, match=message):
        dn.Network(diamond(), backend="reference").run(feeds)


@pytest.mark.parametrize("mode", ["max", "bilinear"])
@pytest.mark.parametrize("image", [2, -2, np.nan])
def test_a_region_of_an_image_that_is_not_there_is_an_error(backend, mode, image):
    t = dn.Topology()
    t.roi_pooling(t.input("x", X.shape), t.input("regions", (1, 5, 1, 1)), 2, mode=mode, id="pool")
    with pytest.raises(dn.DualnetError, match=r"'pool'.*outside the range"):
        dn.Network(t, backend=backend).run({"x": X, "regions": np.reshape([image, 0, 0, 1, 1.0], (1, 5, 1, 1))})


def test_each_pass_is_dumped_as_graphviz(tmp_path):
    t = dn.Topology()
    t.activation(t.scale(t.input("x", X.shape), 2, id='say "hi"\n\\'), "relu", id="last")
    dn.Network(t, backend="reference", dump_dir=tmp_path / "new", crosscheck="off")
    dumps = {path.stem.split("_", 2)[2]: path.read_text() for path in (tmp_path / "new").glob("*.dot")}
    assert r'node0 [label="mul\nsay \"hi\"\\n\\"]' in dumps["traced"]
    assert "node0 -> node1" in dumps["traced"]
    assert "node1" not in dumps["fuse"]
    (tmp_path / "file").touch()
    with pytest.raises(dn.DualnetError, match="cannot write graph dumps"):
        dn.Network(t, backend="reference", dump_dir=tmp_path / "file")

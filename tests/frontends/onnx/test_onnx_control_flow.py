"""Branches, loops, sequences and functions."""

import numpy as np
import pytest
from onnx import AttributeProto, helper

import dualnet as dn
from dualnet.errors import LimitError, ModelError
from frontends.onnx.build import agree, assert_all_close, declare, floats, graph, ints, load, model, node, peer, run
from graphs import assert_close, random

X, YES, ZERO = random((3, 4)), np.array(True), np.array(0)


def branch(condition, output, then, otherwise):
    """Each side is a list of nodes, of which the last gives the result."""
    bodies = (graph(nodes, {}, nodes[-1].output[0]) for nodes in (then, otherwise))
    return node("If", condition, output, **dict(zip(("then_branch", "else_branch"), bodies, strict=True)))


def test_nested_branches_follow_fed_and_computed_conditions(backend):
    inner = branch("flag", "inner", [node("Neg", "shifted", "t")], [node("Concat", "shifted,x", "t", axis=0)])
    nodes = [
        node("Add", "x,x", "shifted"),
        node("ReduceSum", "shifted", "total", keepdims=0),
        node("Less", "total,zero", "negative"),
        branch("negative", "chosen", [inner], [node("Relu", "x", "t")]),
        node("Exp", "chosen"),
    ]
    x = np.abs(random((9, 9)))  # too large to be read while planning
    proto = model(nodes, {"x": x, "flag": YES}, "y", {"zero": np.float32(0)})
    with load(proto, backend) as net:
        for sign, flag in [(1, True), (-1, True), (-1, False), (1, False), (-1, True)]:
            feeds = {"x": x * sign, "flag": np.array(flag)}
            assert_all_close(list(net.run(feeds).values()), peer(proto, feeds))


def test_the_branch_not_taken_may_be_wrong_for_these_shapes():
    nodes = [branch("flag", "y", [node("Relu", "x", "t")], [node("MatMul", "x,x", "t", name="square")])]
    with load(model(nodes, {"x": X, "flag": YES})) as net:
        assert_close(net.run({"x": X, "flag": YES})["y"], X.clip(0))
        with pytest.raises(ModelError, match="MatMul 'square'"):
            net.run({"x": X, "flag": ~YES})


def doubling_loop(inputs):
    """Doubles a value and adds a row of x, while its sum is below 50. It also collects each turn's value."""
    body = [
        node("Mod", "i,three", "row"),
        node("Gather", "x,row", "addend"),
        node("Sum", "v,v,addend", "next"),
        node("ReduceSum", "next", "total", keepdims=0),
        node("Less", "total,limit", "again"),
        node("Identity", "next", "item"),
    ]
    outputs = [declare("again", YES), declare("next", X), declare("item", X, [4])]
    body = graph(body, {"i": ZERO, "going": YES, "v": X}, outputs, {"limit": np.float32(50)})
    body.input[0].CopyFrom(declare("i", ZERO, []))
    body.input[1].CopyFrom(declare("going", YES, []))
    constants = {"three": np.array(3), "start": floats(0, 0, 0, 0)}
    return model([node("Loop", inputs, "last,all", body=body)], {"x": X, "n": ZERO, "go": YES}, "last,all", constants)


@pytest.mark.parametrize(
    ("inputs", "turns", "go"),
    [
        ("n,go,start", 2, True),
        ("n,go,start", 99, True),
        ("n,go,start", 0, True),
        ("n,go,start", 5, False),
        (",go,start", 0, True),
    ],
)
def test_loops_end_by_count_or_by_condition(backend, inputs, turns, go):
    agree(doubling_loop(inputs), {"x": np.abs(X), "n": np.array(turns), "go": np.array(go)}, backend)


def test_a_loop_without_a_condition_runs_its_full_count():
    _, values = run(doubling_loop("n,,start"), {"x": np.abs(X), "n": np.array(20), "go": YES})
    assert values.shape == (20, 4)


@pytest.mark.parametrize("inputs", ["n,go,start", ",go,start", "n,,start", ",,start"])
def test_an_endless_loop_meets_the_limit(inputs):
    feeds = {"x": X * 0, "n": np.array(2**62), "go": YES}
    with pytest.raises(LimitError, match=r"Loop 'last'.*iterations="):
        run(doubling_loop(inputs), feeds, limits=dn.Limits(iterations=30))


def test_a_loop_may_grow_a_tensor_and_a_sequence(backend):
    steps = [node("Identity", "c", "c2"), node("Concat", "t,x", "t2", axis=0), node("SequenceInsert", "s,t2", "s2")]
    body = graph(steps, {}, "c2,t2,s2")
    sequence = helper.make_tensor_sequence_value_info("s", 1, None)
    body.input.extend([declare("i", ZERO, []), declare("c", YES, []), declare("t", X), sequence])
    nodes = [
        node("SequenceEmpty", "", "none"),
        node("Loop", "n,yes,x,none", "grown,items", body=body),
        node("ConcatFromSequence", "items", axis=0),
    ]
    feeds = {"x": X, "n": np.array(3)}
    agree(model(nodes, feeds, "grown,items,y", {"yes": YES}), feeds, backend)


def test_scan_follows_axes_and_directions(backend):
    results = [declare("s2", X, [4]), declare("out", X, [4])]
    body = graph([node("Sum", "s,a,b", "s2"), node("Mul", "s2,a", "out")], {"s": X, "a": X, "b": X}, results)
    ways = {
        "scan_input_axes": [0, -1],
        "scan_input_directions": [0, 1],
        "scan_output_axes": [1],
        "scan_output_directions": [1],
    }
    feeds = {"s": X[0], "a": X, "b": X.T * 2}
    agree(
        model([node("Scan", "s,a,b", "last,y", body=body, num_scan_inputs=2, **ways)], feeds, "last,y"), feeds, backend
    )


def function(name, inputs, outputs, nodes, **keywords):
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("own", 1)]
    return helper.make_function("own", name, inputs.split(","), outputs.split(","), nodes, opsets, **keywords)


def referring(inner, **names):
    for name, outer in names.items():
        inner.attribute.append(AttributeProto(name=name, ref_attr_name=outer, type=AttributeProto.FLOAT))
    return inner


def test_functions_take_attributes_defaults_and_absent_inputs():
    leak = [referring(node("LeakyRelu", "x", "t"), alpha="slope"), node("Clip", "t,low")]
    twice = [referring(node("own.Leak", "x", "t"), slope="first"), node("own.Leak", "t,low")]
    functions = [
        function("Leak", "x,low", "y", leak, attribute_protos=[helper.make_attribute("slope", 0.5)]),
        function("Twice", "x,low", "y", twice, attributes=["first"]),
    ]
    nodes = [node("own.Twice", "x,floor", "t", first=0.25), node("own.Twice", "x"), node("own.Leak", "x", "low")]
    proto = model(nodes, {"x": X}, "t,y,low", {"floor": np.float32(-0.1)}, functions=functions)
    expected = [np.where(X < 0, X * slope, X).clip(low) for slope, low in ((0.125, -0.1), (0.25, -9), (0.5, -9))]
    assert_all_close(run(proto, {"x": X}), expected)


def test_a_function_has_its_own_opset_and_overloads():
    old = function("F", "x", "y", [node("Softmax", "x", axis=0)])
    old.opset_import[0].version = 11
    other = function("F", "x", "y", [node("Neg", "x")], overload="negative")
    proto = model(
        [node("own.F", "x"), node("own.F", "x", "z", overload="negative")], {"x": X}, "y,z", functions=[old, other]
    )
    assert_all_close(run(proto, {"x": X}), [np.exp(X) / np.exp(X).sum(), -X])


def test_a_recursive_function_meets_the_limit():
    with pytest.raises(LimitError, match="nesting="):
        load(model([node("own.F", "x")], {"x": X}, functions=[function("F", "x", "y", [node("own.F", "x")])]))


def test_functions_that_multiply_are_counted_before_they_are_inlined():
    levels = [
        function(f"F{i}", "x", "y", [node(f"own.F{i + 1}", "x", "t"), node(f"own.F{i + 1}", "t")]) for i in range(30)
    ]
    with pytest.raises(LimitError, match="nodes="):
        load(model([node("own.F0", "x")], {"x": X}, functions=levels))


def test_subgraphs_nest_up_to_the_limit():
    nodes = [node("Neg", "x", "y0")]
    for level in range(1, 6):
        nodes = [branch("flag", f"y{level}", nodes, [node("Identity", "x", "t")])]
    feeds = {"x": X, "flag": YES}
    assert_close(run(model(nodes, feeds, "y5"), feeds, limits=dn.Limits(nesting=5))[0], -X)
    with pytest.raises(LimitError, match="nesting="):
        load(model(nodes, feeds, "y5"), limits=dn.Limits(nesting=4))


def test_an_op_that_the_standard_defines_follows_changing_shapes(backend):
    proto = model([node("Attention", "q,k,k", is_causal=1)], {"q": X, "k": X}, opset=23)
    with load(proto, backend) as net:
        for length in (3, 7, 3):
            feeds = {"q": random((2, 4, length, 8)), "k": random((2, 2, length, 8))}
            assert_all_close(list(net.run(feeds).values()), peer(proto, feeds))


def test_shapes_may_depend_on_data(backend):
    nodes = [
        node("Greater", "x,zero", "positive"),
        node("NonZero", "positive", "places"),
        node("Transpose", "places", "pairs"),
        node("GatherND", "x,pairs", "picked"),
        node("Shape", "picked", "count"),
        node("Min", "count,two", "k"),
        node("TopK", "picked,k", "y,order"),
    ]
    proto = model(nodes, {"x": X}, "y,order", {"zero": np.float32(0), "two": ints(2)})
    with load(proto, backend) as net:
        for x in (X, -X, -np.abs(X), X):
            np.testing.assert_array_equal(net.run({"x": x})["y"], np.sort(x[x > 0])[::-1][:2], strict=True)

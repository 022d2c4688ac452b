"""Loops run inside the backend where their turns are alike, and give ONNX Runtime's results whether they are or not."""

import numpy as np
import onnx.parser
import pytest

import dualnet as dn
from dualnet.errors import InputError
from dualnet.planning import plan
from frontends.onnx.build import agree, ints, load, single
from frontends.tflite import cases, files
from graphs import random

CONSTANTS = {
    "w": random((8, 8)) / 3,
    "start": random((1, 8)),
    "yes": np.array(True),
    "seven": np.array(7),
    "limit": np.float32(30),
    **{name: ints(value) for value, name in enumerate(["zero", "one", "two", "three"])},
}
HEAD = "(int64 i, bool go, float[1, 8] h) => (bool on, float[1, 8] next, float[] item)"
GO, AT = "on = Identity(go)", "a = Unsqueeze(i, zero)"
ROW = f"{AT} b = Add(a, one) row = Slice(x, a, b)"
STEP = "p = MatMul(h, w) s = Add(p, row) next = Tanh(s) item = Identity(next)"
ALIKE = {
    "slice by the turn": f"on = Identity(go) {ROW} {STEP}",
    "gather by the turn": f"on = Constant<value = bool {{1}}>() row = Gather(x, i) {STEP}",
    "backward": f"{GO} a = Sub(count, i) b = Unsqueeze(a, zero) c = Sub(b, one) row = Slice(x, c, b) {STEP}",
    "passes on": "on = Identity(go) next = Tanh(h) item = Identity(h)",
}
UNLIKE = {
    "ends by its data": f"""{ROW} m = Abs(row) next = Add(h, m) t = ReduceSum<keepdims=0>(next)
        on = Less(t, limit) item = Neg(t)""",
    "ends by the turn": f"on = Less(i, seven) {ROW} {STEP}",
    "ragged": f"{GO} {AT} b = Add(a, three) r = Slice(x, a, b) row = ReduceSum(r, zero) {STEP}",
    "growing": f"{GO} {AT} b = Add(a, one) r = Slice(x, zero, b) row = ReduceSum(r, zero) {STEP}",
    "branches": f"""on = Identity(go) early = Less(i, seven) r = Gather(x, i) row = If(early)<
        then_branch = a () => (float[8] u) {{u = Neg(r)}}, else_branch = b () => (float[8] v) {{v = Abs(r)}}> {STEP}""",
}


def looping(nodes):
    text = f"g (float[n, 8] x, int64 count) => (float[] y, float[] all) {{{nodes}}}"
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in CONSTANTS.items())
    return proto


def over_rows(body):
    return looping(f"y, all = Loop<body = turn {HEAD} {{{body}}}>(count, yes, start)")


def feeds(rows):
    return {"x": random((rows, 8)), "count": np.array(rows)}


@pytest.fixture
def single_runs(monkeypatch):
    calls, run = [], plan._run
    monkeypatch.setattr(plan, "_run", lambda *arguments: calls.append(None) or run(*arguments))
    return calls


@pytest.mark.parametrize("name", ALIKE | UNLIKE)
def test_results(name, native_backend):
    for rows in (1, 2, 41):
        agree(over_rows((ALIKE | UNLIKE)[name]), feeds(rows), native_backend)


@pytest.mark.parametrize("name", ALIKE)
def test_turns_that_are_alike_need_no_python_and_a_new_length_no_plan(name, native_backend, plans, single_runs):
    with load(over_rows(ALIKE[name]), native_backend) as net:
        net.run(feeds(50))
        built = len(plans)
        net.run(feeds(61))
    assert len(plans) == built <= 4
    assert len(single_runs) <= 4


def test_a_loop_that_ends_by_its_data_takes_many_turns_at_a_time(single_runs):
    with load(over_rows(UNLIKE["ends by its data"]), "cpu") as net:
        assert 100 < len(net.run({"x": random((999, 8)) / 30, "count": np.array(999)})["all"]) < 999
    assert len(single_runs) <= 2


def test_appending_to_a_sequence_is_as_cheap_as_a_scan_output(native_backend, plans, single_runs):
    proto = looping("""first = SequenceConstruct(start)
        items = Loop<body = turn (int64 i, bool go, seq(float[1, 8]) some) => (bool on, seq(float[1, 8]) more) {
            on = Identity(go) a = Unsqueeze(i, zero) row = Gather(x, a) more = SequenceInsert(some, row)
        }>(count, yes, first) all = ConcatFromSequence<axis=0>(items) y = Neg(all)""")
    agree(proto, feeds(5), native_backend)
    with load(proto, native_backend) as net:
        net.run(feeds(50))
        built = len(plans)
        net.run(feeds(61))
    assert len(plans) == built
    assert len(single_runs) <= 6


def test_an_index_out_of_range_in_a_late_turn_names_its_node(native_backend):
    with load(over_rows(ALIKE["gather by the turn"]), native_backend) as net:
        net.run(feeds(20))
        with pytest.raises(InputError, match=r"Gather 'row'.*-30 to 29"):
            net.run({"x": random((30, 8)), "count": np.array(40)})


def test_the_first_turns_are_cross_checked_and_the_rest_run_natively(single_runs):
    with dn.load(over_rows(ALIKE["slice by the turn"]), backend="opencl", crosscheck="first") as net:
        net.run(feeds(200))
        assert len(single_runs) < 20
        assert net.crosscheck(feeds(9)).ok


@pytest.mark.parametrize(("kind", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_recurrent_layer_has_the_same_plans_for_every_length(kind, gates, native_backend, plans, single_runs):
    weights = [random((2, gates * 4, size)) / 2 for size in (2, 4)]
    proto, _ = single(kind, random((1,)), *weights, outputs=2, hidden_size=4, direction="bidirectional")
    agree(proto, {"x0": random((37, 3, 2))}, native_backend)
    with load(proto, native_backend) as net:
        for shape in [(100, 2), (1000, 3), (7, 4)]:
            net.run({"x0": random((*shape, 2))})
    assert len(plans) <= 2 * (7 if net.device.type == "gpu" else 6)
    assert len(single_runs) <= 4 * 3


def test_a_tflite_layer_has_the_same_plans_for_every_length(native_backend, plans, single_runs):
    weights = [*cases.lstm_weights(0, peepholes=True), *cases.lstm_weights(1, coupled=True)]
    states = [cases.state(2, 4) for _ in range(4)]
    settings = files.options("BidirectionalSequenceLSTM", timeMajor=False, fusedActivationFunction=files.TANH)
    inputs = [files.fed((2, 5, 3), name="x", shapeSignature=[2, -1, 3]), *weights, *states, *[None] * 9]
    file = files.single("BIDIRECTIONAL_SEQUENCE_LSTM", inputs, settings, ["float32"] * 2)
    with files.load(file, native_backend) as net:
        for steps in (37, 7, 20):
            given = {"x": random((2, steps, 3))}
            files.assert_matches(net.run(given), files.litert(file, given))
        built = len(plans)
        net.run({"x": random((2, 50_000, 3))})
    assert built <= 7
    assert len(plans) - built <= (net.device.type == "gpu")  # whose tiles follow the class of a product's rows
    assert len(single_runs) <= 4 * 3


def test_a_grus_weights_are_constants_in_its_loop(plans):
    """Else each turn packs them again."""
    arrays = {"x0": random((9, 1, 4)), "x1": random((1, 24, 4)), "x2": random((1, 24, 8))}
    graph = onnx.parser.parse_graph("gru (float[9, 1, 4] x0) => (float[] y) {y = GRU<hidden_size = 8>(x0, x1, x2)}")
    graph.initializer.extend(onnx.numpy_helper.from_array(arrays.pop(name), name) for name in ("x1", "x2"))
    net = dn.load(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 21)]), backend="cpu")
    net.run(arrays)
    products = [node for made in plans for node in made().graph.nodes if "MatMul" in node.op.label]
    assert len(products) == 3 and all(node.inputs[1].constant for node in products)

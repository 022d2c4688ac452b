"""The options that change what a session computes or reports."""

import json
import pickle
import queue
import threading
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import dualnet as dn
from dualnet import session as ort
from dualnet.errors import InputError
from dualnet.session import process
from frontends.onnx.build import assert_all_close, model, node
from graphs import assert_close, random

X, WEIGHTS = random((2, 3)), random((3, 2000))
CPU = ["CPUExecutionProvider"]


def parse(text, **constants):
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {text}')
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in constants.items())
    return proto


def dense():
    return parse("g (float[batch, 3] x) => (float[batch, 2000] y) { [layer] y = MatMul(x, w) }", w=WEIGHTS)


def replacing(engine, **arrays):
    options, values = engine.SessionOptions(), [engine.OrtValue.ortvalue_from_numpy(x) for x in arrays.values()]
    for name, value in zip(arrays, values, strict=True):
        options.add_initializer(name, value)
    return options, values


def test_an_added_initializer_takes_the_files_place():
    content, other = dense().SerializeToString(), WEIGHTS + 1
    for engine in (onnxruntime, ort):
        options, _alive = replacing(engine, w=other)
        session = engine.InferenceSession(content, options, CPU)
        assert_close(session.run(None, {"x": X})[0], X @ other)
    assert_close(pickle.loads(pickle.dumps(session.network)).run({"x": X})["y"], X @ other)
    with pytest.raises(InputError, match="replaced initializers cannot be checked"):
        dn.crosscheck(content, {"x": X}, ("cpu", "onnxruntime"), initializers={"w": other})
    with pytest.raises(InputError, match=r"'w' is float32\[3x2000\], but its replacement is float32\[2x3\]"):
        ort.InferenceSession(content, replacing(ort, w=X)[0], CPU)
    with pytest.warns(dn.DualnetWarning, match=r"no initializers named \['v'\]"):
        ort.InferenceSession(content, replacing(ort, v=X)[0], CPU)


def test_initializers_inside_branches_and_constants_are_replaced():
    proto = parse("""g (bool c) => (float[1] y) { k = Constant <value = float[1] {1}> ()
        y = If (c) <then_branch = t () => (float[1] a) <float[1] w = {2}> { a = Add(w, k) },
                    else_branch = e () => (float[1] b) { b = Neg(k) }> }""")
    arrays = {"w": np.float32([20]), "k": np.float32([300])}
    network = dn.load(proto, backend="reference", initializers=arrays)
    arrays["w"][0] = 0
    assert [network.run({"c": np.array(c)})["y"].item() for c in (True, False)] == [320, -300]


def test_external_initializers_stand_in_for_a_missing_side_file():
    proto, options = dense(), ort.SessionOptions()
    onnx.external_data_helper.set_external_data(proto.graph.initializer[0], "missing.bin")
    proto.graph.initializer[0].ClearField("raw_data")
    options.add_external_initializers(["w"], [ort.OrtValue.ortvalue_from_numpy(WEIGHTS)])
    assert_close(ort.InferenceSession(proto.SerializeToString(), options, CPU).run(None, {"x": X})[0], X @ WEIGHTS)


@pytest.mark.parametrize(("way", "key"), [("name", "batch"), ("denotation", "DATA_BATCH")])
def test_a_free_size_can_be_fixed(way, key):
    proto, shapes = dense(), []
    proto.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    for engine in (onnxruntime, ort):
        options = engine.SessionOptions()
        getattr(options, f"add_free_dimension_override_by_{way}")(key, 5)
        session = engine.InferenceSession(proto.SerializeToString(), options, CPU)
        shapes.append([arg.shape for arg in session.get_inputs() + session.get_outputs()])
    assert shapes[0] == shapes[1] == [[5, 3], [5, 2000]]
    with pytest.raises(InputError, match="needs shape 5x3"):
        session.run(None, {"x": X})


def test_shapes_that_the_file_leaves_out_are_inferred():
    proto = parse(
        """g (float[batch, 3] x) => (float[batch, width] y, float[?, ?] pooled, z, some, float[batch, 3] same) {
            y = MatMul(x, w)  pooled = ReduceSum(y, axes)  z = Transpose(y)  some = NonZero(x)  same = Relu(x) }""",
        w=WEIGHTS,
        axes=np.array([1]),
    )
    ours, theirs = (engine.InferenceSession(proto.SerializeToString(), providers=CPU) for engine in (ort, onnxruntime))
    described = [[(arg.type, arg.shape) for arg in side.get_outputs()] for side in (ours, theirs)]
    assert described[0] == described[1]
    assert [shape for _, shape in described[0][1:4]] == [["batch", 1], [2000, "batch"], [2, None]]


def test_only_the_named_outputs_are_computed(native_backend):
    feeds = {"x": X, "index": np.array([9])}
    proto = model([node("Neg", "x"), node("Gather", "x,index", "row"), node("Abs", "x", "z")], feeds, "y,row,z")
    session = ort.InferenceSession(proto, backend=native_backend)
    for _ in range(2):
        assert_all_close(session.run(["z", "y", "z"], feeds), [abs(X), -X, abs(X)])
    assert [step.nodes for step in session.network.explain(feeds, outputs=["y"]).steps] == [("y",)]
    with pytest.raises(dn.DualnetError, match="'row'"):
        session.run(None, feeds)


def test_a_part_of_the_outputs_can_be_asked_for_in_any_number_of_ways():
    names = [f"y{index}" for index in range(20)]
    proto = model(
        [node("Add", f"x,c{n}", n) for n in names],
        {"x": X},
        ",".join(names),
        {f"c{n}": np.float32(i) for i, n in enumerate(names)},
    )
    network = dn.load(proto, backend="reference")
    for index, name in enumerate(names):
        assert_all_close(list(network.run({"x": X}, outputs=[name]).values()), [X + index])
    assert len(network._engine._parts) < len(names)


def test_terminate_ends_a_loop_that_another_thread_runs():
    proto = parse("""g (float[1] x, bool go) => (float[1] y) { y = Loop ("", go, x) <body =
        b (int64 i, bool c, float[1] s) => (bool again, float[1] t) { t = Neg(s)  again = Equal(t, t) }> }""")
    session, options, done = ort.InferenceSession(proto, backend="reference"), ort.RunOptions(), queue.Queue()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    feeds = {"x": np.float32([1]), "go": np.array(True)}
    session.run_async(None, feeds, lambda *answer: done.put(answer), "mine", options)
    threading.Timer(0.2, setattr, (options, "terminate", True)).start()
    assert done.get(timeout=60) == ([], "mine", "Loop 'y': the run was ended, because RunOptions.terminate is set")
    with pytest.raises(dn.DualnetError, match="terminate"):
        session.run(None, feeds | {"go": np.array(False)}, options)
    options.terminate = False
    assert session.run(None, feeds | {"go": np.array(False)}, options)[0] == 1


def test_the_seed_decides_random_ops(monkeypatch):
    def draw(seed):
        ort.set_seed(seed)
        return ort.InferenceSession(model([node("RandomUniform", "", shape=[8])], {}), backend="reference").run(
            None, {}
        )

    monkeypatch.setattr(process, "seed", 0)
    assert draw(1)[0].tolist() == draw(1)[0].tolist() != draw(2)[0].tolist()


def test_a_profile_is_a_trace_of_runs_and_steps(tmp_path):
    proto, options = dense(), ort.SessionOptions()
    proto.graph.node[0].name = name = 'a "layer"\n</script>'
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = ort.InferenceSession(proto, options, backend="reference")
    for x in (X, X, X[:1]):
        assert_close(session.run(None, {"x": x})[0], x @ WEIGHTS)
    events = json.loads(Path(session.end_profiling()).read_text())
    timed_run = ["model_run", "step_timing", name]
    assert [event["name"] for event in events] == ["session_initialization", *timed_run, "model_run", *timed_run]
    assert all(event["ph"] == "X" and event["dur"] > 0 for event in events)
    outer, step = events[2:4]
    assert outer["ts"] <= step["ts"] <= step["ts"] + step["dur"] <= outer["ts"] + outer["dur"]
    assert session.end_profiling() == ""

    ort.InferenceSession(proto, options, backend="reference")  # the end of a session writes its profile too
    assert sorted(len(json.loads(path.read_text())) for path in tmp_path.glob("trace_*.json")) == [1, len(events)]

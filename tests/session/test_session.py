"""ONNX Runtime's calling convention and the onnx.backend interface."""

import pickle

import numpy as np
import onnxruntime
import pytest
from onnx import helper

import dualnet as dn
from dualnet import onnx_backend
from dualnet import session as ort
from dualnet.errors import BackendError, InputError, UnsupportedError
from dualnet.session import providers
from frontends.onnx.build import assert_all_close, declare, model, node, single
from graphs import assert_close, random

X, GAIN = random((2, 3)), random((3,))
CPU = ["CPUExecutionProvider"]


@pytest.fixture(scope="module")
def content():
    outputs = [declare("y", X, ["batch", 3]), declare("wide", 0.0, [None, 3])]
    proto = model([node("Mul", "x,gain"), node("Cast", "x", "wide", to=11)], {}, outputs, {"gain": GAIN})
    proto.graph.input.extend([declare("x", X, ["batch", 3]), declare("gain", GAIN, [3])])
    proto.graph.output[1].type.tensor_type.shape.dim[0].dim_param = "batch"
    proto.producer_name, proto.model_version, proto.doc_string, proto.domain = "tests", 7, "A gain.", "org.example"
    helper.set_model_props(proto, {"labels": "a\nb"})
    return proto.SerializeToString()


def test_a_session_answers_as_the_peers_does(content):
    ours, theirs = (engine.InferenceSession(content, providers=CPU) for engine in (dn, onnxruntime))
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        described = [[(arg.name, arg.type, arg.shape) for arg in getattr(side, method)()] for side in (ours, theirs)]
        assert described[0] == described[1]
    for field, value in vars(ours.get_modelmeta()).items():
        assert value == getattr(theirs.get_modelmeta(), field)
    assert ours.get_providers() == theirs.get_providers()
    for names in (None, [], ["wide"], ["wide", "y"]):
        for feeds in ({"x": X}, {"x": X.tolist(), "gain": -GAIN}):
            assert_all_close(ours.run(names, feeds), theirs.run(names, feeds))


def test_session_options_take_effect(content):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads, options.log_severity_level = 1, 1, 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    used = dn.InferenceSession(content, sess_options=options, providers=CPU).network._options
    assert (used.threads, used.optimize) == (1, False)
    options.intra_op_num_threads = -1
    assert (
        dn.InferenceSession(content, options, CPU, disabled_optimizers=["NchwcTransformer"]).network._options.threads
        is None
    )
    options.optimized_model_filepath = "optimized.onnx"
    with pytest.raises(UnsupportedError, match="optimized_model_filepath"):
        dn.InferenceSession(content, options)


def test_the_peers_own_options_cannot_be_read_in_full(content):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with pytest.warns(dn.DualnetWarning, match=r"install\(\)"):
        assert dn.InferenceSession(content, options, CPU).network._options.threads == 1


def test_what_libraries_read_from_a_session(content, tmp_path):
    (path := tmp_path / "gain.onnx").write_bytes(content)
    for source in (path, str(path), content):
        ours, theirs = (engine.InferenceSession(source, providers=CPU) for engine in (dn, onnxruntime))
        for name in ("_model_path", "_model_bytes", "_providers", "_provider_options"):
            assert getattr(ours, name) == getattr(theirs, name)
        assert [arg.name for arg in ours._sess.inputs_meta] == [arg.name for arg in theirs._sess.inputs_meta]
    assert_all_close(pickle.loads(pickle.dumps(ours)).run(None, {"x": X}), theirs.run(None, {"x": X}))


@pytest.mark.parametrize("stranger", ["Abacus", "QNNExecutionProvider"])
def test_an_unknown_provider_is_passed_over(content, stranger):
    for rest in ([], CPU):
        with pytest.warns(dn.DualnetWarning, match=f"'{stranger}' is unknown"):
            assert dn.InferenceSession(content, providers=[stranger, *rest]).get_providers() == CPU
    with pytest.raises(InputError, match="fallback is disabled"):
        dn.InferenceSession(content, providers=[stranger], enable_fallback=False)


def test_a_failing_device_gives_way_to_the_cpu_unless_that_is_disabled(content, opencl_device, monkeypatch):
    def fail(*_, **__):
        raise BackendError("the device is gone")

    session = dn.InferenceSession(content, providers=["OpenCLExecutionProvider"])
    monkeypatch.setattr(session.network, "run", fail)
    session.disable_fallback()
    with pytest.raises(BackendError):
        session.run(None, {"x": X})
    session.enable_fallback()
    with pytest.warns(dn.DualnetWarning, match="the device is gone"):
        assert_close(session.run(["y"], {"x": X})[0], X * GAIN)
    assert session.get_providers() == CPU


def test_providers_choose_the_backend(content, opencl_device, monkeypatch):
    session = dn.InferenceSession(content, providers=["OpenCLExecutionProvider"], crosscheck="off")
    assert (session.network.backend, session.get_providers()) == ("opencl", ["OpenCLExecutionProvider", *CPU])
    session.set_providers(CPU)
    assert session.network.backend == "cpu"

    monkeypatch.setattr(providers, "_gpus", lambda: [opencl_device.index])
    session.set_providers([("CUDAExecutionProvider", {"device_id": "0"}), *CPU])
    assert (session.network.device, session.get_providers()[0]) == (opencl_device, "CUDAExecutionProvider")
    assert (ort.get_device(), ort.get_available_providers()[0]) == ("GPU", "OpenCLExecutionProvider")
    with pytest.raises(InputError, match="device_id is 1"):
        session.set_providers(["CUDAExecutionProvider"], [{"device_id": 1}])


@pytest.mark.parametrize("fallback", [[], CPU])
def test_a_missing_gpu_is_reported(content, monkeypatch, fallback):
    monkeypatch.setattr(providers, "_gpus", list)
    with pytest.warns(dn.DualnetWarning, match="CUDAExecutionProvider needs a GPU"):
        session = dn.InferenceSession(content, providers=["CUDAExecutionProvider", *fallback])
    assert session.get_providers() == ort.get_available_providers() == CPU


def test_mistakes_are_named(content):
    with pytest.raises(InputError, match="must be a SessionOptions"):
        dn.InferenceSession(content, CPU)
    with pytest.raises(InputError, match=r"\['y', 'wide'\], not \['z'\]"):
        dn.InferenceSession(content, providers=CPU).run(["z"], {"x": X})


def test_the_backend_interface(content):
    prepared = onnx_backend.prepare(content)
    for inputs in (X, [X], {"x": X}):
        outputs = prepared.run(inputs)
        assert outputs[0] is outputs["y"]
        assert_close(outputs[0], X * GAIN)
    assert_close(onnx_backend.run_model(content, [X])[1], X.astype(np.float64))
    assert_close(onnx_backend.run_node(node("Clip", "x,,high"), [X, np.float32(0)])[0], X.clip(None, 0))
    assert onnx_backend.is_compatible(content)
    assert not onnx_backend.is_compatible(single("Unknown", X)[0])
    assert not onnx_backend.supports_device("TPU")


def test_a_message_lists_the_inputs_that_must_be_fed_and_counts_the_weights():
    names = [f"w{index}" for index in range(5)]
    inputs = [helper.make_tensor_value_info(name, 1, ["batch", 3] if name == "x" else [3]) for name in ("x", *names)]
    weights = [helper.make_tensor(name, 1, [3], GAIN) for name in names]
    output = helper.make_tensor_value_info("y", 1, None)
    graph = helper.make_graph([helper.make_node("Sum", ["x", *names], ["y"])], "old", inputs, [output], weights)
    with pytest.raises(InputError, match=r"the inputs are x: f32\[batch x 3\], 5 with default values$"):
        dn.load(helper.make_model(graph), backend="cpu").run({})

"""IOBinding and OrtValue, in the ways that libraries use them."""

import numpy as np
import onnxruntime
import pytest

from dualnet import session as ort
from dualnet.errors import InputError, UnsupportedError
from dualnet.ir.tensor import DeviceArray, unwrap
from frontends.onnx.build import assert_all_close, declare, model, node
from graphs import assert_close, random

X, PAST = random((2, 3)), random((4, 3))
CPU, OPENCL = ["CPUExecutionProvider"], ["OpenCLExecutionProvider"]


@pytest.fixture(scope="module")
def content():
    nodes = [node("Concat", "past,x", "present", axis=0), node("Neg", "x", "y")]
    proto = model(nodes, {}, [declare("y", X, ["new", 3]), declare("present", X, ["all", 3])])
    proto.graph.input.extend([declare("x", X, ["new", 3]), declare("past", X, ["old", 3])])
    return proto.SerializeToString()


def decode_by_address(engine, session):
    """As optimum does: flat buffers, an empty first past at a borrowed address, and one binding for all steps."""
    binding, past, seen = engine.IOBinding(session), np.empty((0, 3), np.float32), []
    for step in range(3):
        x, y, present = X * step, np.empty(6, np.float32), np.empty(past.size + 6, np.float32)
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        binding.bind_input("past", "cpu", 0, 1, past.shape, past.ctypes.data if past.size else x.ctypes.data)
        binding.bind_output("y", "cpu", 0, np.float32, [2, 3], y.ctypes.data)
        binding.bind_output("present", "cpu", 0, np.float32, [len(past) + 2, 3], present.ctypes.data)
        x += 1  # memory is read by the run, not when it is bound
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        seen += [y, past := present.reshape(-1, 3)]
    return seen


def allocate_and_clear(engine, session):
    binding, y = session.io_binding(), engine.OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32)
    binding.bind_cpu_input("x", X)
    binding.bind_ortvalue_input("past", engine.OrtValue.ortvalue_from_numpy(PAST))
    binding.bind_output("present")
    binding.bind_ortvalue_output("y", y)
    session.run_with_iobinding(binding)
    seen = [*binding.copy_outputs_to_cpu(), *(value.numpy().copy() for value in binding.get_outputs())]
    binding.clear_binding_outputs()
    binding.bind_cpu_input("x", X + 1)
    binding.bind_output("present")
    session.run_with_iobinding(binding)
    return [*seen, *binding.copy_outputs_to_cpu(), y.numpy()]


def run_on_values(engine, session):
    x = X.copy()
    values = {"x": engine.OrtValue.ortvalue_from_numpy(x), "past": engine.OrtValue.ortvalue_from_numpy(PAST)}
    values["x"].update_inplace(X * 3)
    results = session.run_with_ort_values(["present", "y"], values)
    return [x, *(value.numpy() for value in results), *session.run(None, values)]


@pytest.mark.parametrize("providers", [CPU, OPENCL])
@pytest.mark.parametrize("use", [decode_by_address, allocate_and_clear, run_on_values])
def test_bound_runs_give_the_peers_results(content, use, providers):
    expected = use(onnxruntime, onnxruntime.InferenceSession(content, providers=CPU))
    assert_all_close(use(ort, ort.InferenceSession(content, providers=providers)), expected)


@pytest.mark.parametrize("array", [X, np.array(7), np.zeros((0, 2), np.float16), np.array([True, False])])
def test_a_value_describes_itself_as_the_peers_does(array):
    ours, theirs = (engine.OrtValue.ortvalue_from_numpy(array) for engine in (ort, onnxruntime))
    for method in (
        "shape",
        "data_type",
        "element_type",
        "device_name",
        "tensor_size_in_bytes",
        "is_tensor",
        "has_value",
    ):
        assert getattr(ours, method)() == getattr(theirs, method)()
    assert ours.data_ptr() == array.ctypes.data == np.from_dlpack(ours).ctypes.data


def test_tensors_stay_on_the_device(content, monkeypatch):
    session = ort.InferenceSession(content, providers=OPENCL, crosscheck="off")
    x, past = (ort.OrtValue.ortvalue_from_numpy(array, "cuda", 0) for array in (X, PAST))
    binding, y = session.io_binding(), ort.OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32, "cuda", 0)
    binding.bind_input("x", x.device_name(), 0, np.float32, x.shape(), x.data_ptr())
    binding.bind_output("present", "cuda")
    binding.bind_output("y", y.device_name(), 0, np.float32, y.shape(), y.data_ptr())
    with monkeypatch.context() as patch:
        for step in range(3):
            binding.bind_ortvalue_input("past", past)
            session.run_with_iobinding(binding)
            past = binding.get_outputs()[0]
            assert all(isinstance(unwrap(value._data), DeviceArray) for value in (x, y, past))
            patch.setattr(type(unwrap(past._data)), "download", None)
            if step == 0:
                x.update_inplace(X + 1)
    assert past.device_name() == "cuda"
    assert_close(past.numpy(), np.concatenate([PAST, X, X + 1, X + 1]))
    assert_close(y.numpy(), -(X + 1))


def test_an_output_may_overwrite_an_input(content):
    session, x = ort.InferenceSession(content, providers=CPU), X.copy()
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_cpu_input("past", PAST)
    binding.bind_output("y", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("present")
    session.run_with_iobinding(binding)
    assert_all_close([x, binding.copy_outputs_to_cpu()[1]], [-X, np.concatenate([PAST, X])])


def test_mistakes_are_named_before_any_memory_is_written(content):
    session, y, small = ort.InferenceSession(content, providers=CPU), np.zeros_like(X), np.zeros_like(X)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_cpu_input("past", PAST)
    with pytest.raises(InputError, match="no output is bound"):
        session.run_with_iobinding(binding)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    binding.bind_output("present", "cpu", 0, np.float32, small.shape, small.ctypes.data)
    with pytest.raises(InputError, match=r"'present': it is float32\[6x3\], but the memory for it is float32\[2x3\]"):
        session.run_with_iobinding(binding)
    assert not y.any()
    with pytest.raises(InputError, match="there is no input 'z'"):
        binding.bind_cpu_input("z", X)
    with pytest.raises(InputError, match="must be an address"):
        binding.bind_input("x", "cpu", 0, np.float32, [2, 3], 0)
    with pytest.raises(UnsupportedError, match="another library's cuda memory"):
        binding.bind_input("x", "cuda", 0, np.float32, [2, 3], X.ctypes.data)

"""`install()`, each time in a process of its own."""

import subprocess
import sys

import numpy as np
import onnx

from frontends.onnx.build import single

HIDE_THE_PEER = """
import importlib.machinery, sys
class WithoutPeer(importlib.machinery.PathFinder):
    @classmethod
    def find_spec(cls, name, *rest):
        return None if name == "onnxruntime" else super().find_spec(name, *rest)
    @classmethod
    def find_distributions(cls, context):
        return (found for found in super().find_distributions(context) if found.name != "onnxruntime")
sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder)] = WithoutPeer
"""
AS_LIBRARIES_DO = """
import importlib.metadata, importlib.util, pickle
import numpy as np
import pytest
import dualnet, dualnet.session

dualnet.session.install()
dualnet.session.install()
import onnxruntime
from onnxruntime import InferenceSession, IOBinding
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from onnxruntime.transformers.io_binding_helper import TypeHelper

assert InferenceSession is dualnet.InferenceSession
assert importlib.util.find_spec("onnxruntime") and not importlib.util.find_spec("onnxruntime.quantization")
assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__
assert tuple(map(int, onnxruntime.__version__.split("."))) > (1, 16)
assert "CPUExecutionProvider" in onnxruntime.get_all_providers()
onnxruntime.preload_dlls(), onnxruntime.disable_telemetry_events(), onnxruntime.set_default_logger_severity(3)
importlib.invalidate_caches()

class Picklable(InferenceSession):
    def __getstate__(self):
        return self._model_path
    def __setstate__(self, path):
        self.__init__(path, providers=["CPUExecutionProvider"])

session = pickle.loads(pickle.dumps(Picklable("model.onnx", providers=["CPUExecutionProvider"])))
x = np.ones(2, TypeHelper.ort_type_to_numpy_type(session.get_inputs()[0].type))
assert session.run(None, {"x0": x})[0].tolist() == [-1, -1]
with pytest.raises(InvalidArgument):
    session.run(None, {"other": x})
with pytest.raises(dualnet.DualnetError, match="has taken ONNX Runtime's place"):
    dualnet.crosscheck("model.onnx", {"x0": x}, ("cpu", "onnxruntime"))
"""


def run(program, folder):
    onnx.save(single("Neg", np.ones(2, np.float32))[0], folder / "model.onnx")
    done = subprocess.run([sys.executable, "-c", program], cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_it_needs_no_onnx_runtime(tmp_path):
    assert run(HIDE_THE_PEER + AS_LIBRARIES_DO, tmp_path) == ""


def test_it_replaces_one_that_is_imported_already_and_says_so(tmp_path):
    assert "imported before install()" in run("import onnxruntime" + AS_LIBRARIES_DO, tmp_path)

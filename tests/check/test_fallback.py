"""Each way in which `auto` ends up on the CPU, and in which one node does."""

import json
import marshal
import os
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import dualnet as dn
from check.doubles import chain, gain_network, normal
from dualnet.network import engine
from dualnet.ops.determinant import Determinant
from dualnet_opencl import OpenCL
from dualnet_opencl.codegen import sources
from dualnet_opencl.device import devices, isolation
from graphs import compute, random


@pytest.fixture(autouse=True)
def nothing_reported_yet(monkeypatch):
    monkeypatch.setattr(engine, "_reported", set())


@pytest.fixture
def gpu(monkeypatch, opencl_device):
    """`auto` takes the test machine's OpenCL device for a GPU."""
    monkeypatch.setattr(OpenCL, "gpus", lambda: [replace(opencl_device, type="gpu")])


def assert_falls_back(topology, feeds, why, **options):
    """It warns once, says why in `explain`, and gives the very results of the CPU."""
    with pytest.warns(dn.DualnetWarning, match=f"(?s)running on the CPU, because .*{why}") as caught:
        net = dn.Network(topology, **options)
        results = [net.run(feeds) for _ in range(2)]
    assert (len(caught), net.backend) == (1, "cpu")
    assert "on the CPU, because" in str(net.explain(feeds))
    for name, want in dn.Network(topology, backend="cpu").run(feeds).items():
        assert all(np.array_equal(result[name], want) for result in results)


def test_auto_takes_a_working_gpu(gpu):
    topology, feeds = chain()
    net = dn.Network(topology)
    net.run(feeds)
    assert (net.backend, net.fallback) == ("opencl", None)


IN_A_NEW_PROCESS = """
import json, warnings, numpy as np, dualnet as dn
from check.doubles import chain
topology, feeds = chain()
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always", dn.DualnetWarning)
    net = dn.Network(topology, storage="texture_2d")
same = np.array_equal(net.run(feeds)["relu4"], dn.Network(topology, backend="cpu").run(feeds)["relu4"])
print(json.dumps([net.backend, net.fallback, len(caught), same]))
"""


@pytest.mark.parametrize(
    ("variables", "why"),
    [({"OCL_ICD_VENDORS": "EMPTY"}, "no OpenCL driver was found"), ({"POCL_DEVICES": "none"}, "")],
    ids=["no driver", "no device"],
)
def test_having_no_gpu_needs_no_warning(tmp_path, opencl_device, variables, why):
    if opencl_device.type == "gpu":
        pytest.skip("this machine's GPU cannot be hidden")
    variables = {key: value.replace("EMPTY", str(tmp_path)) for key, value in variables.items()}
    environment = os.environ | variables | {"PYTHONPATH": str(Path(__file__).parents[1])}
    backend, reason, warned, same = json.loads(
        subprocess.check_output([sys.executable, "-c", IN_A_NEW_PROCESS], env=environment)
    )
    assert (backend, warned, same) == ("cpu", 0, True)
    assert reason.startswith("there is no GPU") and why in reason


def test_a_driver_that_crashes_when_probed(monkeypatch):
    crash = compile("import os, signal; os.kill(os.getpid(), signal.SIGSEGV)", "probe", "exec")
    for module in (devices, isolation):
        monkeypatch.setattr(module, "probe_code", lambda: marshal.dumps(crash))
    monkeypatch.setattr(devices, "_listing", devices._listing.__wrapped__)
    assert_falls_back(*chain(), "crashed with signal 11")
    with warnings.catch_warnings(action="error"):  # a process is told only once
        assert "crashed" in dn.Network(chain()[0]).fallback
    with pytest.raises(dn.DualnetError, match=r"crashed.*strict"):
        dn.Network(chain()[0], strict=True)


def test_a_kernel_that_does_not_build(gpu, monkeypatch):
    monkeypatch.setattr(sources, "read", lambda name, read=sources.read: read(name) + "\nnot C")
    assert_falls_back(*chain(), "cannot build the kernel")
    for options in ({"backend": "opencl"}, {"strict": True}):
        with pytest.raises(dn.DualnetError, match="cannot build the kernel"):
            dn.Network(chain()[0], **options)


def test_too_little_device_memory(gpu, monkeypatch):
    runtime = dn.Network(chain()[0], backend="opencl")._engine.backend.runtime
    monkeypatch.setattr(runtime, "target", replace(runtime.target, memory_bytes=1 << 16))
    assert_falls_back(*chain(size=100), "memory")


def test_auto_keeps_tuning_and_kernels_on_the_cpu(monkeypatch, tmp_path):
    monkeypatch.setattr(OpenCL, "gpus", list)
    topology, feeds = chain((1,), features=32)  # enough for a choice of kernels at any vector width
    dn.Network(topology, tuning="tune_and_cache", tuning_file=tmp_path / "tuned.json").run(feeds)
    assert [device[:3] for device in json.loads((tmp_path / "tuned.json").read_text())["devices"]] == ["cpu"]
    with pytest.raises(dn.DualnetError, match="no_such_kernel"):
        dn.Network(topology, kernels={"conv1": "no_such_kernel"}).run(feeds)


def test_a_kernel_forced_for_a_gpu_that_fails_does_not_stop_the_cpu(gpu, monkeypatch):
    monkeypatch.setattr(sources, "read", lambda name, read=sources.read: read(name) + "\nnot C")
    assert_falls_back(*chain(), "cannot build the kernel", kernels={"conv1": "conv_direct"})


def test_a_mismatch(gpu):
    wrong = dn.CustomOp("gain", lambda x: x * 2, opencl="out[i] = in0[i] * 3.0f;")
    assert_falls_back(*gain_network(wrong), "opencl is wrong at 'gain'")


def test_an_overflow_moves_to_the_cpu_in_f32(gpu):
    assert_falls_back(*chain((30, 30, 300, 0.001)), "overflows at 'conv3'", precision="f16")


def test_tensors_on_the_device_that_was_given_up_still_serve(gpu):
    topology, feeds = gain_network(dn.CustomOp("gain", lambda x: x * 2, opencl="out[i] = in0[i] * 3.0f;"))
    net = dn.Network(topology)
    tensors = net.upload(feeds)
    with pytest.warns(dn.DualnetWarning):
        got = net.execute(tensors)["after"].numpy()
    np.testing.assert_array_equal(got, -2 * np.maximum(feeds["x"], 0))


def two_branches():
    """Two ops that OpenCL lacks, with work for it before, between and after them."""

    def halve(out, x):
        out[:] = x / 2

    t, op = dn.Topology(), dn.CustomOp("halve", lambda x: x / 2, cpu=halve)
    x = t.input("x", (1, 4, 6, 6))
    branches = [t.custom(op, [t.activation(x, name)], id=f"halve_{name}") for name in ("relu", "abs")]
    t.eltwise(branches, "sum", id="sum")
    return t, {"x": normal(1, 4, 6, 6)}


def test_nodes_that_opencl_cannot_run_move_together_and_say_why():
    topology, feeds = two_branches()
    net = dn.Network(topology, backend="opencl")
    plan = net.explain()
    assert [step.backend for step in plan.steps] == ["opencl", "opencl", "cpu", "cpu", "opencl"]
    assert str(plan).count("opencl: the custom op 'halve' has no OpenCL body") == 2
    np.testing.assert_array_equal(net.run(feeds)["sum"], dn.Network(topology, backend="cpu").run(feeds)["sum"])


def test_strict_turns_a_move_into_an_error():
    with pytest.raises(dn.DualnetError, match=r"'halve_relu'.*strict=True.*no OpenCL body"):
        dn.Network(two_branches()[0], backend="opencl", strict=True)


def test_a_plan_that_falls_back_whole_gives_each_node_its_own_input(native_backend):
    def determinants(b, unused, x, y):
        return b.add(Determinant(), y), b.add(Determinant(), x)

    arrays = [random((2, 3, 3), seed=seed) for seed in range(3)]
    for function, given in [(determinants, arrays), (lambda b, x, y: determinants(b, None, x, y), arrays[1:])]:
        got = compute(function, *given, outputs=2, backend=native_backend)
        np.testing.assert_allclose(got, np.linalg.det(np.float64(arrays[:0:-1])), atol=1e-5)

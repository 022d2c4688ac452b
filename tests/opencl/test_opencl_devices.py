"""Choosing a device, and drivers that are missing or broken."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

import dualnet as dn
from dualnet_opencl.device import devices
from network import served

OPEN = """
import dualnet as dn
print(*(d.problem for d in dn.devices() if d.backend == "opencl"))
topology = dn.Topology()
topology.activation(topology.input("x", (1,)), "relu")
try:
    dn.Network(topology, backend="opencl")
except dn.DualnetError as error:
    print(error)
"""


def with_drivers(folder):
    environment = {name: value for name, value in os.environ.items() if name != "OCL_ICD_FILENAMES"}
    environment |= {"OCL_ICD_VENDORS": str(folder), "PYOPENCL_HOME": str(folder)}
    done = subprocess.run([sys.executable, "-c", OPEN], env=environment, capture_output=True, text=True, check=True)
    return done.stdout.splitlines()


def test_without_a_driver_both_the_listing_and_the_error_say_what_to_install(tmp_path):
    listed, error = with_drivers(tmp_path)
    assert "no OpenCL driver was found" in listed
    assert "pocl-opencl-icd" in error


def test_a_driver_that_crashes_as_it_loads_does_not_take_the_process(tmp_path):
    source = b"__attribute__((constructor)) void crash(void) { *(volatile int *)0 = 0; }"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "broken.so"], input=source, check=True)
    (tmp_path / "broken.icd").write_text(f"{tmp_path / 'broken.so'}\n")
    assert ["crashed with signal 11" in line for line in with_drivers(tmp_path)] == [True, True]


@pytest.fixture
def three_devices(monkeypatch):
    real = devices.choose(None)
    kinds = [("Some CPU", "cpu", 64), ("Small GPU", "gpu", 8), ("Large GPU", "gpu", 32)]
    found = [
        replace(real, index=index, name=name, target=replace(real.target, type=kind, compute_units=units))
        for index, (name, kind, units) in enumerate(kinds)
    ]
    problems = {}
    monkeypatch.setattr(devices, "_listing", lambda: (found, []))
    monkeypatch.setattr(devices, "_trial", lambda one: (("buffer",), problems.get(one.name)))
    return problems


@pytest.mark.parametrize(
    ("wanted", "name"),
    [(None, "Large GPU"), (0, "Some CPU"), ("1", "Small GPU"), ("cpu", "Some CPU"), ("small", "Small GPU")],
)
def test_the_device_option(three_devices, wanted, name):
    assert devices.choose(wanted).name == name
    assert devices.choose(devices.describe(devices.choose(wanted))).name == name


def test_a_broken_device_is_passed_over_unless_it_is_asked_for(three_devices):
    three_devices["Large GPU"] = "a test kernel gave a wrong answer"
    assert devices.choose(None).name == "Small GPU"
    with pytest.raises(dn.DualnetError, match="Large GPU: a test kernel gave a wrong answer"):
        devices.choose(2)
    with pytest.raises(dn.DualnetError, match=r"no OpenCL device 7; the devices are 0 \(Some CPU\), 1"):
        devices.choose(7)


def test_a_laptops_discrete_gpu_comes_first(three_devices):
    found = devices._listing()[0]
    for index, integrated, units, gigabytes in ((1, True, 96, 25), (2, False, 58, 16)):
        target = replace(found[index].target, integrated=integrated, compute_units=units, memory_bytes=gigabytes << 30)
        found[index] = replace(found[index], target=target)
    assert devices.choose(None).name == devices.choose("gpu").name == "Large GPU"
    cuda, model = "CUDAExecutionProvider", served.relu().SerializeToString()
    for providers, name in ((None, "Large GPU"), ([cuda], "Large GPU"), ([(cuda, {"device_id": 1})], "Small GPU")):
        assert dn.InferenceSession(model, None, providers).network.device.name == name


def test_auto_is_shown_no_cpu_driver(three_devices):
    assert [device.name for device in devices.list_devices("gpu")] == ["Small GPU", "Large GPU"]


def test_a_storage_that_crashes_the_probe_is_left_out_and_the_rest_are_still_tried(monkeypatch, tmp_path):
    def probe(command, platform, index, *storages):
        survived = storages[: storages.index("texture_2d")] if "texture_2d" in storages else storages
        return [{"storage": name, "problem": None} for name in survived], "crashed" * (survived != storages) or None

    found = replace(devices.choose(None))
    monkeypatch.setenv("DUALNET_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(devices, "run_probe", probe)
    assert devices.describe(found).storages == ("buffer", "image_buffer", "texture_3d", "texture_array")

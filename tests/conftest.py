import os
import signal

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import dualnet as dn
from cpu.guards import guard_regions  # noqa: F401
from dualnet.planning import plan

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell makes its background jobs ignore Ctrl-C

NATIVE_BACKENDS = ["cpu", "opencl"]


@pytest.fixture(params=[*NATIVE_BACKENDS, "reference"])
def backend(request):
    return request.param


@pytest.fixture(params=NATIVE_BACKENDS)
def native_backend(request):
    return request.param


@pytest.fixture(scope="session")
def opencl_device():
    """The device that backend="opencl" takes. A missing driver is a failure, never a skip."""
    usable = [device for device in dn.devices() if device.backend == "opencl" and not device.problem]
    assert usable, "the tests need an OpenCL driver; `make test` installs one"
    return max(usable, key=lambda device: device.type == "gpu")


@pytest.fixture(autouse=True)
def verify_after_every_pass(monkeypatch):
    pipeline = plan.pipeline

    def verifying(*arguments):
        return [
            (name, lambda graph, apply=apply: (apply(graph), graph.verify())) for name, apply in pipeline(*arguments)
        ]

    monkeypatch.setattr(plan, "pipeline", verifying)

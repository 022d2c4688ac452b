import pytest

from passes.binary import emulated_warps


@pytest.fixture
def tensor_cores(monkeypatch, opencl_device):
    """The real ones on an NVIDIA GPU, and acted ones elsewhere."""
    if "NVIDIA" not in opencl_device.name:
        emulated_warps.install(monkeypatch)

"""A cache that is cold, contended, damaged or unusable costs time and nothing else."""

import os
import time

import numpy as np
import pytest

import dualnet as dn
from network import served

# The short version compiles one small kernel a process, and the long one a whole network on both backends.
FULL = """
print(all(served.is_right(dn.load(served.model(), backend=b), served.feeds()) for b in ("cpu", "opencl")))
"""
SHORT = """
t, x = dn.Topology(), served.feeds()["x"]
t.activation(t.input("x", x.shape), "abs", id="y")
print(np.array_equal(dn.Network(t, backend="cpu").run({"x": x})["y"], abs(x)))
"""


def start(folder):
    return served.start(FULL if served.FULL_SIZE else SHORT, DUALNET_CACHE_DIR=folder)


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_a_kill_then_many_cold_processes_then_every_file_cut_in_half(tmp_path):
    victim = start(tmp_path)
    while not files(tmp_path) and victim.poll() is None:
        time.sleep(0.005)
    victim.kill()
    assert victim.communicate()[0] == "", "it should have been killed while it was still compiling"
    crowded = tmp_path / "crowded" if served.FULL_SIZE else tmp_path  # the short version saves a cold start
    if served.FULL_SIZE:
        assert served.finish(start(tmp_path)) == "True"

    crowd = [start(crowded) for _ in range(8 if served.FULL_SIZE else 2)]
    assert {served.finish(process, 3000) for process in crowd} == {"True"}
    sizes = {path: path.stat().st_size for path in files(crowded) if path.suffix != ".part"}
    assert sizes

    for path, size in sizes.items():
        os.truncate(path, size // 2)
    assert served.finish(start(crowded)) == "True"
    assert all(path.stat().st_size > size // 2 for path, size in sizes.items()), "each should have been written anew"


def test_a_cache_folder_that_cannot_be_made(tmp_path, monkeypatch, native_backend):
    (tmp_path / "file").touch()
    monkeypatch.setenv("DUALNET_CACHE_DIR", str(tmp_path / "file" / "cache"))
    t, x = dn.Topology(), served.feeds()["x"]
    t.activation(t.input("x", x.shape), "asinh", id="y")
    np.testing.assert_allclose(dn.Network(t, backend=native_backend).run({"x": x})["y"], np.arcsinh(x), atol=1e-6)


def test_a_full_disk(tmp_path, monkeypatch):
    resource = pytest.importorskip("resource")
    monkeypatch.setenv("DUALNET_CACHE_DIR", str(tmp_path))
    t, x = dn.Topology(), served.feeds()["x"]
    t.activation(t.activation(t.input("x", x.shape), "atan"), "cosh", id="y")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        result = dn.Network(t, backend="cpu").run({"x": x})["y"]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    np.testing.assert_allclose(result, np.cosh(np.arctan(x)), atol=1e-6)
    assert (tmp_path / "v1" / "cpu").is_dir() and not files(tmp_path)

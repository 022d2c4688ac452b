"""Pickling, fork and spawn."""

import multiprocessing
import os
import pickle

import onnx
import pytest

import dualnet as dn
from network import served

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this platform cannot fork")


def test_a_network_pickles_with_its_options_after_its_file_has_gone(backend, tmp_path):
    onnx.save(served.model(), tmp_path / "model.onnx")
    net = dn.load(tmp_path / "model.onnx", backend=backend, outputs=["logits"], precision="f16")
    (tmp_path / "model.onnx").unlink()
    twin = pickle.loads(pickle.dumps(net))
    assert (twin.backend, list(twin.outputs)) == (backend, ["logits"])
    assert served.same(twin.run(served.feeds()), net.run(served.feeds()))


def test_side_files_are_found_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(served.model(), "model.onnx", save_as_external_data=True, location="weights.bin")
    net = dn.load("model.onnx", backend="reference")
    monkeypatch.chdir(tmp_path.parent)
    assert served.is_right(pickle.loads(pickle.dumps(net)), served.feeds())


def test_what_is_pickled_is_what_was_loaded():
    t, proto = dn.Topology(), served.model()
    t.activation(t.input("x", served.SHAPES[0]), "abs", id="y")
    built, loaded = dn.Network(t, backend="reference"), dn.load(proto, backend="reference")
    t.activation("y", "negative", id="z")
    proto.graph.node[1].op_type = "Tanh"
    assert list(pickle.loads(pickle.dumps(built)).outputs) == ["y"]
    assert served.is_right(pickle.loads(pickle.dumps(loaded)), served.feeds())
    loaded.close()
    with pytest.raises(dn.DualnetError, match="closed"):
        pickle.dumps(loaded)


def test_spawn(native_backend):
    net = dn.load(served.model(), backend=native_backend)
    expected = net.run(served.feeds())
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert served.same(pool.apply_async(net.run, [served.feeds()]).get(300), expected)


FORK = """
import multiprocessing, threading
net = dn.load(served.model(), backend=sys.argv[1], threads=3)
net.run(served.feeds())
stop = threading.Event()

def keep_busy():  # so that forks catch other threads planning and running
    while not stop.is_set():
        for width in range(8, 90):
            net.run(served.feeds((1, 8, 9, width)))

def child(shape):
    try:
        return served.is_right(net, served.feeds(shape))
    except dn.DualnetError as error:
        return "spawn" in str(error) and "refused"

busy = threading.Thread(target=keep_busy)
busy.start()
try:
    for shape in served.SHAPES[:6]:
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.apply_async(child, [shape]).get(300))
finally:
    stop.set()
    busy.join()
print(served.is_right(net, served.feeds()))
"""


@needs_fork
@pytest.mark.parametrize(("backend", "outcome"), [("cpu", "True"), ("opencl", "refused")])
def test_a_forked_child_is_right_or_is_told_to_spawn(backend, outcome):
    assert served.finish(served.start(FORK, backend)).split() == [outcome] * 6 + ["True"]


AUTO_AFTER_FORK = """
import dataclasses, os
from dualnet_opencl import OpenCL
device = dn.load(served.model(), backend="opencl").device
OpenCL.gpus = lambda: [dataclasses.replace(device, type="gpu")]
net = dn.load(served.model())
net.run(served.feeds())
if os.fork() == 0:
    with warnings.catch_warnings(record=True, action="always") as caught:
        print(served.is_right(net, served.feeds()), net.backend, "fork" in str(caught[0].message), flush=True)
    os._exit(0)
os.wait()
print(served.is_right(net, served.feeds()), net.backend)
"""


@needs_fork
def test_auto_moves_to_the_cpu_in_a_forked_child_only():
    assert served.finish(served.start(AUTO_AFTER_FORK)).splitlines() == ["True cpu True", "True opencl"]


CLOSE_AFTER_FORK = """
import gc, os
net = dn.load(served.model(), backend="opencl")
results, runtime = net.execute(served.feeds()), net._engine.backend.runtime
if os.fork() == 0:
    before = runtime.allocated
    net.close()
    del net, results
    gc.collect()
    sys.exit(runtime.allocated != before)
print(os.wait()[1], served.is_right(net, served.feeds()))
"""


@needs_fork
def test_a_forked_child_leaves_its_parents_device_memory_alone_and_exits_cleanly():
    assert served.finish(served.start(CLOSE_AFTER_FORK)) == "0 True"


@needs_fork
@pytest.mark.parametrize(
    ("mishap", "backend", "points"),
    [("interrupt", "cpu", 300), ("interrupt", "opencl", 200), ("kill", "cpu", 60), ("fork", "cpu", 60)],
)
def test_a_run_that_is_stopped_at_any_point_holds_up_nobody(mishap, backend, points):
    script = "from network import mishaps; mishaps.main(*sys.argv[1:])"
    assert served.finish(served.start(script, mishap, backend, points)) == "unharmed"


FROZEN = """
sys.executable, sys.frozen = sys.argv[1], True
print(dn.load(served.relu(), backend="opencl").run({"x": np.float32([-1, 2])})["y"])
"""


def test_a_frozen_program_is_not_started_as_the_probe(tmp_path):
    (program := tmp_path / "python").write_text(f"#!/bin/sh\ntouch {tmp_path}/started\n")
    program.chmod(0o755)
    assert served.finish(served.start(FROZEN, program, DUALNET_CACHE_DIR=tmp_path / "cache")) == "[0. 2.]"
    assert not (tmp_path / "started").exists()

"""Programs, memory and transfers."""

import gc
import signal
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import dualnet as dn
import dualnet_opencl
from dualnet.backend.strides import Buffer, View
from dualnet.ops.attention import Attention
from dualnet.ops.matmul import MatMul
from dualnet.ops.reduction import Normalize
from dualnet.options import Options
from dualnet.support import cache
from dualnet_opencl import OpenCL
from dualnet_opencl.codegen import sources
from dualnet_opencl.driver import native, programs
from dualnet_opencl.kernels.elementwise import copy_launch
from graphs import assert_close, network, program, random
from opencl.cases import CASES, as_a_gpu, check

WEIGHTS = [random((32, 32), seed=seed) / 6 for seed in range(2)]


@pytest.fixture
def device():
    return OpenCL(Options()).runtime


def encoder(b, x):
    heads = b.reshape(b.add(MatMul(), x, b.constant(WEIGHTS[0])), (*x.shape[:2], 2, 16))
    q, k = b.transpose(heads, (0, 2, 1, 3)), b.transpose(heads, (0, 2, 3, 1))
    mixed = b.reshape(b.transpose(b.add(Attention(0.25), q, k, q), (0, 2, 1, 3)), x.shape)
    return b.add(Normalize(2, 1e-5), b.map("add", b.add(MatMul(), mixed, b.constant(WEIGHTS[1])), x))


def any_shape(function, shape, **options):
    model = program(function, [random((1,))])
    model.inputs["x0"] = replace(model.inputs["x0"], shape=shape)
    return dn.Network(model, **{"backend": "opencl", "crosscheck": "off", **options})


def test_new_shapes_need_no_program_and_no_memory(device):
    net, reference = (any_shape(encoder, (None, None, 32), backend=side) for side in ("opencl", "reference"))
    for shape in [(4, 60), (2, 1)]:
        net.run({"x0": random((*shape, 32))})
    compiled, allocated = device.programs.compiled, device.allocated - device.spare_bytes
    for length in range(1, 60, 3):
        feeds = {"x0": random((length % 4 + 1, length, 32))}
        assert_close(net.run(feeds)["y0"], reference.run(feeds)["y0"])
    assert device.programs.compiled == compiled
    assert device.allocated - device.spare_bytes <= allocated


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_a_gpu_has_the_programs_for_every_length_after_the_first(monkeypatch, precision):
    as_a_gpu(monkeypatch, ptx=90, warpgroups=True)
    asked = set()

    def note(self, launches):
        asked.update(launch.source() for launch in launches)
        return [programs.Program(None, 1024) for _ in launches]

    def layer(b, x):
        positions = b.narrow(b.constant(random((1, 512, 384))), 1, 0, x.shape[1])
        return b.add(MatMul(), b.map("add", x, positions), b.constant(random((384, 1536))))

    monkeypatch.setattr(programs.Programs, "get", note)
    net, counts = any_shape(layer, (None, None, 384), precision=precision), []
    for shape in [(1, 1), (2, 50), (2, 51), (3, 1), (1, 9), (1, 200), (4, 500), (32, 512)]:
        net.explain({"x0": np.zeros((*shape, 384), np.float32)})
        counts.append(len(asked))
    assert counts[0] < counts[1] == counts[-1]


def test_closing_frees_the_device_memory(device):
    gc.collect()
    device.drop_spares()
    before = device.allocated
    with any_shape(encoder, (None, None, 32)) as net:
        net.run({"x0": random((2, 5, 32))})
        assert device.allocated > before
    gc.collect()
    assert device.allocated == before


def test_a_later_run_sets_only_its_inputs_and_outputs_and_enqueues_natively(monkeypatch):
    net = any_shape(encoder, (None, None, 32))
    feeds = net.upload({"x0": random((2, 5, 32))})
    for _ in range(3):
        first = net.execute(feeds)["y0"].numpy()
    calls, set_memory = [], native.LaunchTable.set_memory
    monkeypatch.setattr(native.LaunchTable, "set_memory", lambda *args: calls.append(args) or set_memory(*args))
    monkeypatch.delattr(native.LaunchTable, "enqueue")
    held = net.execute(feeds)["y0"]
    assert not calls  # the same buffers as before
    moved = net.execute(net.upload({"x0": random((2, 5, 32))}))["y0"]
    assert len(calls) == 3  # the input has two readers
    np.testing.assert_array_equal([held.numpy(), moved.numpy()], [first, first])


def test_tensors_pass_between_networks_without_a_copy(monkeypatch, device):
    first, second = (any_shape(lambda b, x: b.map("neg", x), (None,)) for _ in range(2))
    x = random((9,))
    between = first.execute({"x0": x})["y0"]
    first.close()
    monkeypatch.delattr(type(device), "write")
    np.testing.assert_array_equal(second.run({"x0": between})["y0"], x)


@pytest.mark.parametrize("size", [0, 1, (1 << 20) + 1, (3 << 20) + 5])
def test_transfers_through_pinned_memory(monkeypatch, device, size):
    monkeypatch.setattr(device, "_staging", [device.pinned(4 << 20) for _ in range(2)])
    array = np.arange(2 * size, dtype=np.int32)[::-2]
    np.testing.assert_array_equal(device.upload(array).download(), array)


def test_activations_spread_over_several_arenas(monkeypatch):
    as_a_gpu(monkeypatch, type="cpu", max_buffer_bytes=8192)
    case = CASES["depthwise"]
    assert check(case).arena_bytes > 8192


def test_a_profile_has_each_steps_device_time():
    net, feeds = network(CASES["max_pool"].function, *CASES["max_pool"].arrays, backend="opencl")
    profile = net.profile(feeds)
    assert [step.kernel for step in profile.steps] == ["copy", "pool", "copy"]
    assert all(step.seconds > 0 for step in profile.steps)


def test_programs_come_back_from_the_disk_cache_and_survive_its_damage(monkeypatch, tmp_path, device):
    monkeypatch.setenv("DUALNET_CACHE_DIR", str(tmp_path))
    view = View(Buffer("input", 16), np.dtype("f"), (4,), (1,))
    launch = copy_launch(view, view, device.target)

    def builds_in_a_new_process():
        fresh = programs.Programs(device.context, device.target)
        fresh.uses_disk = True
        assert native.LaunchTable([(fresh.get([launch])[0].handle, "map", 1, 2, 1)])
        return fresh.compiled

    assert [builds_in_a_new_process(), builds_in_a_new_process()] == [1, 0]
    ((path, _),) = cache.entries()
    cache.store("opencl", path.name, b"what another driver made")
    assert [builds_in_a_new_process(), builds_in_a_new_process()] == [1, 0]


def test_a_failed_build_shows_the_compilers_log(monkeypatch):
    monkeypatch.setattr(sources, "read", lambda name, read=sources.read: read(name).replace("finish(", "misspelt + ("))
    with pytest.raises(dn.DualnetError, match=r"(?s)cannot build the kernel map.*misspelt"):
        check(CASES["broadcast"])


def test_ctrl_c_does_not_wait_for_a_running_kernel(monkeypatch):
    """The kernel spins for as long as its input says."""
    spin = "float turn = 1; for (long i = operand0_load(0, 0).x; i > 0; i--) turn = sin(turn); if (turn < 2) finish("
    monkeypatch.setattr(sources, "read", lambda name, read=sources.read: read(name).replace("finish(", spin))
    net = any_shape(lambda b, x: b.map("neg", x), (None,))
    net.run({"x0": np.zeros(2, "f")})
    turns, start = 1e5, 0.0
    while time.perf_counter() - start < 0.1 or not start:
        turns, start = turns * 2, time.perf_counter()
        net.run({"x0": np.full(2, turns, "f")})
    sent = []
    threading.Timer(0.2, lambda: (sent.append(time.perf_counter()), signal.raise_signal(signal.SIGINT))).start()
    with pytest.raises(KeyboardInterrupt):
        net.run({"x0": np.full(1, turns * 30, "f")})
    assert time.perf_counter() - sent[0] < 1
    np.testing.assert_array_equal(net.run({"x0": np.ones(1, "f")})["y0"], [-1])


def test_no_two_kernel_files_share_a_name():
    """They are found by name alone."""
    names = [path.name for path in Path(dualnet_opencl.__file__).parent.rglob("*.cl")]
    assert len(set(names)) == len(names) > 0

"""One network under many threads. DUALNET_FULL_TESTS=1 runs the long versions."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import dualnet as dn
from dualnet.planning import segments
from network import served

CALLS = {"cpu": 10_000, "opencl": 1_000} if served.FULL_SIZE else {"cpu": 800, "opencl": 120}
needs_proc = pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="it reads memory use from /proc")

MIXED_CALLS = """
from concurrent.futures import ThreadPoolExecutor
backend, calls = sys.argv[1], int(sys.argv[2])
cases = [served.feeds(shape, seed) for shape in served.SHAPES for seed in (0, 1)]
with dn.load(served.model(), backend=backend, threads=1) as serial:
    expected = [serial.run(case) for case in cases]
net = dn.load(served.model(), backend=backend, threads=4)
sys.setswitchinterval(1e-4)

def call(number):
    index = number * 7 % len(cases)
    if number % 5:
        return served.same(net.run(cases[index]), expected[index])
    return served.same({k: t.numpy() for k, t in net.execute(net.upload(cases[index])).items()}, expected[index])

with ThreadPoolExecutor(8) as pool:
    def differences(count):
        return sum(pool.map(lambda first: sum(not call(i) for i in range(first, count, 8)), range(8)))
    list(pool.map(net.run, cases[-1:] * 48))  # the largest shape, so that each thread's workspace is full-grown
    wrong = differences(calls)
    before = served.resident_megabytes()
    wrong += differences(calls)
    print(wrong, served.resident_megabytes() - before)
"""


@needs_proc
def test_eight_threads_with_mixed_shapes_match_serial_results_in_steady_memory(native_backend):
    wrong, growth = served.finish(served.start(MIXED_CALLS, native_backend, CALLS[native_backend])).split()
    print(f"{CALLS[native_backend]} calls on {native_backend}: {wrong} differ, memory grew {float(growth):.1f} MB")
    assert wrong == "0"
    assert float(growth) < 8  # one result that is never freed is 90 kB on average


LOADS = """
import threading
backend, loads = sys.argv[1], int(sys.argv[2])
content, kept = served.model(features=256).SerializeToString(), []

def load_and_close(count):
    for _ in range(count):
        with dn.load(content, backend=backend) as net:
            net.run(served.feeds((1, 8, 3, 3)))
        kept.append(net)  # closing must free it all, not only dropping it
    return served.resident_megabytes()

before = load_and_close(4)
print(load_and_close(loads) - before, sum(thread.name == "dualnet" for thread in threading.enumerate()))
"""


@needs_proc
def test_loading_and_closing_leaves_no_memory_and_no_thread(native_backend):
    loads = 200 if served.FULL_SIZE else 12
    growth, threads = served.finish(served.start(LOADS, native_backend, loads)).split()
    print(f"{loads} loads on {native_backend}: memory grew {float(growth):.1f} MB, {threads} threads are left")
    assert threads == "0"
    assert float(growth) < 16  # one set of weights is 2.4 MB


def test_threads_may_evict_each_others_plans(monkeypatch):
    monkeypatch.setattr(segments, "MAX_PLANS", 2)
    net, cases = dn.load(served.model(), backend="cpu"), [served.feeds(shape) for shape in served.SHAPES]
    expected = [net.run(case) for case in cases]
    as_float64 = [{"x": case["x"].astype(float)} for case in cases]  # which takes no shortcut past the plans
    with ThreadPoolExecutor(8) as pool:
        assert all(map(served.same, pool.map(net.run, as_float64 * 8), expected * 8))


def test_closing_waits_for_nothing_and_spoils_no_run(native_backend):
    inside, closed = threading.Event(), threading.Event()

    def pause(x):
        inside.set()
        assert closed.wait(60)
        return x

    t = dn.Topology()
    x = t.activation(t.input("x", (1, 8, 9, 12)), "abs")
    t.activation(t.custom(dn.CustomOp("pause", pause), [x]), "negative", id="y")
    net, fed = dn.Network(t, backend=native_backend, crosscheck="off"), served.feeds()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(net.run, fed)
        assert inside.wait(60)
        net.close()
        closed.set()
        assert served.same(running.result(), {"y": -abs(fed["x"])})
    net.close()
    for call in (net.run, net.execute, net.upload, net.explain, net.crosscheck):
        with pytest.raises(dn.DualnetError, match="closed"):
            call(fed)


def test_results_outlive_the_network(native_backend):
    with dn.load(served.model(), backend=native_backend) as net:
        arrays, tensors = net.run(served.feeds()), net.execute(served.feeds())
        net.run(served.feeds(seed=1))
    assert served.same({name: tensor.numpy() for name, tensor in tensors.items()}, arrays)


def test_ctrl_c_ends_a_long_run_and_leaves_the_network_usable(native_backend):
    net = dn.load(served.model(features=64, repeats=400), backend=native_backend, crosscheck="off")
    small, large = served.feeds(), served.feeds((4, 8, 256, 256))  # 8 TFLOP
    expected = net.run(small)
    net.explain(large)
    timer = threading.Timer(0.5, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT))
    spent = time.process_time()
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        while True:  # a GPU finishes a run before the signal comes
            net.run(large)
    assert time.process_time() - spent < 2 * os.cpu_count()  # a run that went on to its end would cost far more
    assert served.same(net.run(small), expected)


def test_other_threads_go_on_while_kernels_run(native_backend):
    net = dn.load(served.model(features=64, repeats=20), backend=native_backend, crosscheck="off")
    fed, events = served.feeds((1, 8, 96, 96)), []
    net.run(fed)
    go = threading.Event()
    bystander = threading.Thread(target=lambda: go.wait() and events.append("bystander"))
    bystander.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that only a call that releases the GIL lets the bystander in
    try:
        go.set()
        deadline = time.monotonic() + 10
        while not events and time.monotonic() < deadline:  # a GPU can be done before a busy host wakes the bystander
            net.run(fed)
        events.append("run")
    finally:
        sys.setswitchinterval(interval)
    bystander.join()
    assert events == ["bystander", "run"]

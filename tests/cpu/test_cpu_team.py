"""The threads, and the guard regions that the kernel tests rely on."""

import threading
import time
from pathlib import Path

import numpy as np
import pytest

from dualnet_cpu.kernels import elementwise
from dualnet_cpu.threads import loops, team
from graphs import assert_close, compute, network, random


def layers(b, x):
    for seed in range(4):
        x = b.map("tanh", b.matmul(x, b.constant(random((96, 96), seed=seed))))
    return x


def test_bits_do_not_depend_on_which_thread_takes_a_job():
    net, feeds = network(layers, random((200, 96)), backend="cpu", threads=7)
    first = net.run(feeds)["y0"]
    for _ in range(200):
        np.testing.assert_array_equal(net.run(feeds)["y0"], first)


def test_the_lead_finishes_the_steps_that_follow_the_last_shared_one():
    def narrowing(b, x):
        return layers(b, b.matmul(x, b.constant(random((2048, 96)) / 45)))

    x = random((1, 2048))
    net, feeds = network(narrowing, x, backend="cpu", threads=4)
    first = net.run(feeds)["y0"]
    assert_close(first, compute(narrowing, x, backend="reference"), 2e-3)
    for _ in range(200):
        np.testing.assert_array_equal(net.run(feeds)["y0"], first)


@pytest.mark.skipif(not Path("/proc/self/task").is_dir(), reason="needs Linux's view of threads")
def test_idle_helpers_sleep_and_wake():
    net, feeds = network(layers, random((200, 96)), backend="cpu", threads=3)
    first = net.run(feeds)["y0"]
    helpers = [Path(f"/proc/self/task/{t.native_id}/stat") for t in threading.enumerate() if t.name == "dualnet"]
    assert len(helpers) >= 2
    deadline = time.monotonic() + 30
    while any(helper.read_text().rpartition(") ")[2][0] != "S" for helper in helpers):
        assert time.monotonic() < deadline, "a helper keeps spinning"
        time.sleep(0.01)
    np.testing.assert_array_equal(net.run(feeds)["y0"], first)


@pytest.mark.usefixtures("guard_regions")
def test_guard_regions_catch_a_planted_overrun(monkeypatch):
    sweep = elementwise.sweep

    def one_too_far(machine, routine, words, rows, columns, *others):
        return sweep(machine, routine, words, rows, columns + (words[2].buffer.role == "arena"), *others)

    monkeypatch.setattr(elementwise, "sweep", one_too_far)

    def shifted(b, x):
        return b.matmul(b.map("add", b.narrow(x, 0, 0, 1), 1), b.constant(random((20, 3))))

    with pytest.raises(AssertionError, match="outside its buffers"):
        compute(shifted, random((2, 20)), backend="cpu")


def test_no_run_begins_before_the_team_knows_the_systems_functions(monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    fresh = team._Team()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loops.work, "address", interrupt)
        fresh.provide("network", 0)
    fresh.provide("network", 0)
    assert loops.Pool(*fresh._pool).work == loops.work.address()


def test_hiring_again_leaves_alone_what_a_lead_may_be_writing():
    fresh = team._Team()
    for _ in range(2):
        fresh._mailboxes[0, loops.SEAT // 8] = 3
        fresh.provide("network", 1)
        (helper,) = fresh._threads
        assert tuple(fresh._mailboxes[0, :2]) == (loops.IDLE, 3)
        while helper.is_alive():
            fresh.release("network")

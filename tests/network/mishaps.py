"""Stops a run that plans at evenly spaced points, and sees whether others can still plan. It runs as a script."""

import contextlib
import faulthandler
import itertools
import os
import signal
import sys
import threading

import numpy as np

import dualnet as dn
from network import served


def run_until(net, rows, point, act):
    """Calls `act` at one of the points at which Python heeds a signal. Returns how many there were."""
    points = itertools.count()
    sys.setprofile(lambda _, event, __: event in ("call", "c_return") and next(points) == point and act())
    try:
        assert_runs(net, rows)
    finally:
        sys.setprofile(None)
    return next(points)


def assert_runs(net, rows):
    x = np.linspace(-1, 1, rows, dtype=np.float32)
    assert np.array_equal(net.run({"x": x})["y"], np.maximum(x, 0))


def in_child(work):
    if not (child := os.fork()):
        try:
            signal.alarm(60)
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def interrupt(net, rows, point):
    def strike():
        raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        run_until(net, rows, point, strike)
    done = []
    other = threading.Thread(target=lambda: done.append(assert_runs(net, rows)))
    other.start()
    other.join()
    assert done


def kill(net, rows, point):
    in_child(lambda: run_until(net, rows, point, lambda: os.kill(os.getpid(), signal.SIGKILL)))
    assert_runs(net, rows)


def fork(net, rows, point):
    reached, forked = threading.Event(), threading.Event()

    def plan():
        run_until(net, rows, point, lambda: (reached.set(), forked.wait(0.2)))  # a fork may have to wait for it
        reached.set()

    (planner := threading.Thread(target=plan)).start()
    reached.wait()
    assert in_child(lambda: assert_runs(net, rows)) == 0
    forked.set()
    planner.join()


def main(mishap, backend, count):
    sys.unraisablehook = lambda _: None  # an interrupt in a finaliser is dropped
    net = dn.load(served.relu(), backend=backend)
    assert_runs(net, 1001)
    total = run_until(net, 1003, -1, None)
    for number, point in enumerate(np.linspace(0, total, int(count), dtype=int).tolist()):
        faulthandler.dump_traceback_later(120, exit=True)
        globals()[mishap](net, 1005 + 2 * number, point)
    faulthandler.cancel_dump_traceback_later()
    print("unharmed")

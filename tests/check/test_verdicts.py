"""What is and is not a fault, on a backend whose results the tests choose."""

from dataclasses import replace

import numpy as np
import pytest

import dualnet as dn
from check.doubles import chain, changed, normal
from dualnet.backend import Observation
from dualnet.ir.expr import call
from dualnet.ops.elementwise import Fused, unfuse
from dualnet.ops.reduction import ArgReduce
from dualnet.reference import _Interpreter
from graphs import program

SIDES = ("reference", "double")


def check(function, *arrays, precision="f32"):
    feeds = {f"x{i}": array for i, array in enumerate(arrays)}
    return dn.crosscheck(program(function, arrays), feeds, SIDES, precision)


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        (lambda y: y * 1.001, "mismatch", "1.001 times"),
        (changed(np.s_[0, 3, 4, 5], lambda v: v + 0.01), "mismatch", "1 of 1,152 elements is wrong. At [0, 3, 4, 5]"),
        (changed(np.s_[..., -1], 0), "mismatch", "all in column 11 of 12. They are all 0"),
        (lambda y: y[:, [0, 1, 5, 3, 4, 2, 6, 7]], "mismatch", "channels 2, 5 of 8. They are the right values in the"),
        (lambda y: np.where(y > 0, y + np.arange(8)[:, None, None], 0), "mismatch", "off by a constant"),
        (lambda y: np.pad(y[..., 1:-1, 1:-1], [(0, 0), (0, 0), (1, 1), (1, 1)]), "mismatch", "the image's border"),
        (changed(np.s_[0, 0, 0, :2], np.nan), "nan", "NaN in 2 elements"),
        (changed(np.s_[0, 0, 0, 0], np.inf), "infinity", "infinity in 1 element"),
    ],
)
@pytest.mark.parametrize("sides", [SIDES, SIDES[::-1]])
def test_a_fault_is_placed_blamed_and_described(double, sides, fault, kind, words):
    double.faults["conv2"] = fault
    report = dn.crosscheck(*chain(), sides)
    assert not report.ok
    assert [(step.side, step.nodes, step.fault) for step in report.faults] == [("double", ("conv2", "relu2"), kind)]
    assert words in report.first.reason


def test_two_faults_are_both_found_in_their_order(double):
    double.faults.update(conv3=lambda y: y * 2, conv1=lambda y: y + 1)
    assert [step.nodes[0] for step in dn.crosscheck(*chain(), SIDES).faults] == ["conv1", "conv3"]


def test_a_fault_that_both_sides_share_is_found(double):
    double.faults["conv2"] = lambda y: y * 1.001
    assert [step.side for step in dn.crosscheck(*chain(), ("double", "double")).faults] == ["double #1", "double #2"]


def test_rounding_that_piles_up_accuses_nobody():
    t = dn.Topology()
    x = t.input("x", (1, 1, 8, 8))
    for i in range(14):  # each turn triples a small difference
        x = t.pooling(t.activation(t.activation(x, "linear", 3.0, 0.0), "sin"), "max", 1, id=f"turn{i}")
    report = dn.crosscheck(t, {"x": normal(1, 1, 8, 8)}, SIDES, ("f32", "f16"))
    assert report.ok, report
    assert report.outputs["turn13"] > 0.05
    assert "piles up" in str(report)


def test_integers_are_exact(double):
    double.faults["node"] = changed(3, lambda v: v + 1)
    report = check(lambda b, x: b.map("add", x, x), np.full(10, 1 << 60))
    assert "gives 2305843009213693953 where 2305843009213693952 is right" in report.first.reason


def test_an_error_beside_a_huge_mask_is_seen(double):
    double.faults["node"] = changed(1, lambda v: v * 1.001)
    mask = np.where(np.arange(100) % 4 == 0, -1e30, 0).astype(np.float32)
    assert not check(lambda b, x, m: b.map("add", x, m), normal(100), mask).ok


@pytest.mark.parametrize(
    ("jump", "flipped"),
    [(lambda v: call("floor", v), 2), (lambda v: v.cast(np.int32), 2), (lambda v: v < 3, True)],
)
def test_a_near_tie_may_fall_either_way_but_nothing_else_may(double, jump, flipped):
    x = np.array([30, 35, 55], np.float32)  # times 0.1, the first is 3 within rounding
    double.faults["node"] = changed(0, flipped)
    report = check(lambda b, x: b.map(lambda v: jump(v * 0.1), x), x)
    assert report.ok, report
    assert "Rounding decides 1 element" in report.steps[-1].reason
    double.faults["node"] = changed(1, flipped)
    assert not check(lambda b, x: b.map(lambda v: jump(v * 0.1), x), x).ok


def test_a_near_tie_before_argmax_is_drift_but_a_wrong_index_is_a_fault(double):
    def best(b, x):
        return b.add(ArgReduce(0, "max"), b.map("mul", x, 1.5))

    x = np.array([1, 1.0001, 0], np.float32)  # the first two are one half
    report = check(best, x, precision=("f32", "f16"))
    assert report.ok, report
    assert report.outputs["y0"] > 0
    double.faults["node"] = lambda y: y + 1 if y.dtype.kind == "i" else y
    assert check(best, x).first.op == "ArgReduce"


def test_nan_that_the_definition_gives_is_named_but_passes(double):
    x = np.array([-1, 0, 2], np.float32)
    report = check(lambda b, x: b.map("log", x), x)
    assert report.ok
    assert "makes NaN from finite inputs" in str(report)
    double.faults["node"] = changed(0, 0)
    assert "gives 0 where NaN is right" in check(lambda b, x: b.map("log", x), x).first.reason


def test_a_stray_write_is_reported_with_its_suspects(monkeypatch):
    observe = _Interpreter.observe

    def clobbered(self, inputs):
        for (node, _), (read, written) in zip(self.steps, observe(self, inputs), strict=True):
            if self._backend.name == "double" and node.sources == ("sum",):
                read = [changed(np.s_[0, 0, 0], 7)(read[0].copy()), read[1]]
            yield Observation(read, written)

    monkeypatch.setattr(_Interpreter, "observe", clobbered)
    t = dn.Topology()
    x = t.pooling(t.input("x", (1, 2, 6, 6)), "max", 1, id="kept")
    t.eltwise([x, t.pooling(x, "average", 1, id="between")], "sum", id="sum")
    first = dn.crosscheck(t, {"x": normal(1, 2, 6, 6)}, SIDES).first
    assert (first.side, first.nodes, first.fault) == ("double", ("sum",), "overwritten")
    assert "may have written astray: 'between'" in first.reason


def test_a_fault_that_only_the_ordinary_run_shows_is_found(monkeypatch):
    run = _Interpreter.run
    monkeypatch.setattr(
        _Interpreter, "run", lambda self, inputs: [y + (self._backend.name == "double") for y in run(self, inputs)]
    )
    first = dn.crosscheck(*chain(), SIDES).first
    assert (first.side, first.fault) == ("double", "unrepeatable")


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_a_wrong_rewrite_is_found_though_every_kernel_is_right(double, monkeypatch, precision):
    def shift_the_window(self, graph):
        for node in graph.nodes:
            if "conv3" in node.sources and isinstance(node.op, Fused):
                conv = unfuse(node)[0]
                window = replace(conv.window, before=(2, 1), after=(0, 1))
                node.op = replace(node.op, core=replace(conv, window=window))

    monkeypatch.setattr(double, "prepare", shift_the_window)
    report = dn.crosscheck(*chain(), SIDES, precision)
    assert [(step.side, step.nodes, step.fault) for step in report.faults] == [
        ("double", ("conv3", "relu3"), "rewrite")
    ]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"backends": "cpu"}, "two names"),
        ({"backends": ("cpu",)}, "two names"),
        ({"backends": ("auto", "cpu")}, "name each side"),
        ({"backends": ("reference", "tpu")}, "unknown backend 'tpu'"),
        ({"precision": ("f32",)}, "one name or two"),
        ({"precision": "f8"}, "precision must be one of"),
        ({"speed": 11}, "unknown option 'speed'"),
    ],
)
def test_bad_arguments(arguments, words):
    with pytest.raises(dn.DualnetError, match=words):
        dn.crosscheck(*chain(), **arguments)

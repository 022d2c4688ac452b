"""Every case on every backend, and proof that the cases can fail."""

import functools
from pathlib import Path

import numpy as np
import pytest

import dualnet as dn
from dualnet.backend import Refusal, discovery
from dualnet.conformance import CASES, check
from dualnet.conformance.__main__ import main
from dualnet.conformance.comparison import difference
from dualnet.conformance.table import markdown_table
from dualnet.ops.pooling import Pool
from dualnet.ops.reduction import Softmax
from dualnet.reference import Reference

BY_NAME = {case.name: case for case in CASES}


@functools.cache
def outcome(name, backend):
    return check(BY_NAME[name], backend=backend)


@pytest.mark.parametrize("name", BY_NAME)
@pytest.mark.usefixtures("guard_regions")
def test_case_passes_on_the_backends_own_kernels(name, native_backend):
    result = outcome(name, native_backend)
    assert result.problem is None
    assert {step.backend for step in result.steps} == {native_backend}


@pytest.mark.parametrize("case", {case.primitive: case for case in reversed(CASES)}.values(), ids=lambda x: x.name)
def test_each_primitive_in_half_precision(case, native_backend):
    assert check(case, backend=native_backend, precision="f16", strict=True).problem is None


@pytest.mark.parametrize("name", ["lrn/large_f16", "lrn/large_f32"])
@pytest.mark.parametrize("optimize", [True, False])
def test_lrn_holds_its_squares_in_float32(name, backend, optimize):
    topology, feeds = BY_NAME[name].build()
    got = dn.Network(topology, backend=backend, precision="f16", optimize=optimize, crosscheck="off").run(feeds)
    np.testing.assert_allclose(got["out"], dn.Network(topology, backend="reference").run(feeds)["out"], rtol=2e-3)


def test_every_primitive_has_cases_with_names_of_their_own():
    methods = {name for name in vars(dn.Topology) if not name.startswith("_")}
    assert {case.primitive for case in CASES if not case.lower} == methods - {"input", "data", "custom"}
    assert len(BY_NAME) == len(CASES)


def test_the_manual_has_the_current_table():
    table = markdown_table({backend: [outcome(name, backend) for name in BY_NAME] for backend in ("cpu", "opencl")})
    manual = (Path(__file__).parents[2] / "docs" / "primitives.md").read_text()
    assert table in manual, "paste the output of `python -m dualnet.conformance cpu opencl` into docs/primitives.md"


class Stranger(Reference):
    """A third party's backend that has no softmax, and whose average pooling is slightly off."""

    name = "stranger"

    def kernels(self, node):
        if isinstance(node.op, Softmax):
            raise Refusal("no softmax yet")
        return super().kernels(node)

    def compute(self, node, arrays):
        results = super().compute(node, arrays)
        return [results[0] * 1.0001] if isinstance(node.op, Pool) and node.op.mode == "average" else results


def test_another_backend_learns_what_it_gets_wrong_and_what_it_lacks(monkeypatch, capsys):
    known = discovery.backend_class
    monkeypatch.setattr(discovery, "backend_class", lambda name: Stranger if name == "stranger" else known(name))
    assert main(["stranger", "--only", "pooling/max"]) == 0
    assert main(["stranger", "--only", "pooling/average_overhang"]) == 1
    assert "stranger pooling/average_overhang: FAILED" in capsys.readouterr().err
    moved = check(BY_NAME["softmax/f"], backend="stranger")
    assert moved.problem is None
    assert "no softmax yet" in moved.moved[0]
    assert "no softmax yet" in check(BY_NAME["softmax/f"], backend="stranger", strict=True).problem


@pytest.mark.parametrize(
    ("memory", "found"),
    [
        ([7, 1.05, np.inf, np.nan], None),
        ([7, 1.2, np.inf, np.nan], "at (0, 0, 0, 0) it is 1.2"),
        ([7, np.nan, np.inf, np.nan], "1 of 3 values are wrong"),
        ([7, 1, 3e38, np.nan], "at (0, 0, 0, 1)"),
        ([7, 1, np.inf, 0], "at (0, 0, 0, 2)"),
        ([0, 1, np.inf, np.nan], "margin"),
    ],
)
def test_comparison_sees_values_and_margins(memory, found):
    layout = dn.Layout((1, 1, 1, 3), padding=((0, 0, 0, 1), (0, 0, 0, 0)), fill=7)
    problem = difference(dn.Tensor(layout, memory), dn.Tensor(layout, [7, 1, np.inf, np.nan]), 0.1)
    assert found in problem if found else problem is None

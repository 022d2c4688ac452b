"""The attention op: its definition, its parts, its bounds and every kernel, against plain loops in float64."""

from dataclasses import replace

import numpy as np
import pytest

import dualnet as dn
from decoders.attention_cases import CASES, Case, case, expected
from dualnet.check.bounds import Arithmetic, enclose
from dualnet.ir.graph import Value
from dualnet.ops.attention_parts import attention_in_parts
from opencl.cases import Case as KernelCase
from opencl.cases import offered

each_case = pytest.mark.parametrize("name", CASES)


def in_parts(op):
    return lambda b, *inputs: tuple(parts) if isinstance(parts := attention_in_parts(op, b, *inputs), list) else parts


def attention_kernels(explanation):
    return [step.kernel for step in explanation.steps if step.op.startswith("Attention")]


@each_case
def test_the_definition_and_its_parts(name):
    CASES[name].check(backend="reference")
    assert not attention_kernels(CASES[name].check(in_parts(CASES[name].op), backend="reference", optimize=False))


@each_case
@pytest.mark.usefixtures("guard_regions")
def test_cpu_kernels(name):
    is_few = CASES[name].x.queries.shape[2] <= 4
    options = {"backend": "cpu", "threads": 3, "strict": True}
    assert attention_kernels(CASES[name].check(**options)) == ["attention_few" if is_few else "attention"]
    if is_few:
        CASES[name].check(**options, kernels={"node": "attention"})


@pytest.mark.parametrize("name", ["token_halves", "token_long", "few_padded", "few_blind", "piece", "many_blind"])
def test_opencl_kernels(name):
    (kernel,) = attention_kernels(CASES[name].check(backend="opencl", strict=True))
    assert kernel.startswith("attention_few") == (CASES[name].x.queries.shape[2] <= 4)
    assert kernel.endswith("split") == (name == "token_long")


@each_case
def test_every_opencl_kernel_on_a_gpu(name, opencl_device):
    """A CPU's driver takes minutes to compile them all, and has no tensor cores."""
    if opencl_device.type != "gpu":
        pytest.skip("there is no GPU")
    chosen = CASES[name]
    for kernel in offered(KernelCase(lambda b, *x: b.add_many(chosen.op, *x)[0], chosen.x.given())):
        if kernel.startswith("attention"):
            chosen.check(backend="opencl", strict=True, kernels={"node": kernel})


def test_heads_too_wide_for_opencl_run_in_parts():
    wide = case(5, past=3, heads=(2, 1), sizes=(128, 128), cache="growing", ahead=0)
    assert not attention_kernels(wide.check(backend="opencl", strict=True))


@pytest.mark.parametrize("m", [1, 6])
@pytest.mark.parametrize("first", [-1, 9])
def test_rows_that_have_no_place_in_the_cache_are_an_error(backend, m, first):
    wrong = case(m, past=8, spans=[(0, m), (first, first + m)], cache="growing", ahead=0)
    for build, message in [(None, "does not fit its key-value cache"), (in_parts(wrong.op), "outside the range")]:
        net, feeds = wrong.network(build, backend=backend if build is None else "reference")
        with pytest.raises(dn.errors.InputError, match=message):
            net.run(feeds)


@pytest.mark.parametrize("m", [2, 6])
def test_nan_in_a_query_stays_where_rows_that_see_nothing_become_zeros(backend, m):
    blind = case(m, spans=[(-1, m - 1), (0, m)], ahead=0)
    blind.x.queries[1, 3, 1, 0] = np.nan
    blind.check(backend=backend)
    net, feeds = Case(replace(blind.op, zero_unseeing_rows=False), blind.x).network(backend=backend)
    assert np.isnan(net.run(feeds)["y0"]).any(3).sum((1, 2)).tolist() == [6, 1]


def test_the_threads_do_not_change_a_bit():
    runs = [net.run(feeds)["y0"] for net, feeds in (CASES["token"].network(backend="cpu", threads=n) for n in (1, 4))]
    np.testing.assert_array_equal(*runs)


@pytest.mark.parametrize("name", [name for name in CASES if "halves" not in name])
def test_the_bounds_hold_the_truth_and_no_error_of_a_thousandth(name):
    op, arrays = CASES[name].op, CASES[name].x.given()
    with np.errstate(all="ignore"):
        intervals = enclose(op, [Value(x.shape, x.dtype) for x in arrays], arrays, Arithmetic("f32"))
    for interval, truth in zip(intervals, expected(op, CASES[name].x), strict=True):
        assert interval.holds(truth.astype("f")).all()
        assert not interval.holds((truth * 1.001).astype("f")).all()

"""The two core ops behind the detection primitives, on sizes and values that the conformance cases do not reach."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dualnet as dn
from dualnet.ops.proposal import SelectBoxes
from dualnet.ops.regions import PoolBins
from graphs import assert_close, compute, random

pytestmark = pytest.mark.usefixtures("guard_regions")


def both(op, arrays, backend):
    return [compute(lambda b, *x: b.add(op, *x), *arrays, backend=name, strict=True) for name in (backend, "reference")]


@pytest.mark.parametrize(("size", "candidates", "count"), [(1, 5, 3), (17_100, 6000, 300), (700, 700, 700)])
def test_selection_is_exact(native_backend, size, candidates, count):
    """Whole corners and a threshold of one half put many overlaps exactly at the threshold."""
    rng = np.random.default_rng(size)
    starts = rng.integers(0, 60, (2, size, 2))
    boxes = np.concatenate([starts, starts + rng.integers(0, 12, starts.shape)], 2).astype(np.float32)
    scores = random((2, size)).round(2)
    assert_array_equal(*both(SelectBoxes(candidates, count, 0.5), [scores, boxes], native_backend))


def test_scores_rank_by_value_and_then_by_position(backend):
    scores = np.float32([[np.nan, -0.0, -2, np.inf, 0, -np.inf, -1, 1e-3]])
    apart = np.repeat(np.arange(8, dtype=np.float32) * 10, 4).reshape(1, 8, 4)
    rows = both(SelectBoxes(7, 8, 0.5), [scores, apart], backend)[0][0]
    assert rows[:, 1].tolist() == [30, 70, 10, 40, 60, 20, 0, 0]
    assert rows[:, 0].tolist() == [0] * 7 + [-1]


@pytest.mark.parametrize("position_sensitive", [False, True])
def test_bins_stay_inside_the_input_whatever_the_tables_say(native_backend, position_sensitive):
    rng, x = np.random.default_rng(0), random((2, 6 * 70, 9, 11))
    x[0, 0, 4, 5] = np.nan
    edges = np.int32([-(2**31), -3, 0, 2, 5, 8, 9, 11, 12, 2**31 - 1])
    tables = [rng.choice(edges, shape) for shape in ((40,), (40, 2, 2), (40, 3, 2))]
    got, want = both(PoolBins(position_sensitive), [x, *tables], native_backend)
    assert 0.1 < np.count_nonzero(want) / want.size < 0.9
    assert_close(got, want)


def test_the_mean_of_a_large_bin_is_accurate(native_backend):
    t, x = dn.Topology(), np.full((1, 1, 4000, 1), 0.88043, np.float32)
    region = t.data(np.float32([0, 0, 0, 0, 3999]).reshape(1, 5, 1, 1))
    t.psroi_pooling(t.input("x", x.shape), region, group_size=1, spatial_scale=1, id="y")
    np.testing.assert_allclose(dn.Network(t, backend=native_backend).run({"x": x})["y"], 0.88043, rtol=2e-6)

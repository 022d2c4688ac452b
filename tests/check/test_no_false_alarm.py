"""Sound kernels must pass. DUALNET_FULL_TESTS=1 checks 500 random graphs in each precision."""

import os

import pytest

import dualnet as dn
from random_graphs import random_graph


@pytest.mark.parametrize("precision", ["f32", "f16"])
@pytest.mark.parametrize("seed", range(500 if os.environ.get("DUALNET_FULL_TESTS") == "1" else 8))
def test_random_graph(seed, precision):
    graph = random_graph(seed, precision=precision)
    report = dn.crosscheck(graph.topology(), graph.feeds, precision=precision, outputs=graph.outputs)
    assert report.ok, f"{graph}\n{report}"

import pytest

from random_graphs.quantised import check_quantised_graph


@pytest.mark.parametrize(("backend", "seeds"), [("reference", range(40)), ("cpu", range(8)), ("opencl", range(1))])
@pytest.mark.usefixtures("guard_regions")
def test_random_quantised_graphs_are_exact(backend, seeds):
    for seed in seeds:
        check_quantised_graph(seed, backend)

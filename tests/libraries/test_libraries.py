"""Unchanged libraries give ONNX Runtime's results after `install()`. Run these with `make test-libraries`."""

import pickle
import subprocess
import sys

import pytest

from graphs import assert_close
from libraries import tiny_models, uses


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Each engine runs all libraries in one process, since importing them takes longer than the rest."""
    tiny_models.make_all(folder := tmp_path_factory.mktemp("models"))
    for engine in (engines := ("dualnet", "onnxruntime")):
        subprocess.run([sys.executable, uses.__file__, engine, folder], check=True, timeout=1200)
    return [pickle.loads((folder / f"{engine}.pickle").read_bytes()) for engine in engines]


@pytest.mark.parametrize("name", uses.USES)
def test_a_library_gives_the_same_results(name, outcomes):
    for side in outcomes:
        assert not isinstance(side[name], str), side[name]
    (ours, our_runs), (theirs, their_runs) = (side[name] for side in outcomes)
    assert our_runs > their_runs == 0
    assert theirs and all(result.size for result in theirs)
    for got, want in zip(ours, theirs, strict=True):
        assert_close(got, want, 1e-4)

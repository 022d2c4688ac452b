"""The reference backend, which judges all others, against definitions and engines that share no code with it."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import dualnet as dn
from dualnet.conformance.cases import PRIMITIVE_CASES
from frontends.topology import formulas, peers

WITH_PEER = [case for case in PRIMITIVE_CASES if hasattr(peers, case.primitive)]
PEER_DIFFERS = {
    "pooling/window_beyond_image": "ONNX Runtime refuses a window that is larger than the padded image",
    "pooling/extremes": "ONNX Runtime drops a NaN or keeps it, by its place in the window",
    "proposal/ties": "OpenVINO takes equal scores in no set order",
    "proposal/small_boxes": "the same, among the boxes whose scores were set to 0",
}


def arguments_of(case, float_type, integer_type):
    def plain(name, sample, values):
        return values.astype(float_type if values.dtype.kind == "f" else integer_type)

    return {name: value for name, value in case.fill_in(plain).items() if name not in ("padding", "fill")}


def assert_reference_gives(expected, case, tolerance):
    topology, feeds = case.build()
    results = dn.Network(topology, backend="reference", optimize=False).run(feeds)
    for got, want in zip(results.values(), expected if isinstance(expected, tuple) else [expected], strict=True):
        want = np.asarray(want).astype(got.dtype)
        assert got.shape == want.shape
        if got.dtype.kind != "f":
            np.testing.assert_array_equal(got, want)
            continue
        share = 1e-3 if got.dtype == np.float16 else tolerance
        floor = share * np.abs(want[np.isfinite(want)].astype(float)).mean() * (not case.exact)
        np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=share, atol=floor)


@pytest.mark.parametrize("case", PRIMITIVE_CASES, ids=lambda case: case.name)
def test_reference_follows_the_formula(case):
    arguments = arguments_of(case, np.float64, np.int64)
    if case.primitive == "reshape":
        arguments["input_format"] = case.arguments["x"].layout.format
    # A sample's position is a float32, whose rounding is multiplied by the step between neighbouring cells.
    tolerance = 4e-6 if arguments.get("mode") == "bilinear" else 1e-6
    with np.errstate(all="ignore"):
        assert_reference_gives(getattr(formulas, case.primitive)(**arguments), case, tolerance)


@pytest.fixture(scope="module")
def other_process():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.mark.parametrize("case", [x for x in WITH_PEER if x.name not in PEER_DIFFERS], ids=lambda case: case.name)
def test_reference_agrees_with_a_peer(case, other_process):
    answer = other_process.submit(getattr(peers, case.primitive), **arguments_of(case, np.float32, np.float32))
    if isinstance(missing := answer.exception(), ModuleNotFoundError) and missing.name == "openvino":
        pytest.skip("only OpenVINO has this layer: `pip install --no-deps openvino`")
    assert_reference_gives(answer.result(), case, 1e-5)

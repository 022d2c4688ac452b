"""A number that its type cannot hold is an error, whichever run brings it."""

from unittest import mock

import numpy as np
import pytest

import dualnet as dn
from dualnet.check.guard import Guard
from frontends.onnx.build import model, node, single
from graphs import random


@pytest.mark.parametrize(
    ("dtype", "fed"),
    [
        (np.float16, np.float32([1e5, 1])),
        (np.float16, [1.0, -70_000.0]),
        (np.float32, [1e39, 1.0]),
        (np.int8, [1, 200]),
        (np.uint8, [1, -1]),
        (np.int32, [1, 2**31]),
        (np.int64, np.uint64([1, 2**63])),
        (np.int64, [1.0, 2.0**63]),
    ],
)
def test_a_feed_that_overflows_its_input(dtype, fed):
    net = dn.load(single("Identity", np.zeros(2, dtype))[0], backend="reference")
    for use in (net.run, net.upload):
        with pytest.raises(dn.DualnetError, match=f"'x0'.* {np.dtype(dtype)}"):
            use({"x0": fed})


def test_a_feed_may_hold_infinity_and_be_rounded():
    net = dn.load(single("Identity", np.zeros(4, np.float16))[0], backend="reference")
    got = net.run({"x0": np.array([np.inf, np.nan, 65510, 1e-9])})["y0"]
    np.testing.assert_array_equal(got, [np.inf, np.nan, 65504, 0])


@pytest.fixture
def halves(native_backend):
    x, nodes = random((1, 8)), [node("MatMul", "x,w", "p"), node("Softmax", "p")]
    with dn.load(
        model(nodes, {"x": x}, constants={"w": random((8, 8))}), backend=native_backend, precision="f16"
    ) as net:
        for _ in range(3):  # by now it takes the shortcut
            net.run({"x": x})
        yield net


@pytest.mark.parametrize("on_device", [False, True])
def test_a_later_run_that_overflows_half_precision(halves, on_device):
    feeds = {"x": np.sign(random((1, 8))) * np.float32(6e4)}
    for _ in range(2):
        with pytest.raises(dn.CrosscheckError, match="overflows at 'p'"):
            halves.execute(halves.upload(feeds)) if on_device else halves.run(feeds)
    assert np.isfinite(halves.run({"x": random((1, 8))})["y"]).all()


def test_a_nan_that_was_fed_is_no_overflow_and_excuses_none(halves):
    assert np.isnan(halves.run({"x": np.full((1, 8), np.nan, np.float32)})["y"]).all()
    with pytest.raises(dn.CrosscheckError, match="overflows at 'p'"):
        halves.run({"x": np.sign(random((1, 8))) * np.float32(6e4)})


def test_scores_that_the_model_masks_are_checked_once():
    x, mask = random((1, 8)), np.float32([0] * 7 + [-np.inf])
    nodes, constants = [node("MatMul", "x,w", "p"), node("Add", "p,mask")], {"w": random((8, 8)), "mask": mask}
    net = dn.load(model(nodes, {"x": x}, constants=constants), backend="cpu", precision="f16")
    with mock.patch.object(Guard, "_check", autospec=True, side_effect=Guard._check) as check:
        for seed in range(3):
            assert np.isneginf(net.run({"x": random((1, 8), seed=seed)})["y"][0, 7])
    assert check.call_count == 1

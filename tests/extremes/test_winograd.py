"""Winograd's transforms must not carry a NaN, an infinity or a huge value to outputs whose windows lack it."""

from unittest import mock

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from dualnet.ops.convolution import Conv
from dualnet.ops.window import Window
from dualnet_cpu import Cpu
from dualnet_opencl import OpenCL
from graphs import network, random

MARKS = [np.nan, np.inf, -np.inf, np.finfo(np.float32).min, 1e20, 1e9, -32768, -9999]


def convolve(x, weights, pad):
    windows = sliding_window_view(np.pad(x.astype(np.float64), [(0, 0)] * 2 + [(pad, pad)] * 2), (3, 3), (2, 3))
    with np.errstate(invalid="ignore"):
        return np.einsum("ncyxij,fcij->nfyx", windows, weights.astype(np.float64))


@pytest.fixture(params=["winograd4", "winograd2", "conv_winograd"])
def winograd(request):
    """Convolves with the first kernel of one kind, and adds a second input in its epilogue."""
    kind = request.param
    name, backend = ("opencl", OpenCL) if kind == "conv_winograd" else ("cpu", Cpu)

    def run(x, weights, pad=1, **options):
        op = Conv(Window((3, 3), (1, 1), (1, 1), (pad, pad), (pad, pad)))
        zeros = np.zeros((len(x), len(weights), *op.window.positions(x.shape[2:])), np.float32)
        only = lambda self, node, kernels=backend.kernels: sorted(kernels(self, node), key=lambda k: kind not in k.name)  # noqa: E731
        with mock.patch.object(backend, "kernels", only):
            layer = lambda b, x, z: b.map("add", b.add(op, x, b.constant(weights)), z)  # noqa: E731
            net, feeds = network(layer, x, zeros, backend=name, strict=True, **options)
            with net:
                assert any(kind in step.kernel for step in net.explain(feeds).steps)
                return net.run(feeds)["y0"]

    return run


def assert_each_window_right(got, x, weights, pad=1):
    """Each output is judged by the terms of its own window alone."""
    want, terms = convolve(x, weights, pad), convolve(np.abs(x), np.abs(weights), pad)
    finite = np.isfinite(want)
    np.testing.assert_array_equal(got[~finite], want[~finite])
    assert (np.abs(got[finite] - want[finite]) <= 1e-5 * terms[finite]).all()


@pytest.mark.parametrize(("channels", "features", "pad", "threads"), [(32, 16, 1, 1), (37, 150, 0, 2), (16, 20, 2, 2)])
def test_a_mark_for_missing_data_stays_in_its_windows(winograd, channels, features, pad, threads):
    weights = random((features, channels, 3, 3)) / 16
    weights[::3, :, 1, :2] = weights[1::3, :, 0, 0] = 0  # zero times a huge value is zero, and times infinity NaN
    x, rng = random((len(MARKS), channels, 11, 9)), np.random.default_rng(0)
    for image, mark in zip(x, MARKS, strict=True):
        image[rng.integers(channels), rng.integers(11), rng.integers(9)] = image[-1, 4, 3] = mark
    assert_each_window_right(winograd(x, weights, pad, threads=threads), x, weights, pad)


def test_a_mark_is_noticed_at_every_place_in_a_patch(winograd):
    weights, x = random((16, 16, 3, 3)), random((2, 36, 16, 6, 6))
    for place in range(36):
        x[:, place, place % 16, place // 6, place % 6] = np.inf, -1e7
    x = x.reshape(-1, 16, 6, 6)
    assert_each_window_right(winograd(x, weights, 0), x, weights, 0)


def test_a_channel_in_large_units_hides_no_mark_in_another(winograd):
    weights, x = random((16, 16, 3, 3)), random((1, 16, 12, 12))
    x[:, 0], weights[:, 0], x[0, 1, 5, 5] = x[:, 0] * 1e6, weights[:, 0] / 1e6, -1e6
    assert_each_window_right(winograd(x, weights), x, weights)


@pytest.mark.parametrize("odd", [np.inf, np.nan, 1e37])
def test_weights_that_the_transform_would_spoil(winograd, odd):
    weights, x = random((16, 16, 3, 3)), 1 + np.abs(random((1, 16, 8, 8)))
    weights[3, 2, 1, 1] = weights[5, 0, 0, 2] = odd
    assert_each_window_right(winograd(x, weights), x, weights)


def test_ordinary_activations_are_transformed(winograd):
    """A NaN among the weights has every patch summed directly, which rounds differently."""
    weights, x = random((16, 32, 3, 3)), np.maximum(random((1, 32, 13, 13)), 0)
    spoiling = weights.copy()
    spoiling[0] = np.nan
    differs = (winograd(x, weights) != winograd(x, spoiling))[0, 1:]
    assert differs.any(axis=0).mean() > 0.95

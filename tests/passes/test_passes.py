"""Each pass does away with the steps that it should, and leaves the result as it was."""

import numpy as np
import pytest

import dualnet as dn
from dualnet.ops import activations
from dualnet.ops.convolution import Conv, ConvTranspose
from dualnet.ops.reduction import Normalize, Softmax
from dualnet.ops.window import Window
from dualnet.passes import simplify
from graphs import assert_close, compute, network, random

POINT = Window((1, 1), (1, 1), (1, 1), (0, 0), (0, 0))
SQUARE = Window((3, 3), (1, 1), (1, 1), (0, 0), (0, 0))
FIRST, LAST = (0, 3, 1, 2), (0, 2, 3, 1)


def steps(function, *arrays):
    """The CPU's steps, once their result has matched the unoptimised reference."""
    net, feeds = network(function, *arrays, backend="cpu")
    assert_close(net.run(feeds)["y0"], compute(function, *arrays, backend="reference", optimize=False), 5e-6)
    return net.explain(feeds).steps


def ops(function, *arrays):
    return [step.op for step in steps(function, *arrays)]


def conv(b, x, window=POINT, seed=0):
    """On a channels-last image, with a bias."""
    weights = b.constant(random((x.shape[3], x.shape[3], *window.size), seed=seed))
    y = b.transpose(b.add(Conv(window), b.transpose(x, FIRST), weights), LAST)
    return b.map("add", y, b.constant(random(x.shape[3:], seed=seed)))


def test_batch_norm_folds_into_the_weights():
    def layer(b, x):
        y = conv(b, x)
        for name, seed in (("sub", 1), ("div", 2), ("mul", 3), ("add", 4)):
            y = b.map(name, y, b.constant(random((8,), seed=seed) + 3))
        return y

    assert ops(layer, random((1, 4, 5, 8))) == ["Conv+add"]


def test_channels_last_residual_blocks_fuse():
    def blocks(b, x):
        for seed in range(3):
            x = b.map(activations.relu, b.map("add", x, conv(b, x, seed=seed)))
        return x

    assert ops(blocks, random((2, 4, 5, 8))) == ["Conv+add,max"] * 3


def test_convolution_absorbs_a_channels_last_pad():
    assert ops(lambda b, x: conv(b, b.pad(x, (0, 1, 2, 0), (0, 0, 1, 0)), SQUARE), random((1, 4, 5, 8))) == ["Conv+add"]


def test_pad_with_another_value_stays():
    assert len(ops(lambda b, x: conv(b, b.pad(x, (0, 1, 0, 0), (0,) * 4, 2), SQUARE), random((1, 4, 5, 8)))) > 1


def test_transposed_convolution_takes_an_epilogue():
    def layer(b, x):
        op = ConvTranspose(Window((2, 2), (2, 2), (1, 1), (0, 0), (0, 0)), (8, 10))
        y = b.add(op, x, b.constant(random((6, 8, 2, 2))))
        return b.map(activations.relu, b.map("add", y, b.constant(random((6, 1, 1)))))

    assert [op for op in ops(layer, random((1, 8, 4, 5))) if op != "copy"] == ["Conv+add,max"]


def test_producers_write_into_a_concatenation():
    assert ops(lambda b, x: b.concat([conv(b, x), conv(b, x, seed=1)], 3), random((1, 4, 5, 8))) == ["Conv+add"] * 2


def test_repeated_work_is_done_once():
    assert ops(lambda b, x: b.map("mul", b.add(Softmax(1), x), b.add(Softmax(1), x)), random((4, 9))) == ["Softmax+mul"]


def test_spelled_out_layer_norm():
    def layer(b, x):
        deviation = b.map("sub", x, b.reduce(x, "mean", [1]))
        return b.map(
            "div", deviation, b.map("sqrt", b.map("add", b.reduce(b.map("pow", deviation, 2), "mean", [1]), 1e-3))
        )

    assert ops(layer, random((4, 9))) == ["Normalize"]


def test_spelled_out_attention():
    def layer(b, q, k, v, mask):
        logits = b.map("add", b.map("div", b.matmul(q, k), 3), mask)
        powers = b.map("exp", b.map("sub", logits, b.reduce(logits, "max", [3])))
        return b.matmul(b.map("div", powers, b.reduce(powers, "sum", [3])), v)

    assert ops(layer, *map(random, [(2, 3, 5, 8), (2, 3, 8, 7), (2, 3, 7, 4), (2, 1, 1, 7)])) == ["Attention"]


@pytest.mark.parametrize(("axis", "shapes"), [(1, ["f32[2x1x8]", "f32[2x1x6]"]), (2, ["f32[2x9x8]", "f32[2x9x6]"])])
def test_rows_that_are_sliced_away_are_not_computed(axis, shapes):
    def head(b, x):
        y = b.map("add", b.matmul(b.add(Normalize(2, 1e-3), x), b.constant(random((8, 6)))), b.constant(random((9, 6))))
        return b.narrow(b.add(Softmax(2), y), axis, 3, 1)

    assert [step.result for step in steps(head, random((2, 9, 8)))][:2] == shapes


def test_division_in_an_activation_becomes_a_product():
    def layer(b, x):
        return b.map("mul", b.map("div", b.map(activations.relu, conv(b, x)), 6), 1.3)

    assert ops(layer, random((1, 4, 5, 8))) == ["Conv+add,max,mul"]


def test_division_stays_exact_before_a_rounding():
    x, weights = np.arange(1, 401, dtype=np.float32).reshape(-1, 1) * 41, np.ones((1, 1), np.float32)

    def layer(b, x):
        return b.map("floor", b.map("div", b.map(activations.relu, b.matmul(x, b.constant(weights))), 41))

    np.testing.assert_array_equal(compute(layer, x, backend="cpu"), x // 41)


def test_rules_that_never_settle_are_an_error(monkeypatch):
    monkeypatch.setattr(simplify, "merge_views", lambda b, node: b.add(node.op, *node.inputs))
    with pytest.raises(dn.DualnetError, match="does not settle at exp 'node'"):
        compute(lambda b, x: b.map("exp", x), random((3,)), backend="reference")

"""Reshapes as PyTorch's attention layer exports them cost no step."""

import numpy as np
import pytest

from dualnet.ops.attention import Attention
from dualnet.ops.matmul import MatMul
from graphs import assert_close, compute, network, random

BATCH, LENGTH, HEADS, DEPTH = 2, 5, 3, 4
WIDTH = HEADS * DEPTH


def layer(b, x):
    projected = b.add(MatMul(), b.transpose(x, (1, 0, 2)), b.constant(random((WIDTH, 2 * WIDTH)) / 4))
    merged = b.reshape(b.narrow(projected, 2, 0, WIDTH), (LENGTH, BATCH * HEADS, DEPTH))
    q = b.reshape(b.transpose(merged, (1, 0, 2)), (BATCH, HEADS, LENGTH, DEPTH))
    mixed = b.transpose(b.add(Attention(), q, b.transpose(q, (0, 1, 3, 2)), q), (2, 0, 1, 3))
    flat = b.add(MatMul(), b.reshape(mixed, (-1, WIDTH)), b.constant(random((WIDTH, WIDTH))))
    apart = b.reshape(b.map("add", flat, b.constant(random((WIDTH,)))), (LENGTH, BATCH, WIDTH))
    return b.map("add", b.transpose(apart, (1, 0, 2)), x)


def test_an_attention_layer_is_three_steps():
    x = random((BATCH, LENGTH, WIDTH))
    net, feeds = network(layer, x, backend="opencl")
    assert [step.op for step in net.explain().steps if step.op != "copy"] == ["MatMul", "Attention", "MatMul+add"]
    assert len(net.explain().steps) <= 4  # the result is transposed
    assert_close(net.run(feeds)["y0"], compute(layer, x, backend="reference", optimize=False))


@pytest.mark.parametrize("shape", [(2, 3, 4, 1, 2), (1, 6, 2, 2, 2), (6, 4, 2, 1), (3, 4, 2, 2), (3, 2, 2, 2, 2)])
def test_any_reshape_after_a_transpose_keeps_its_meaning(shape):
    x = random((48,))

    def function(b, x):
        return b.reshape(b.transpose(b.reshape(x, (2, 6, 4)), (1, 2, 0)), shape)

    np.testing.assert_array_equal(
        compute(function, x, backend="reference"), x.reshape(2, 6, 4).transpose(1, 2, 0).reshape(shape)
    )

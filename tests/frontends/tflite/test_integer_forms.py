"""Forms whose integers mean something else than their type suggests."""

import numpy as np
import pytest

from frontends.tflite.cases import state
from frontends.tflite.files import TANH, check, constant, fed, litert, options, result, run, single
from graphs import assert_close, random


def old_weights(*shape, seed=0):
    """Signed bytes, stored as uint8."""
    return constant(random(shape, np.int8, seed).view(np.uint8), 0.01)


def on_own_grid(*shape):
    """Floats that LiteRT quantises without loss."""
    values = random(shape, np.int8).astype(np.float32)
    values[..., 0] = 127
    return fed(values / 128)


def old_hybrid_layers():
    yield single("FULLY_CONNECTED", [on_own_grid(2, 16), old_weights(4, 16), random((4,))], options("FullyConnected"))
    settings = options("Conv2D", strideH=1, strideW=1)
    yield single("CONV_2D", [on_own_grid(1, 4, 4, 3), old_weights(4, 3, 3, 3), random((4,))], settings)
    yield single("EMBEDDING_LOOKUP", [fed(np.int32([2, 0, 3])), old_weights(4, 8)])
    cell = [old_weights(4, 8), old_weights(4, 4), random((4,)), state(2, 4)]
    settings = options("SequenceRNN", fusedActivationFunction=TANH)
    yield single("UNIDIRECTIONAL_SEQUENCE_RNN", [on_own_grid(2, 1, 8), *cell], settings)
    gates = [old_weights(4, width, seed=seed) for width in (8, 4) for seed in range(4)]
    cell = [*gates, None, None, None, *random((4, 4)), None, None, state(2, 4), state(2, 4)]
    settings = options("UnidirectionalSequenceLSTM", fusedActivationFunction=TANH)
    yield single("UNIDIRECTIONAL_SEQUENCE_LSTM", [on_own_grid(2, 1, 8), *cell], settings)


@pytest.mark.parametrize("file", list(old_hybrid_layers()))
def test_old_hybrid_weights_are_signed(file):
    (want,) = litert(file).values()
    assert_close(run(file)[0], want, 1e-5)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16"])
@pytest.mark.parametrize("mode", [{}, {"alignCorners": True}, {"halfPixelCenters": True}])
def test_bilinear_resize_of_plain_integers(dtype, mode):
    x = fed(random((1, 4, 5, 2), dtype))
    check(single("RESIZE_BILINEAR", [x, [7, 9]], options("ResizeBilinear", **mode), dtype), steps=1)


@pytest.mark.parametrize("scale", [None, 0.5])
@pytest.mark.parametrize("zero", [0, 3])
@pytest.mark.parametrize("adjoint", [False, True])
def test_a_product_of_bytes_into_int32(scale, zero, adjoint):
    x, y = (fed(random((2, 4, 4), np.int8, seed), scale, zero) for seed in range(2))
    check(single("BATCH_MATMUL", [x, y], options("BatchMatMul", adjY=adjoint), result("int32", scale)))

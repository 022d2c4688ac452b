"""Streams through the single-step RNN, LSTM and SVDF give what LiteRT's do."""

import numpy as np
import pytest

from dualnet.errors import ModelError
from frontends.tflite.cases import lstm_weights, state
from frontends.tflite.files import RELU, TANH, constant, fed, load, options, result, single
from frontends.tflite.test_state import assert_streams_alike, interpreter
from graphs import random

CHUNKS = [random((2, 3), seed=seed) for seed in range(6)]


def svdf(rank, memory, bias, activation):
    weights = [random((4, 3)), random((4, memory), seed=1), random((4 // rank,)) if bias else None]
    settings = options("SVDF", rank=rank, fusedActivationFunction=activation)
    return single("SVDF", [fed((2, 3)), *weights, state(2, 4 * memory)], settings)


def layers():
    cell = [random((4, 3)), random((4, 4), seed=1), random((4,)), state(2, 4)]
    yield "rnn", single("RNN", [fed((2, 3)), *cell], options("RNN", fusedActivationFunction=TANH))
    settings = options("LSTM", fusedActivationFunction=TANH)
    yield "lstm", single("LSTM", [fed((2, 3)), *lstm_weights(0), state(2, 4), state(2, 4)], settings)
    weights, gains = lstm_weights(1, coupled=True, peepholes=True, projected=True), [None, *random((3, 4))]
    settings = options("LSTM", fusedActivationFunction=TANH, cellClip=0.7, projClip=0.9)
    yield "lstm with all parts", single("LSTM", [fed((2, 3)), *weights, state(2, 2), state(2, 4), *gains], settings)
    inputs = [fed((2, 3)), state(2, 4), random((16, 7)), random((16,)), state(2, 4)]
    settings = options("LSTM", fusedActivationFunction=TANH, kernelType=1)
    yield "basic lstm", single("LSTM", inputs, settings, ["float32"] * 4, version=2)
    yield "svdf", svdf(2, 3, True, RELU)
    yield "svdf with no past", svdf(1, 1, False, 0)


@pytest.mark.parametrize("name", dict(layers()))
def test_a_stream(name):
    assert_streams_alike(dict(layers())[name], CHUNKS)


def test_svdf_on_kernels(native_backend):
    assert_streams_alike(svdf(2, 3, True, RELU), CHUNKS, native_backend)


@pytest.mark.parametrize("zero", [-128, 5])
def test_an_integer_svdf(zero):
    rng = np.random.default_rng(0)
    chunks = rng.integers(-128, 128, (8, 2, 3), np.int8)
    inputs = [
        fed(chunks[0], 1 / 64, 3),
        constant(rng.integers(-127, 128, (4, 3), np.int8), 1 / 128),
        constant(rng.integers(-3000, 3000, (4, 5), np.int16), 1 / 4096),
        constant(rng.integers(-99999, 99999, 2, np.int32), 1 / 4096 / 1000),
        result("int16", 1 / 1000, shape=(2, 20), isVariable=True),
    ]
    file = single("SVDF", inputs, options("SVDF", rank=2, fusedActivationFunction=RELU), result("int8", 0.03, zero), 3)
    engine, net = interpreter(file), load(file)
    ((given,), (taken,)), carried = (engine.get_input_details(), engine.get_output_details()), net.initial_state
    for chunk in chunks:
        engine.set_tensor(given["index"], chunk)
        engine.invoke()
        results = net.run({given["name"]: chunk} | carried)
        assert np.abs(results[taken["name"]].astype(int) - engine.get_tensor(taken["index"])).max() <= 1
        carried = {name: results[f"{name}:next"] for name in carried}


def test_a_rank_that_does_not_fit_is_named():
    with pytest.raises(ModelError, match="its rank 3 must divide its 4 filters"):
        load(svdf(3, 2, False, 0)).run({"t0_0": CHUNKS[0]})

import numpy as np
import pytest

import dualnet as dn
from dualnet.frontends.tflite.ops import LOWERINGS
from frontends.tflite.cases import IMAGE, PLAIN, QUANTIZED, i32, ints, operator_kinds
from frontends.tflite.files import (
    RELU6,
    SAME,
    VALID,
    File,
    assert_matches,
    check,
    constant,
    fed,
    litert,
    load,
    options,
    result,
    run,
    single,
)
from graphs import random


@pytest.mark.parametrize("name", PLAIN)
def test_operator_matches_litert(name):
    check(PLAIN[name])


@pytest.mark.parametrize("name", QUANTIZED)
def test_quantised_operator_is_within_one_step_of_litert(name):
    check(QUANTIZED[name], steps=1)


def test_every_builtin_operator_has_a_case():
    covered = {kind for file in (PLAIN | QUANTIZED).values() for kind in operator_kinds(file)}
    tested_apart = {"DENSIFY", "MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM", "READ_VARIABLE"}
    tested_apart |= {"LSTM", "RNN", "SVDF"}
    assert {kind for kind in LOWERINGS if kind.isupper()} - covered == tested_apart


def image_network():
    """What mobile vision models are made of, down to a result of one element."""
    graph = File().main

    def conv(x, features, depth, size=1, stride=1, padding=SAME):
        settings = options("Conv2D", padding=padding, strideH=stride, strideW=stride, fusedActivationFunction=RELU6)
        weights = graph.op("DEQUANTIZE", [random((features, size, size, depth), np.float16) / size])
        return graph.op("CONV_2D", [x, weights, random((features,))], settings)

    x = graph.op("PAD", [fed(random((1, 16, 16, 3)), shapeSignature=[-1, -1, -1, 3]), [[0, 0], [0, 1], [0, 1], [0, 0]]])
    stem = conv(x, 8, 3, size=3, stride=2, padding=VALID)
    settings = options("DepthwiseConv2D", strideH=1, strideW=1, depthMultiplier=1)
    x = graph.op("DEPTHWISE_CONV_2D", [stem, random((1, 3, 3, 8)), random((8,))], settings)
    x = graph.op("ADD", [conv(graph.op("PRELU", [x, random((1, 1, 8))]), 8, 8), stem], options("Add"))
    small = graph.op("MAX_POOL_2D", [x], options("Pool2D", strideH=2, strideW=2, filterHeight=2, filterWidth=2))
    size = graph.op("SLICE", [graph.op("SHAPE", [x], options("Shape", outType=2), "int32"), [1], [2]], out="int32")
    large = graph.op("RESIZE_BILINEAR", [small, size], options("ResizeBilinear", halfPixelCenters=True))
    x = conv(graph.op("CONCATENATION", [x, large], options("Concatenation", axis=3)), 8, 16)
    pooled = graph.op("MEAN", [x, [1, 2]], options("Reducer", keepDims=True))
    return graph.gives(graph.op("MUL", [x, graph.op("LOGISTIC", [pooled])], options("Mul")), conv(pooled, 1, 8))


def test_an_image_network_takes_any_size_and_moves_no_tensor(native_backend):
    file = image_network()
    with load(file, native_backend, strict=True) as net:
        (name,) = net.inputs
        assert net.inputs[name].shape == (None, None, None, 3)
        for shape in [(1, 16, 16, 3), (3, 10, 22, 3)]:
            feeds = {name: random(shape)}
            assert_matches(net.run(feeds), litert(file, feeds))
            assert [step.nodes for step in net.explain(feeds).steps if step.op == "copy"] == []


@pytest.mark.parametrize("name", [name for name in PLAIN if name.startswith(("TFLite_Det", "WHERE", "NON_MAX"))])
def test_detection_stays_on_its_device(name, native_backend):
    file = PLAIN[name]
    with load(file, native_backend, strict=name != "NON_MAX_SUPPRESSION_V5-1") as net:  # that one is soft
        assert_matches(net.run(file.feeds), litert(file, file.feeds))


@pytest.mark.parametrize("name", ["CONV_2D-0", "DEPTHWISE_CONV_2D-1", "FULLY_CONNECTED-0", "AVERAGE_POOL_2D-0"])
def test_quantised_layers_hold_on_real_kernels(name, native_backend):
    check(QUANTIZED[name], native_backend, steps=1)


def test_quantised_sums_do_not_overflow_half_precision():
    x, weights = fed(np.full((1, 64), 127, np.int8), 0.05), constant(np.full((2, 64), 127, np.int8), 0.004)
    file = single("FULLY_CONNECTED", [x, weights, None], options("FullyConnected"), result("int8", 2.0))
    assert run(file, precision="f16")[0].tolist() == [[round(64 * 127 * 127 * 0.05 * 0.004 / 2)] * 2]


@pytest.mark.parametrize("name", ["AVERAGE_POOL_2D-0", "AVERAGE_POOL_2D-1"])
def test_integer_means_round_as_in_litert(name, backend):
    check(QUANTIZED[name], backend)


@pytest.mark.parametrize("index", [-1, 7])
@pytest.mark.parametrize("batch_axes", [0, 1])
def test_an_index_out_of_range_is_an_error(index, batch_axes):
    file = single("GATHER", [fed(IMAGE), fed(i32([0, index], [1, 2]))], options("Gather", axis=1, batchDims=batch_axes))
    with pytest.raises(dn.DualnetError, match="outside the range"):
        run(file)


def test_a_cache_update_keeps_its_plan_as_the_position_moves(tmp_path):
    file = single("DYNAMIC_UPDATE_SLICE", [fed((6, 4)), fed((1, 4)), fed(i32(0, 0), name="at")])
    with load(file, dump_dir=tmp_path) as net:
        for row in range(6):
            feeds = file.feeds | {"at": i32(row, 0)}
            assert_matches(net.run(feeds), litert(file, feeds))
    assert len({path.name.split("_")[0] for path in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize(
    ("kind", "mean", "deviation"), [("RANDOM_UNIFORM", 0.5, 12**-0.5), ("RANDOM_STANDARD_NORMAL", 0, 1)]
)
def test_random_numbers_have_their_distribution_and_change_between_runs(kind, mean, deviation):
    with load(single(kind, [[100, 100]], options("Random", seed=3))) as net:
        first, second = (next(iter(net.run().values())) for _ in range(2))
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=0.03)
    assert (first != second).mean() > 0.99


def test_multinomial_draws_by_the_logits():
    odds = np.array([[0.1, 0.6, 0.3]], np.float32)
    (drawn,) = run(single("MULTINOMIAL", [fed(np.log(odds)), 5000], options("Random"), "int64"))
    assert np.bincount(drawn[0]) / 5000 == pytest.approx(odds[0], abs=0.03)


def test_an_empty_batch_gives_an_empty_result():
    file = single("FULLY_CONNECTED", [fed(ints((0, 4), dtype=np.float32)), random((5, 4))], options("FullyConnected"))
    assert run(file)[0].shape == (0, 5)


def test_a_transposed_convolution_of_an_empty_image_gives_the_bias(backend):
    inputs = [[1, 4, 3, 2], random((2, 3, 3, 4)), fed((1, 2, 0, 4)), [1.0, 2.0]]
    (got,) = run(single("TRANSPOSE_CONV", inputs, options("TransposeConv", strideH=2, strideW=3)), backend)
    np.testing.assert_array_equal(got, np.broadcast_to([1, 2], (1, 4, 3, 2)))

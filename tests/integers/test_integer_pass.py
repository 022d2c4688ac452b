"""Quantised models in each spelling: they run on integer kernels, and give what their definition does."""

import numpy as np
import pytest

import dualnet as dn
from dualnet.ops.integer import MOST_SAFE_TERMS
from dualnet_cpu.kernels.integer import panels
from frontends.onnx.build import declare, load, model, node, peer, run, single
from frontends.tflite import files
from graphs import assert_close, random
from integers.qdq import F, Qdq
from planning.conftest import plans  # noqa: F401


def residual(m):
    main = m.rounded(m("Clip", m.conv(m.x, (8, 8, 3, 3), pads=[1] * 4), F(0), F(6)), 0.03, -100)
    main, side = m.rounded(m.conv(main, (12, 8, 1, 1), 0.03), 0.04), m.rounded(m.conv(m.x, (12, 8, 1, 1)), 0.03, 5)
    return m("Relu", m("Add", main, side))


def padded_depthwise(m):
    padded = m.rounded(m("Pad", m.x, np.array([0, 0, 1, 0, 0, 0, 2, 1])), 0.02, 9)
    return m.conv(padded, (8, 1, 3, 3), group=8, strides=[2, 2])


def pooled_and_joined(m):
    largest = m.rounded(m("MaxPool", m.x, kernel_shape=[3, 3], pads=[1] * 4), 0.02, 9)
    average = m.rounded(m("AveragePool", m.x, kernel_shape=[3, 3], pads=[1] * 4), 0.017)
    return m("Concat", largest, average, axis=1)


def swish(m):
    return m("Mul", m.x, m.rounded(m("Sigmoid", m.x), 1 / 256, -128))


def squeezed(m):
    mean = m.rounded(m("Flatten", m("GlobalAveragePool", m.x)), 0.0031)
    return m("Gemm", mean, m.weights(5, 8)[0], transB=1)


def two_activations(m):
    return m("MatMul", m.x, m.rounded(m("Transpose", m.x, perm=[0, 1, 3, 2]), 0.02, 9))


def transposed(m):
    return m.conv(m.x, (8, 5, 3, 3), op="ConvTranspose", strides=[2, 2])


def one_axis(m):
    return m.conv(m.rounded(m("Reshape", m.x, np.array([2, 8, 42])), 0.02, 9), (6, 8, 3), pads=[1, 1])


def three_axes(m):
    return m.conv(m.rounded(m("Reshape", m.x, np.array([2, 2, 4, 6, 7])), 0.02, 9), (3, 2, 2, 2, 2))


NETWORKS = {  # with the ops of their steps after the first, which quantises; None where copies vary with the layout
    residual: ["IntegerConv"] * 3,
    padded_depthwise: ["IntegerConv"],
    pooled_and_joined: ["Pool(max)", "IntegerConv", "Map"],
    swish: ["Lookup"],
    squeezed: ["Reduce(sum)", "Map", "IntegerMatMul"],
    two_activations: ["IntegerMatMul"],
    transposed: None,
    one_axis: None,
    three_axes: None,
}


def steps_of(net, feeds):
    labels = [step.op.split("+")[0] for step in net.explain(feeds).steps if step.op != "copy"]
    return [label if label[0].isupper() else "Map" for label in labels]


@pytest.mark.parametrize("build", NETWORKS)
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_qdq_networks_run_on_bytes(build, dtype):
    m = Qdq(dtype, 2, 8, 6, 7)
    proto = m.proto(build(m))
    with load(proto, "cpu") as net:
        (got,), steps = net.run(m.feeds).values(), steps_of(net, m.feeds)
    (want,) = peer(proto, m.feeds)  # unoptimised, so in floats, which may land on the other side of a tie
    assert len(np.unique(want)) > 5 and got.dtype == want.dtype
    assert np.abs(got.astype(int) - want).max() <= 1 and np.mean(got != want) < 0.01
    np.testing.assert_array_equal(got, *run(proto, m.feeds, "reference"))
    assert sorted(steps[1:]) == sorted(NETWORKS[build] or steps[1:])
    assert not {"Conv", "MatMul"} & set(steps)


@pytest.mark.parametrize("build", [residual, pooled_and_joined])
def test_both_backends_give_the_same_bits(build):
    m = Qdq(np.int8, 2, 8, 6, 7)
    proto = m.proto(build(m))
    np.testing.assert_array_equal(*run(proto, m.feeds, "opencl", strict=True), *run(proto, m.feeds, "cpu"))


def test_one_plan_serves_many_image_sizes(plans):  # noqa: F811
    m = Qdq(np.uint8, 2, 8, 6, 7)
    proto = m.proto(m.conv(m.rounded(residual(m), 0.02), (12, 1, 3, 3), group=12))
    proto.graph.input[0].CopyFrom(declare("x", m.feeds["x"], ["n", 8, "h", "w"]))
    stream = [{"x": random(shape)} for shape in ((2, 8, 6, 7), (3, 8, 9, 5), (4, 8, 30, 41), (2, 8, 11, 13))]
    with load(proto, "cpu") as net:
        results = [net.run(feeds) for feeds in stream]
    assert len(plans) <= 2
    for feeds, got in zip(stream, results, strict=True):
        np.testing.assert_array_equal(*got.values(), *run(proto, feeds))


def test_sums_that_could_overflow_stay_floats():
    m = Qdq(np.uint8, 1, MOST_SAFE_TERMS * 3)
    m.feeds["x"][:] = -9
    y = m("MatMul", m.x, m("DequantizeLinear", np.full((m.feeds["x"].size, 1), 255, np.uint8), F(1e-6)))
    proto = m.proto(y, 1)
    np.testing.assert_array_equal(*run(proto, m.feeds, "cpu"), *peer(proto, m.feeds))
    assert "might overflow" in str(load(proto, "cpu").explain(m.feeds))


def test_a_bias_near_the_end_of_int32_does_not_wrap():
    m = Qdq(np.uint8, 4, 8)
    weights, scales = m.weights(8, 2, axis=1)
    bias = m("DequantizeLinear", np.int32([2**31 - 1, -(2**31)]), scales * F(0.02), axis=0)
    assert run(m.proto(m("Gemm", m.x, weights, bias)), m.feeds, "cpu")[0].tolist() == [[255, 0]] * 4


def dynamic_product():
    weights, scales = random((24, 7), np.int8), np.full(7, 1e-5, F)
    nodes = [
        node("DynamicQuantizeLinear", "x", "q,scale,zero"),
        node("MatMulInteger", "q,w,zero", "sums"),
        node("Cast", "sums", "floats", to=1),
        node("Mul", "scale,scales", "both"),
        node("Mul", "floats,both"),
    ]
    feeds = {"x": random((3, 5, 24))}
    return model(nodes, feeds, "y", {"w": weights // 2, "scales": scales}), feeds  # halved, or the peer saturates


@pytest.mark.parametrize(("precision", "tolerance"), [("f32", 1e-6), ("f16", 1e-3)])
def test_dynamic_quantisation_keeps_its_small_scales(native_backend, precision, tolerance):
    proto, feeds = dynamic_product()
    assert_close(*run(proto, feeds, native_backend, precision=precision), *peer(proto, feeds), tolerance)


def test_the_cross_check_sees_a_sum_that_is_off_by_one(monkeypatch):
    proto, feeds = dynamic_product()
    feeds["x"] = np.maximum(feeds["x"], -0.01)  # for a zero point of 1
    assert dn.crosscheck(proto, feeds, backends=("cpu", "reference")).ok
    pack = panels.pack

    def off_by_one(*arguments):
        packed = pack(*arguments)
        packed[0, 0, :4].view(np.int32)[0] += 1
        return packed

    monkeypatch.setattr("dualnet_cpu.kernels.integer.offers.pack", off_by_one)
    assert "int8" in dn.crosscheck(proto, feeds, backends=("cpu", "reference")).first.kernel


@pytest.mark.parametrize(("steps", "direction", "each"), [(1, "forward", ()), (5, "bidirectional", (12,))])
def test_dynamic_lstm_is_the_lstm_of_its_weights(steps, direction, each):
    ways, x = 1 + (direction == "bidirectional"), random((steps, 2, 4))
    w, r, bias = random((ways, 4, 12), np.int8), random((ways, 3, 12), np.int8), random((ways, 24))
    scale, zero = np.abs(random((ways, *each))) / 99, random((ways, *each), np.int8) // 9
    real = [((m - zero.reshape(ways, 1, -1).astype(F)) * scale.reshape(ways, 1, -1)).mT.copy() for m in (w, r)]
    settings = {"outputs": 3, "hidden_size": 3, "direction": direction}
    inputs = x, w, r, bias, None, None, None, None, scale, zero, scale, zero
    got = run(*single("com.microsoft.DynamicQuantizeLSTM", *inputs, **settings), "cpu")
    for mine, theirs in zip(got, peer(*single("LSTM", x, *real, bias, **settings)), strict=True):
        assert_close(mine, theirs, 1e-5)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("kind", ["FULLY_CONNECTED", "CONV_2D"])
def test_hybrid_layers_round_their_input_as_litert_does(kind, batch):
    if kind == "CONV_2D":
        shapes, settings = [(batch, 5, 6, 4), (7, 3, 3, 4)], files.options("Conv2D", strideH=1, strideW=1)
    else:
        shapes, settings = [(batch, 24), (7, 24)], files.options("FullyConnected", asymmetricQuantizeInputs=True)
    weights = files.constant(random(shapes[1], np.int8), np.linspace(0.01, 0.02, 7))
    file = files.single(kind, [files.fed(shapes[0]), weights, random((7,))], settings, version=5)
    files.check(file, "cpu")
    assert any("int8" in step.kernel for step in files.load(file, "cpu").explain(file.feeds).steps)

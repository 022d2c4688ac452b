"""Quantised models, as ONNX Runtime's quantiser writes them, and weights in narrow types."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from dualnet.errors import UnsupportedError
from frontends.onnx.build import agree, declare, floats, load, model, node, peer, run, single
from graphs import assert_close, random

X = random((2, 3, 8, 8))


def float_model():
    nodes = [
        node("Conv", "x,w,bias", "conv", pads=[1] * 4),
        node("LeakyRelu", "conv", "leaky", alpha=0.2),
        node("Sigmoid", "conv", "gate"),
        node("Mul", "leaky,gate", "gated"),
        node("Add", "gated,conv", "sum"),
        node("Concat", "sum,leaky", "joined", axis=1),
        node("AveragePool", "joined", "small", kernel_shape=[3, 3], strides=[2, 2]),
        node("GlobalAveragePool", "small", "mean"),
        node("Flatten", "mean", "flat"),
        node("Gemm", "flat,dense,offset", "hidden", transB=1),
        node("MatMul", "hidden,last", "logits"),
        node("Softmax", "logits"),
    ]
    shapes = {"w": (4, 3, 3, 3), "bias": (4,), "dense": (6, 8), "offset": (6,), "last": (6, 5)}
    proto = model(nodes, {}, [declare("y", X)], {name: random(shape) / 2 for name, shape in shapes.items()}, opset=17)
    proto.graph.input.append(declare("x", X, X.shape))
    return proto


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = [{"x": X}]

    def get_next(self):
        return self.left.pop() if self.left else None


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_each_quantised_node_is_within_one_step_of_the_peer(backend, form, per_channel, tmp_path):
    onnx.save(float_model(), tmp_path / "float.onnx")
    types = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QUInt8}
    types["reduce_range"] = True  # or the peer's own products saturate on CPUs without VNNI
    form = quantization.QuantFormat[form]
    quantization.quantize_static(
        tmp_path / "float.onnx", tmp_path / "q.onnx", Samples(), form, per_channel=per_channel, **types
    )
    proto = onnx.load(tmp_path / "q.onnx")
    names = [made.output[0] for made in proto.graph.node if made.op_type.startswith("Q")]
    assert len(names) > 10
    proto.graph.ClearField("output")
    proto.graph.output.extend(map(declare, names))
    for name, got, want in zip(names, run(proto, {"x": X}, backend), peer(proto, {"x": X}), strict=True):
        assert got.dtype == want.dtype == np.uint8
        assert np.abs(got.astype(int) - want).max() <= 1, name


def test_dynamic_quantisation(backend):
    w, scale, zero = random((8, 5), np.uint8), floats(1, 2, 3, 4, 5) / 99, random((5,), np.uint8)
    agree(*single("com.microsoft.DynamicQuantizeMatMul", X, w, scale, zero, random((5,))), backend)
    agree(*single("DynamicQuantizeLinear", X * 0, outputs=3), backend)


def test_quantising_rounds_halves_to_even_and_saturates(backend):
    x = floats(0.25, 0.75, 1.25, -0.25, -0.75, 99, -99, np.inf)
    assert run(*single("QuantizeLinear", x, np.float32(0.5), np.int8(3)), backend)[0].tolist() == [
        3,
        5,
        5,
        3,
        1,
        127,
        -128,
        127,
    ]


@pytest.mark.parametrize("zeros", [None, random((5, 2), np.uint8)], ids=["symmetric", "with zero points"])
def test_packed_weights(zeros):
    weights = random((5, 3, 8), np.uint8), random((5, 3)), zeros
    agree(*single("com.microsoft.MatMulNBits", random((2, 40)), *weights, K=40, N=5, block_size=16, bits=4))


@pytest.mark.parametrize(
    "dtype", [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn]
)
def test_narrow_weights_are_dequantised_in_blocks(dtype):
    w, scales = random((3, 5), np.int8).astype(dtype), random((3, 3))
    (got,) = run(*single("DequantizeLinear", w, scales, fed=0, axis=1, block_size=2, opset=25))
    assert_close(got, w.astype(np.float32) * scales.repeat(2, 1)[:, :5])


def test_four_bit_activations_saturate_at_four_bits():
    nodes = [node("QuantizeLinear", "x,scale,zero", "q"), node("DequantizeLinear", "q,scale,zero")]
    proto = model(nodes, {"x": X}, "y", {"scale": np.float32(0.125), "zero": np.array(2, ml_dtypes.int4)})
    assert_close(run(proto, {"x": X})[0], (X * 8).round().clip(-10, 5) / 8)


def test_bfloat16_weights_may_be_cast_but_not_computed_with():
    w = X.astype(ml_dtypes.bfloat16)
    assert_close(run(*single("Cast", w, to=1, fed=0))[0], w.astype(np.float32))
    with pytest.raises(UnsupportedError, match="bfloat16 for Add"):
        load(single("Add", w, w, fed=0)[0])

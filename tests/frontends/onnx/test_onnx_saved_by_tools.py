"""The ops that ONNX Runtime's optimiser and quantisers write."""

import numpy as np
import onnx
import onnxruntime
import pytest

from dualnet.errors import ModelError, UnsupportedError
from frontends.onnx.build import agree, assert_all_close, load, model, node, peer, run, single
from graphs import random

IMAGE, FILTERS = random((2, 4, 6, 6)), random((4, 2, 3, 3), seed=1)
F = np.float32


def codes(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(-60, 60, shape).astype(dtype) + dtype(128 * (dtype is np.uint8))


def saved(proto, folder, level="ORT_ENABLE_EXTENDED"):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath, options.log_severity_level = str(folder / "saved.onnx"), 4
    onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    return onnx.load(folder / "saved.onnx")


ON_BOTH = [("Relu", {}), ("Sigmoid", {}), ("Tanh", {}), ("LeakyRelu", {"alpha": 0.3})]
ON_BOTH += [("HardSigmoid", {"alpha": 0.4, "beta": 0.1})]
ON_GEMM = [("Elu", {"alpha": 0.5}), ("Selu", {"gamma": 2.0}), ("Softplus", {}), ("Softsign", {})]
ON_GEMM += [("ThresholdedRelu", {"alpha": 0.2})]


@pytest.mark.parametrize(
    ("layer", "activation", "attributes"),
    [*(("Conv", *x) for x in [*ON_BOTH, ("Clip", {})]), *(("Gemm", *x) for x in ON_BOTH + ON_GEMM)],
)
def test_a_saved_optimised_model_gives_the_originals_results(layer, activation, attributes, tmp_path):
    if layer == "Conv":
        first, x, w = node("Conv", "x,w,b", "h", group=2, pads=[1, 0, 1, 0]), IMAGE, FILTERS
    else:
        first, x, w = node("Gemm", "x,w,b", "h", alpha=0.5, transB=1), random((3, 5)), random((4, 5), seed=1)
    last = node(activation, "h,low,high" if activation == "Clip" else "h", **attributes)
    constants = {"w": w, "b": random((4,)), "low": F(-0.5), "high": F(0.7)}
    original = model([first, last], {"x": x}, constants=constants, opset=17)
    optimised = saved(original, tmp_path)
    assert [step.op_type for step in optimised.graph.node] == [f"Fused{layer}"]
    assert_all_close(run(optimised, {"x": x}), peer(original, {"x": x}))


def test_a_fused_residual_comes_before_the_activation(backend):
    inputs = IMAGE, FILTERS, random((4,)), random((2, 4, 4, 4), seed=2)
    agree(*single("com.microsoft.FusedConv", *inputs, group=2, activation="Relu"), backend)


def test_integer_layers_with_channels_last():
    image = codes(1, 6, 6, 4)
    agree(*single("com.microsoft.NhwcMaxPool", image, kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1))
    scaled = image, F(0.5), np.uint8(120), codes(3, 4, 3, 3), F(0.25), np.uint8(128), F(64), np.uint8(100)
    agree(*single("com.microsoft.QLinearConv", *scaled, channels_last=1, pads=[1, 1, 0, 0]))


def test_a_file_for_one_cpu_says_how_to_save_it_again():
    with pytest.raises(UnsupportedError, match=r"one kind of processor .*ORT_ENABLE_EXTENDED\), in 'y0'"):
        load(single("com.microsoft.nchwc.Conv", IMAGE, FILTERS)[0])


@pytest.mark.parametrize("per_column", [False, True])
@pytest.mark.parametrize("past", [False, True])
def test_quantized_attention(per_column, past, backend):
    scale = np.abs(random((24,))) / 99 if per_column else F(0.01)
    zero = codes(24) if per_column else np.uint8(125)
    inputs = [
        codes(2, 3, 8),
        codes(8, 24),
        random((24,)),
        F(0.02),
        scale,
        np.int32([3 + 2 * past, 2]),
        np.uint8(130),
        zero,
    ]
    inputs += [random((2, 2, 2, 2, 4))] * past
    agree(
        *single("com.microsoft.QAttention", *inputs, outputs=1 + past, num_heads=2, unidirectional=int(past)), backend
    )


@pytest.mark.parametrize("segmented", [False, True])
def test_quantized_embeddings(segmented):
    tokens, mask = np.int32([[1, 5, 2], [0, 3, 3]]), np.int32([[1, 1, 1], [1, 1, 0]])
    stored = [codes(6, 8), codes(4, 8), codes(2, 8), codes(8), codes(8)[::-1]]
    scales, zeros = [F(0.01 * n) for n in range(1, 6)], [np.uint8(120 + n) for n in range(5)]
    for group in () if segmented else (stored, scales, zeros):
        group[2] = None
    inputs = tokens, tokens % 2 if segmented else None, *stored, mask, *scales, *zeros
    agree(*single("com.microsoft.QEmbedLayerNormalization", *inputs, fed=2, outputs=2, epsilon=1e-5))


@pytest.mark.parametrize("quant_type", [0, 1])
@pytest.mark.parametrize(("depth", "width"), [(32, 4), (7, 5)])
def test_four_bit_floats(quant_type, depth, width):
    packed = np.random.default_rng(0).integers(0, 256, (depth * width + 1) // 2, np.uint8)
    inputs = random((2, 3, depth)), packed, random((-(-depth * width // 16),))
    sizes = {"K": depth, "N": width, "quant_type": quant_type}
    agree(*single("com.microsoft.MatMulBnb4", *inputs, block_size=16, **sizes))
    with pytest.raises(ModelError, match="in blocks of 64"):
        run(*single("com.microsoft.MatMulBnb4", *inputs, block_size=64, **sizes))

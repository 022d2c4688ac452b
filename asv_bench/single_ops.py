"""Each ONNX op alone, at a size that real models use. `tools/op_speed.py` times them all, and `kernels` a few."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper, parser

from .models import Model

Drawn = Callable[[np.random.Generator], np.ndarray]

NO_WORK = set(
    """BlackmanWindow Constant ConstantOfShape EyeLike HammingWindow HannWindow If MelWeightMatrix Range Shape Size
    Optional OptionalGetElement OptionalHasElement ConcatFromSequence SplitToSequence SequenceAt SequenceConstruct
    SequenceEmpty SequenceErase SequenceInsert SequenceLength SequenceMap""".split()  # noqa: SIM905
)
"""These are worked out while planning, or only pass tensors on."""


@dataclass(frozen=True)
class SingleOp:
    op: str
    inputs: tuple[Any, ...]
    """Each is drawn, or is given, or is None if it is left out. The first `fed` are fed, and the rest are constants."""
    fed: int
    outputs: int
    opset: int
    attributes: dict[str, Any]

    @property
    def is_random(self) -> bool:
        return self.op.startswith(("Random", "Bernoulli", "Multinomial"))

    def model(self) -> Model:
        rng, (domain, _, op) = np.random.default_rng(0), self.op.rpartition(".")
        names = ["" if x is None else f"x{index}" for index, x in enumerate(self.inputs)]
        arrays = {
            name: np.asarray(x(rng) if callable(x) else x) for name, x in zip(names, self.inputs, strict=True) if name
        }
        feeds = {name: arrays.pop(name) for name in names[: self.fed] if name}
        results = [f"y{index}" for index in range(self.outputs)]
        graph = helper.make_graph(
            [helper.make_node(op, names, results, op, domain=domain, **self.attributes)],
            op,
            [
                helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
                for k, x in feeds.items()
            ],
            list(map(helper.make_empty_tensor_value_info, results)),
            [numpy_helper.from_array(x, name) for name, x in arrays.items()],
        )
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return Model(helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString(), feeds)


SINGLE_OPS: dict[str, SingleOp] = {}
"""By the op's name, and a few words where it has several cases."""


def add(ops: str, *inputs: Any, label: str = "", fed: int = 1, outputs: int = 1, opset: int = 21, **given: Any) -> None:
    for op in ops.split():
        SINGLE_OPS[f"{op} {label}".strip()] = SingleOp(op, inputs, fed, outputs, opset, given)


def normal(*shape: int, deviation: float = 1) -> Drawn:
    return lambda rng: rng.standard_normal(shape, np.float32) * np.float32(deviation)


def weights(*shape: int) -> Drawn:
    return normal(*shape, deviation=0.05)


def between(low: float, high: float, *shape: int, dtype: Any = np.float32) -> Drawn:
    return lambda rng: rng.uniform(low, high, shape).astype(dtype)


def below(limit: int, *shape: int, dtype: Any = np.int64) -> Drawn:
    return between(0, limit, *shape, dtype=dtype)


def mask(share: float, *shape: int) -> Drawn:
    return lambda rng: rng.random(shape) < share


def boxes(*shape: int) -> Drawn:
    def draw(rng: np.random.Generator) -> np.ndarray:
        corners = rng.uniform(0, 600, (*shape, 2))
        return np.concatenate([corners, corners + rng.uniform(20, 120, corners.shape)], -1).astype(np.float32)

    return draw


def floats(*values: float) -> np.ndarray:
    return np.array(values, np.float32)


_TOKENS, _IMAGE, _SMALL_IMAGE = (1, 512, 768), (1, 64, 112, 112), (1, 256, 28, 28)
TOKENS, IMAGE, SMALL_IMAGE, FEATURES = normal(*_TOKENS), normal(*_IMAGE), normal(*_SMALL_IMAGE), normal(768)
STEP, MIDDLE = np.float32(0.05), np.uint8(128)


def _elementwise() -> None:
    add("Abs Asinh Atan Ceil Celu Cos Cosh Dropout Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity IsInf", TOKENS)
    add("IsNaN LeakyRelu Mish Neg Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Tanh", TOKENS)
    add("ThresholdedRelu com.microsoft.Gelu com.microsoft.QuickGelu", TOKENS)
    add("Swish", TOKENS, opset=24)
    add("Expm1 Log1p", between(0, 2, *_TOKENS), opset=29)
    add("Acos Asin Atanh Tan", between(-0.9, 0.9, *_TOKENS))
    add("Acosh Log Reciprocal Sqrt", between(1, 9, *_TOKENS))
    add("Add Sub Mul Max Min Mean Sum Equal Greater GreaterOrEqual Less LessOrEqual", TOKENS, TOKENS, fed=2)
    add("Div", TOKENS, between(1, 9, 1, 512, 1), fed=2)
    add("Pow", between(1, 9, *_TOKENS), np.float32(0.3))
    add("Mod", TOKENS, np.float32(0.3), label="of floats", fmod=1)
    add("Mod Div", below(30000, *_TOKENS), 80, label="of integers")
    add("And Or Xor", mask(0.5, 12, 512, 512), mask(0.5, 512, 512), fed=2)
    add("Not", mask(0.5, 12, 512, 512))
    add("BitwiseAnd BitwiseOr BitwiseXor", *[below(1 << 30, *_TOKENS, dtype=np.int32)] * 2, fed=2)
    add("BitwiseNot", below(1 << 30, *_TOKENS, dtype=np.int32))
    add("BitShift", below(1 << 30, *_TOKENS, dtype=np.uint32), np.uint32(4), direction="RIGHT")
    add("BitCast", TOKENS, to=TensorProto.INT32, opset=26)
    add("Cast", below(256, 1, 3, 640, 640, dtype=np.uint8), label="from bytes", to=TensorProto.FLOAT)
    add("Cast", TOKENS, label="to integers", to=TensorProto.INT64)
    add("CastLike", TOKENS, np.float16(0))
    add("Clip", IMAGE, np.float32(0), np.float32(6))
    add("PRelu", IMAGE, normal(64, 1, 1))
    add("Where", mask(0.5, 512, 512), normal(12, 512, 512), np.float32(-1e4), fed=2)
    add("com.microsoft.BiasGelu com.microsoft.FastGelu", TOKENS, FEATURES)
    add("RandomNormalLike RandomUniformLike", normal(1, 192, 1000))
    add("RandomNormal RandomUniform", shape=[1, 192, 1000])
    add("Bernoulli", between(0, 1, *_TOKENS))
    add("Multinomial", normal(8, 32000))


def _reductions() -> None:
    reductions = "ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceSum ReduceSumSquare"
    add(reductions, TOKENS, [-1])
    add("ReduceLogSum ReduceProd", between(0.9, 1.1, *_TOKENS), [-1])
    add("ReduceMean ReduceMax", IMAGE, [1], label="of channels")
    add("ArgMax ArgMin", normal(16, 32000), axis=1)
    add("ArgMax", normal(1, 21, 512, 512), label="of channels", axis=1)
    add("Softmax LogSoftmax Hardmax", normal(12, 384, 384))
    add("Softmax", normal(1, 16, 4, 8400), label="of channels", axis=1)
    add("CumSum", normal(256, 4096), 1)
    add("CumSum", normal(1, 72000, 9), 1, label="of phases")
    add("CumProd", between(0.99, 1.01, 256, 4096), 1, opset=26)
    add("LayerNormalization", TOKENS, FEATURES, FEATURES)
    add("SimplifiedLayerNormalization", TOKENS, FEATURES)
    add("RMSNormalization", TOKENS, FEATURES, opset=23)
    add(
        "com.microsoft.SkipLayerNormalization com.microsoft.SkipSimplifiedLayerNormalization",
        TOKENS,
        TOKENS,
        FEATURES,
        fed=2,
    )
    add("LpNormalization", TOKENS)
    add("BatchNormalization", IMAGE, *[normal(64)] * 3, between(1, 2, 64))
    add("InstanceNormalization", IMAGE, normal(64), normal(64))
    add("GroupNormalization", normal(1, 320, 64, 64), normal(320), normal(320), num_groups=32)
    add("MeanVarianceNormalization", IMAGE)
    add("LRN", normal(1, 96, 55, 55), size=5)


def _movement() -> None:
    add("Flatten", SMALL_IMAGE)
    add("Reshape", TOKENS, [512, 12, 64])
    add("Squeeze Unsqueeze", TOKENS, [0])
    add("Transpose", normal(1, 512, 12, 64), label="of heads", perm=(0, 2, 1, 3))
    add("Transpose", IMAGE, label="to channels last", perm=(0, 2, 3, 1))
    add("Transpose", normal(1, 640, 640, 3), label="of colours", perm=(0, 3, 1, 2))
    add("Concat", IMAGE, IMAGE, fed=2, axis=1)
    add("Split", normal(1, 512, 2304), outputs=3, axis=2, num_outputs=3)
    add("Slice", normal(1, 3, 640, 640), [0, 1], [640, 640], [2, 3], [2, 2])
    add("Expand", normal(1, 8, 1, 512, 64), [1, 8, 4, 512, 64])
    add("Tile", normal(1, 300, 256), [8, 1, 1])
    for mode in ("constant", "reflect", "edge"):
        add("Pad", IMAGE, [0, 0, 1, 1] * 2, label=mode, mode=mode)
    add("CenterCropPad", normal(3, 512, 680), [448, 448], axes=[1, 2])
    add("DepthToSpace SpaceToDepth", IMAGE, blocksize=2)
    add("Col2Im", normal(1, 16 * 9, 56 * 56), [56, 56], [3, 3], pads=[1] * 4)
    add("Trilu", normal(1024, 1024))
    add("OneHot", below(1000, 512), 1000, floats(0, 1))
    add("ReverseSequence", normal(200, 16, 256), below(201, 16), fed=2)


def _selection() -> None:
    add("Gather", normal(8000, 768), below(8000, 1, 512), label="of rows", fed=2)
    add("Gather", normal(256, 4096), below(4096, 2048), label="of columns", fed=2, axis=1)
    add("GatherElements", normal(512, 2048), below(2048, 512, 512), fed=2, axis=1)
    add("GatherND", normal(8, 8400, 84), lambda rng: rng.integers(0, (8, 8400), (2400, 2)), fed=2)
    add("ScatterND", normal(4096, 256), lambda rng: rng.permutation(4096)[:1024, None], normal(1024, 256), fed=3)
    scattered = normal(2048, 64), below(2048, 8192, 64), normal(8192, 64)
    add("ScatterElements", *scattered, fed=3, reduction="add")
    add("Scatter", *scattered, fed=3, opset=10)
    add("TensorScatter", normal(1, 8, 1024, 64), normal(1, 8, 1, 64), [500], fed=3, opset=24)
    add(
        "MaxUnpool",
        normal(1, 64, 56, 56),
        np.arange(0, 64 * 112 * 112, 4).reshape(1, 64, 56, 56),
        fed=2,
        kernel_shape=[2, 2],
        strides=[2, 2],
    )
    add("TopK", normal(8, 50000), [100], outputs=2)
    add("TopK", normal(2048, 64), [4], label="of experts", outputs=2)
    add("TopK", normal(1, 32000), [32000], label="as a sort", outputs=2)
    add("NonZero", mask(0.02, 512, 1024))
    add("Compress", normal(8400, 84), mask(0.1, 8400), fed=2, axis=0)
    add("Unique", below(1000, 4096), outputs=4)
    scores = between(0, 0.26, 1, 80, 8400)
    add("NonMaxSuppression", boxes(1, 8400), scores, [100], floats(0.5), floats(0.25), fed=2)
    add("NonMaxSuppression", boxes(1, 4000), normal(1, 1, 4000), [1000], floats(0.7), label="of proposals", fed=2)


def _sampling() -> None:
    for mode in ("nearest", "linear", "cubic"):
        add("Resize", normal(1, 64, 56, 56), None, floats(1, 1, 2, 2), label=mode, mode=mode)
    add(
        "Resize", normal(1, 3, 720, 1280), None, None, [1, 3, 224, 224], label="antialiased", mode="linear", antialias=1
    )
    add("Upsample", SMALL_IMAGE, floats(1, 1, 2, 2), opset=9)
    add("GridSample", normal(8, 32, 64, 64), normal(8, 300, 12, 2, deviation=0.5), fed=2)
    add("GridSample", normal(1, 3, 256, 448), between(-1, 1, 1, 256, 448, 2), label="of colours", fed=2)
    add("AffineGrid", normal(4, 2, 3), [4, 3, 256, 256])
    add("DeformConv", normal(1, 64, 56, 56), weights(64, 64, 3, 3), normal(1, 18, 56, 56), fed=3, pads=[1] * 4)
    regions = {"fed": 2, "spatial_scale": 0.125}
    add("RoiAlign", normal(1, 256, 88, 88), boxes(200), below(1, 200), output_height=7, output_width=7, **regions)
    add(
        "MaxRoiPool",
        normal(1, 256, 88, 88),
        lambda rng: np.insert(boxes(100)(rng), 0, 0, 1),
        pooled_shape=[7, 7],
        **regions,
    )
    add("STFT", normal(1, 160000, 1), 160, normal(512), 512)
    add("STFT", normal(1, 48000, 1), 160, normal(400), 400, label="of 400")
    add("DFT", normal(192, 64, 64, 2), None, 1)


def _layers() -> None:
    add("MatMul", TOKENS, weights(768, 768))
    add("MatMul", normal(12, 384, 64), normal(12, 64, 384), label="of two tensors", fed=2)
    add("Gemm", normal(1, 2048), weights(1000, 2048), normal(1000), transB=1)
    add("com.microsoft.FusedMatMul", TOKENS, weights(768, 768), alpha=0.5, transB=1)
    add("Einsum", normal(1, 100, 256), SMALL_IMAGE, fed=2, equation="bqc,bchw->bqhw")
    add("Det", normal(4096, 3, 3))
    same = partial(add, "Conv", pads=[1] * 4)
    same(SMALL_IMAGE, weights(256, 256, 3, 3))
    same(IMAGE, weights(64, 1, 3, 3), label="depthwise", group=64)
    same(normal(1, 128, 56, 56), weights(128, 4, 3, 3), label="narrow groups", group=32)
    add("Conv", normal(1, 64, 16000), weights(64, 64, 7), label="dilated signal", dilations=[3], pads=[9, 9])
    add("Conv", normal(1, 32, 16, 32, 32), weights(32, 32, 3, 3, 3), label="volume", pads=[1] * 6)
    add("ConvTranspose", SMALL_IMAGE, weights(256, 64, 4, 4), strides=[2, 2], pads=[1] * 4)
    add("ConvTranspose", normal(1, 256, 400), weights(256, 128, 16), label="signal", strides=[8], pads=[4, 4])
    add("MaxPool AveragePool LpPool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    add("MaxPool", IMAGE, label="with indices", outputs=2, kernel_shape=[2, 2], strides=[2, 2])
    add("GlobalAveragePool GlobalMaxPool GlobalLpPool", SMALL_IMAGE)
    for op, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
        add(op, normal(200, 1, 256), *[weights(1, gates * 256, 256)] * 2, hidden_size=256)
    turn = "(int64 i, bool go, float[256] h) => (bool on, float[256] next) {on = Identity(go) next = Tanh(h)}"
    add("Loop", 400, True, normal(256), fed=3, body=parser.parse_graph(f"turn {turn}"))
    turn = "(float[256] h, float[256] row) => (float[256] next) {sum = Add(h, row) next = Tanh(sum)}"
    add("Scan", normal(256), normal(400, 256), fed=2, num_scan_inputs=1, body=parser.parse_graph(f"turn {turn}"))
    add("Attention", *[normal(1, 12, 384, 64)] * 3, fed=3, opset=23)
    add("RotaryEmbedding", normal(1, 12, 512, 64), *[normal(1, 512, 32)] * 2, opset=23)
    add("com.microsoft.MultiHeadAttention", TOKENS, TOKENS, TOKENS, fed=3, num_heads=12)
    add("com.microsoft.Attention", TOKENS, weights(768, 2304), weights(2304), num_heads=12)


def _quantised() -> None:
    codes, small = partial(below, 256, dtype=np.uint8), partial(between, -60, 60, dtype=np.int8)
    add("QuantizeLinear", TOKENS, STEP, MIDDLE)
    add("DequantizeLinear", codes(*_TOKENS), STEP, MIDDLE)
    add("DynamicQuantizeLinear", TOKENS, outputs=3)
    for integer, linear, x, w in (
        ("MatMulInteger", "QLinearMatMul", codes(*_TOKENS), small(768, 768)),
        ("ConvInteger", "QLinearConv", codes(*_SMALL_IMAGE), small(256, 256, 1, 1)),
    ):
        add(integer, x, w, MIDDLE)
        add(linear, x, STEP, MIDDLE, w, STEP, np.int8(0), np.float32(4), MIDDLE)
    add("com.microsoft.DynamicQuantizeMatMul", TOKENS, small(768, 768), STEP)
    add("com.microsoft.QLinearAdd com.microsoft.QLinearMul", *[codes(*_IMAGE), STEP, MIDDLE] * 2, STEP, MIDDLE, fed=4)
    add(
        "com.microsoft.MatMulNBits",
        normal(1, 2048),
        codes(2048, 64, 16),
        weights(2048 * 64),
        K=2048,
        N=2048,
        bits=4,
        block_size=32,
    )


for _family in (_elementwise, _reductions, _movement, _selection, _sampling, _layers, _quantised):
    _family()

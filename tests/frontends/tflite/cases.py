"""One small file for each form of each builtin operator, to compare with LiteRT and for the fuzzer to bend."""

import itertools

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from frontends.tflite.files import (
    RELU,
    RELU6,
    RELU_N1_TO_1,
    SAME,
    TANH,
    VALID,
    File,
    constant,
    fed,
    options,
    result,
    single,
)
from graphs import random

IMAGE = (2, 7, 6, 4)


def ints(shape, low=-9, high=9, dtype=np.int32, seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def i32(*values):
    return np.array(values, np.int32)


def f32(*values):
    return np.array(values, np.float32)


def elementwise():
    wide = np.concatenate([random((20,)) * 4, f32(-2.5, -0.5, 0, 0.5, 1.5, 2.5)])
    unary = "ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOGISTIC NEG RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND SIGN SIN"
    for kind in [*unary.split(), "SQUARE", "TANH", "ZEROS_LIKE"]:
        yield single(kind, [fed(wide)])
    for kind in ("LOG", "SQRT", "RSQRT"):
        yield single(kind, [fed(np.abs(wide) + 1)])
    for kind in ("MAXIMUM", "MINIMUM", "PRELU", "SQUARED_DIFFERENCE", "FLOOR_DIV", "FLOOR_MOD"):
        yield single(kind, [fed((2, 3, 4)), fed((3, 1))])
    for kind in ("ATAN2", "STABLEHLO_ADD", "STABLEHLO_MULTIPLY", "STABLEHLO_MAXIMUM", "STABLEHLO_MINIMUM", "ADD_N"):
        yield single(kind, [fed((3, 4)), fed(random((3, 4), seed=1))])
    for kind, activation in zip(("ADD", "SUB", "MUL", "DIV"), (RELU, RELU6, RELU_N1_TO_1, RELU), strict=True):
        yield single(kind, [fed((2, 3, 4)), fed((4,))], options(kind.title(), fusedActivationFunction=activation))
    for kind in ("ADD", "MUL", "DIV", "FLOOR_DIV", "FLOOR_MOD", "BITWISE_XOR"):
        yield single(kind, [fed(ints((5, 4))), fed(i32(-3, 2, 4, -1))], out="int32")
    yield single("STABLEHLO_AND", [fed(ints((4,))), fed(i32(-3, 2, 4, -1))], out="int32")
    for kind in ("POW", "RIGHT_SHIFT"):
        yield single(kind, [fed(ints((5, 4))), fed(i32(0, 1, 2, 5))], out="int32")
    yield single("POW", [fed(np.abs(wide)), 1.7])
    for kind in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
        yield single(kind, [fed(ints((5, 4), -2, 2)), fed(ints((4,), -2, 2))], out="bool")
    for kind in ("LOGICAL_AND", "LOGICAL_OR"):
        yield single(kind, [fed(random((5, 4), bool)), fed(np.array([True, False] * 2))], out="bool")
    yield single("LOGICAL_NOT", [fed(random((5, 4), bool))], out="bool")
    yield single("LEAKY_RELU", [fed(wide)], options("LeakyRelu", alpha=1.5))
    for approximate in (False, True):
        yield single("GELU", [fed(wide)], options("Gelu", approximate=approximate))
    for kind in ("SELECT", "SELECT_V2"):
        yield single(kind, [fed(np.array([True, False, True])), fed((3, 3)), fed(random((3, 3), seed=1))])
    yield single("BUCKETIZE", [fed(wide)], options("Bucketize", boundaries=[-1, 0, 2.5]), "int32")
    for dtype in ("int32", "bool", "int64"):
        yield single("CAST", [fed(wide)], out=dtype)
    yield single("CAST", [fed(ints((9,), -300, 300))], out="uint8")
    yield single("BITCAST", [fed((3, 2))], out="uint8")
    yield single("BITCAST", [fed(ints((3, 2), dtype=np.int16))], out="int32")
    yield single("FAKE_QUANT", [fed(wide)], options("FakeQuant", min=-1.3, max=3.1, numBits=6))
    yield single("DEQUANTIZE", [fed(wide.astype(np.float16))])


def layers():
    for padding, stride, dilation in [(SAME, 1, 1), (SAME, 2, 1), (VALID, 2, 1), (SAME, 3, 2), (VALID, 1, 2)]:
        window = {"padding": padding, "strideH": stride, "strideW": 2, "dilationHFactor": dilation}
        for depth in (4, 2):
            settings = options("Conv2D", **window, fusedActivationFunction=RELU6)
            yield single("CONV_2D", [fed(IMAGE), random((6, 3, 2, depth)), random((6,))], settings)
        settings = options("DepthwiseConv2D", **window, depthMultiplier=stride, fusedActivationFunction=RELU)
        yield single("DEPTHWISE_CONV_2D", [fed(IMAGE), random((1, 3, 2, 4 * stride)), random((4 * stride,))], settings)
        settings = options("Conv3D", **window, strideD=2, dilationDFactor=1)
        yield single("CONV_3D", [fed((1, 5, 7, 6, 2)), random((2, 3, 2, 2, 3)), random((3,))], settings)
    for padding, size in [(SAME, (14, 18)), (SAME, (13, 16)), (VALID, (15, 19)), (VALID, (16, 21))]:
        settings = options("TransposeConv", padding=padding, strideH=2, strideW=3, fusedActivationFunction=RELU)
        yield single("TRANSPOSE_CONV", [[2, *size, 5], random((5, 3, 4, 4)), fed(IMAGE), random((5,))], settings)
    settings = options("Conv3D", padding=SAME, strideD=2, strideH=1, strideW=2)
    yield single("CONV_3D_TRANSPOSE", [[1, 6, 4, 5, 3], random((3, 2, 3, 3, 2)), fed((1, 3, 4, 3, 2))], settings)
    for keep in (False, True):
        settings = options("FullyConnected", keepNumDims=keep, fusedActivationFunction=RELU)
        yield single("FULLY_CONNECTED", [fed((2, 3, 4)), random((5, 4)), random((5,))], settings)
    yield single("FULLY_CONNECTED", [fed((2, 3, 4)), fed((5, 12)), None], options("FullyConnected"))
    for x, y in itertools.product((False, True), repeat=2):
        yield single("BATCH_MATMUL", [fed((2, 1, 4, 4)), fed((3, 4, 4))], options("BatchMatMul", adjX=x, adjY=y))


def images():
    windows = [(SAME, 3, 2), (VALID, 2, 3), (SAME, 2, 1), (SAME, 40, 2)]
    for kind, (padding, size, stride) in itertools.product(("MAX", "AVERAGE", "L2"), windows):
        window = {"padding": padding, "filterHeight": size, "filterWidth": 4, "strideH": stride, "strideW": 2}
        yield single(f"{kind}_POOL_2D", [fed(IMAGE)], options("Pool2D", **window, fusedActivationFunction=RELU_N1_TO_1))
    for (corners, centres), size in itertools.product([(0, 0), (1, 0), (0, 1)], [[13, 12], [3, 1]]):
        flags = {"alignCorners": corners, "halfPixelCenters": centres}
        yield single("RESIZE_BILINEAR", [fed(IMAGE), size], options("ResizeBilinear", **flags))
        yield single("RESIZE_NEAREST_NEIGHBOR", [fed(IMAGE), size], options("ResizeNearestNeighbor", **flags))
    yield single("DEPTH_TO_SPACE", [fed((2, 3, 2, 12))], options("DepthToSpace", blockSize=2))
    yield single("SPACE_TO_DEPTH", [fed((2, 6, 3, 2))], options("SpaceToDepth", blockSize=3))
    yield single("SPACE_TO_BATCH_ND", [fed(IMAGE), [2, 3], [[1, 0], [2, 1]]])
    yield single("SPACE_TO_BATCH_ND", [fed((2, 7, 3)), [4], [[0, 1]]])
    yield single("BATCH_TO_SPACE_ND", [fed((12, 3, 2, 2)), [2, 3], [[1, 0], [2, 1]]])
    yield single("BATCH_TO_SPACE_ND", [fed((4, 3, 2)), [2], [[0, 1]]])


def reductions():
    for kind in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"):
        yield single(kind, [fed(IMAGE), [1, 2]], options("Reducer", keepDims=True))
        yield single(kind, [fed(ints((3, 4, 2))), [-1, 0, 0]], options("Reducer"), "int32")
    yield single("SUM", [fed((3, 2)), i32()], options("Reducer"))
    for kind in ("REDUCE_ANY", "REDUCE_ALL"):
        yield single(kind, [fed(random((9, 2), bool)), 1], options("Reducer"), "bool")
    yield single("ARG_MAX", [fed(ints(IMAGE, 0, 3)), 1], options("ArgMax", outputType=2), "int32")
    yield single("ARG_MIN", [fed(IMAGE), [-1]], options("ArgMin", outputType=4), "int64")
    for beta in (1, 0.3):
        yield single("SOFTMAX", [fed(IMAGE)], options("Softmax", beta=beta))
    yield single("LOG_SOFTMAX", [fed(random((3, 9)) * 100)])
    yield single("L2_NORMALIZATION", [fed(random((3, 5)) * f32(0, 1e-8, 1)[:, None])], options("L2Norm"))
    for radius in (1, 9):
        settings = options("LocalResponseNormalization", radius=radius, bias=2, alpha=0.3, beta=0.6)
        yield single("LOCAL_RESPONSE_NORMALIZATION", [fed(IMAGE)], settings)
    for exclusive, reverse in itertools.product((False, True), repeat=2):
        yield single("CUMSUM", [fed((3, 4, 2)), -2], options("Cumsum", exclusive=exclusive, reverse=reverse))


def shapes():
    yield single("SHAPE", [fed(IMAGE)], options("Shape", outType=2), "int32")
    yield single("RANK", [fed(IMAGE)], out="int32")
    yield single("BROADCAST_ARGS", [fed(i32(3, 1, 2)), [4, 1]], out="int32")
    yield single("RANGE", [9, fed(np.int32(-2)), -3], out="int32")
    yield single("RANGE", [0.0, fed(np.float32(0.3)), 0.1])
    yield single("FILL", [[2, 3], fed(np.float32(1.5))])
    yield single("BROADCAST_TO", [fed((3, 1)), [2, 3, 4]], version=2)
    yield single("RESHAPE", [fed(IMAGE), fed(i32(3, -1, 2))])
    yield single("RESHAPE", [fed(IMAGE)], options("Reshape", newShape=[-1, 7]))
    yield single("RESHAPE", [fed((1, 1)), i32()])
    for axes in ([], [-1]):
        yield single("SQUEEZE", [fed((1, 3, 1))], options("Squeeze", squeezeDims=axes))
    yield single("EXPAND_DIMS", [fed((2, 3)), -1])
    yield single("TRANSPOSE", [fed(IMAGE), [2, 0, -1, 1]])
    yield single("TILE", [fed((2, 3, 2)), [2, 1, 3]])
    yield single(
        "CONCATENATION", [fed((2, 3, 2)), random((2, 1, 2)), fed((2, 0, 2))], options("Concatenation", axis=-2)
    )
    yield single("PACK", [fed((2, 3)), random((2, 3), seed=1)], options("Pack", valuesCount=2, axis=-1))
    yield single("UNPACK", [fed((2, 3, 2))], options("Unpack", num=3, axis=1), ["float32"] * 3)
    yield single("SPLIT", [-2, fed(IMAGE)], options("Split", numSplits=3), ["float32"] * 3)
    yield single("SPLIT_V", [fed(IMAGE), [2, -1, 1], 1], options("SplitV", numSplits=3), ["float32"] * 3)
    yield single("SLICE", [fed(IMAGE), [1, 2, 0, 4], [1, -1, 3, 0]])
    yield single("SLICE", [fed(IMAGE), fed(i32(1, 2, 0, 1)), [1, -1, 3, 2]])
    for begin, end, strides, masks in [
        ([0, -5, 9], [9, 6, -9], [1, 2, -2], {}),
        ([1, 3, 2], [2, 0, 0], [1, -1, 1], {"beginMask": 2, "endMask": 6}),
        ([-1, 2], [0, 3], [1, 1], {"shrinkAxisMask": 3}),
        ([1, 0, 0, 1], [2, 0, 0, 3], [1, 1, 1, 1], {"ellipsisMask": 2, "newAxisMask": 4}),
        ([0, 1], [0, 2], [1, 1], {"ellipsisMask": 1, "shrinkAxisMask": 2}),
        ([0, 2, 1, 3], [1, 4, 3, -2], [1, 2, 1, -1], {"offset": True}),
    ]:
        yield single("STRIDED_SLICE", [fed(IMAGE), begin, end, strides], options("StridedSlice", **masks))
    yield single("REVERSE_V2", [fed(IMAGE), [1, 2]])
    yield single("PAD", [fed((2, 3)), [[1, 0], [2, 3]]])
    yield single("PADV2", [fed((2, 3)), [[1, 0], [2, 3]], fed(np.float32(-2.5))])
    for mode in (0, 1):
        yield single("MIRROR_PAD", [fed((3, 4)), [[1, 2], [3, 0]]], options("MirrorPad", mode=mode))
    yield single("DILATE", [fed((3, 2)), [2, 3], 0.5], options("Dilate"))


def indexing():
    yield single("GATHER", [fed(IMAGE), fed(ints((2, 3), 0, 6))], options("Gather", axis=-2))
    yield single("GATHER", [fed(IMAGE), np.int16(3)], options("Gather", axis=1))
    for batch in (1, -1):
        yield single("GATHER", [fed(IMAGE), fed(ints((2, 3), 0, 6))], options("Gather", axis=2, batchDims=batch))
    yield single("GATHER_ND", [fed(IMAGE), fed(ints((3, 2, 2), 0, 2))])
    yield single("EMBEDDING_LOOKUP", [fed(i32(4, 0, 4)), random((5, 3))])
    settings = options("ReverseSequence", seqDim=1, batchDim=3)
    yield single("REVERSE_SEQUENCE", [fed(IMAGE), fed(i32(0, 7, 3, 1))], settings)
    yield single("SCATTER_ND", [fed(ints((6, 2), 0, 2)), fed((6, 3)), [2, 3, 3]])
    yield single("SPARSE_TO_DENSE", [fed(i32([0, 1], [2, 0])), [3, 2], fed((2,)), -1.0], options("SparseToDense"))
    yield single("SPARSE_TO_DENSE", [fed(i32(1, 3)), [5], 2.0, -1.0], options("SparseToDense"))
    for mode in ("SUM", "PROD", "MAX", "MIN"):
        yield single(f"UNSORTED_SEGMENT_{mode}", [fed(ints((5, 3))), fed(i32(2, -1, 0, 2, 0)), 4], out="int32")
    yield single("SEGMENT_SUM", [fed((5, 3)), fed(i32(0, 0, 1, 2, 2))])
    for start in (i32(0, 2, 1), i32(3, 9, -4)):
        yield single("DYNAMIC_UPDATE_SLICE", [fed((2, 6, 4)), fed((2, 1, 2)), fed(start)])
    for axis in (-1, 1):
        yield single("ONE_HOT", [fed(ints((2, 5), -1, 5)), 4, 2.0, -1.0], options("OneHot", axis=axis))
    yield single("MATRIX_DIAG", [fed((2, 3))])
    for shape in ((2, 3, 4), (2, 4, 3)):
        yield single("MATRIX_SET_DIAG", [fed(shape), fed((2, 3))])
    yield single("TOPK_V2", [fed(ints((3, 9), 0, 4).astype(np.float32)), 4], out=["float32", "int32"])
    yield single("WHERE", [fed(random((3, 4), bool))], out="int64")
    yield single("UNIQUE", [fed(ints((12,), 0, 6))], options("Unique", idxOutType=2), ["int32", "int32"])


def spectra():
    for shape, lengths, part in [
        ((3, 1, 13), [1, 16], "COMPLEX_ABS"),
        ((5, 9), [4, 8], "IMAG"),
        ((2, 3, 4), [4, 8], "REAL"),
    ]:
        graph = File().main
        spectrum = graph.op("RFFT2D", [fed(shape), lengths], out="complex64")
        yield graph.gives(graph.op(part, [graph.op("RESHAPE", [spectrum, [-1]], out="complex64")]))


def state(*shape):
    return result(shape=shape, isVariable=True)


def lstm_weights(seed, *, coupled=False, peepholes=False, projected=False):
    """Inputs 1 to 17 of an LSTM with 3 features and 4 units."""
    seeds, width = itertools.count(100 * seed), 2 if projected else 4

    def gates(count, *shape):
        return [None if coupled and gate == 0 else random(shape, seed=next(seeds)) for gate in range(count)]

    projection = [random((2, 4)), random((2,))] if projected else [None, None]
    return [
        *gates(4, 4, 3),
        *gates(4, 4, width),
        *(gates(3, 4) if peepholes else [None] * 3),
        *gates(4, 4),
        *projection,
    ]


def recurrent():
    def cell(seed):
        return [random((4, 3), seed=seed), random((4, 4), seed=seed), random((4,), seed=seed), state(2, 4)]

    for major in (False, True):
        x, common = fed((5, 2, 3) if major else (2, 5, 3)), {"timeMajor": major, "fusedActivationFunction": TANH}
        yield single("UNIDIRECTIONAL_SEQUENCE_RNN", [x, *cell(0)], options("SequenceRNN", **common))
        outputs = ["float32"] * (1 if major else 2)
        settings = options("BidirectionalSequenceRNN", **common, mergeOutputs=major)
        yield single("BIDIRECTIONAL_SEQUENCE_RNN", [x, *cell(1), *cell(2), None, None, None], settings, outputs)
        settings = options("UnidirectionalSequenceLSTM", **common)
        yield single("UNIDIRECTIONAL_SEQUENCE_LSTM", [x, *lstm_weights(0), state(2, 4), state(2, 4)], settings)
        weights = lstm_weights(1, coupled=major, peepholes=True, projected=True)
        gains = [None if major and gate == 0 else random((4,), seed=gate) for gate in range(4)]
        settings = options("UnidirectionalSequenceLSTM", **common, cellClip=0.7, projClip=0.9)
        yield single("UNIDIRECTIONAL_SEQUENCE_LSTM", [x, *weights, state(2, 2), state(2, 4), *gains], settings)
        both = [*lstm_weights(2), *lstm_weights(3, peepholes=True), *(state(2, 4) for _ in range(4))]
        settings = options("BidirectionalSequenceLSTM", **common, mergeOutputs=major)
        yield single("BIDIRECTIONAL_SEQUENCE_LSTM", [x, *both, *[None] * 9], settings, outputs)


def detection():
    rng = np.random.default_rng(0)
    boxes, scores = fed(rng.random((30, 4), np.float32)), fed(rng.random(30, np.float32))
    yield single("NON_MAX_SUPPRESSION_V4", [boxes, scores, 25, 0.3, 0.2], out=["int32", "int32"])
    for sigma in (0.0, 0.2):
        yield single("NON_MAX_SUPPRESSION_V5", [boxes, scores, 25, 0.6, 0.2, sigma], out=["int32", "float32", "int32"])
    anchors = rng.uniform(0.2, 0.8, (30, 4)).astype(np.float32)
    for regular, per_box in [(False, 1), (False, 2), (True, 1)]:
        settings = {"max_detections": 4, "max_classes_per_detection": per_box, "num_classes": 3}
        settings |= {"nms_score_threshold": 0.3, "nms_iou_threshold": 0.4, "use_regular_nms": regular}
        settings |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0, "detections_per_class": 2}
        inputs = [fed((1, 30, 4)), fed(rng.random((1, 30, 4), np.float32)), anchors]
        yield single("TFLite_Detection_PostProcess", inputs, settings, ["float32"] * 4)


def quantized():
    """Results may be one step from LiteRT's, which rounds twice in fixed point."""
    for dtype, shift in (("int8", 0), ("uint8", 128)):
        signed = dtype == "int8"

        def tensor(shape, scale=0.05, zero=-7, seed=0, dtype=dtype, shift=shift):
            return fed(ints(shape, shift - 128, shift + 128, dtype, seed), scale, zero + shift)

        def out(scale=0.1, zero=5, dtype=dtype, shift=shift):
            return result(dtype, scale, zero + shift)

        def layer(shape, axis, dtype=dtype, shift=shift, signed=signed):
            scale = np.linspace(0.002, 0.005, shape[axis], dtype=np.float32) if signed else np.float32(0.004)
            weights = constant(ints(shape, shift - 127, shift + 128, dtype), scale, 0 if signed else 120, axis)
            return weights, constant(ints((shape[axis],), -5000, 5000), scale * np.float32(0.05))

        window = {"padding": SAME, "strideH": 2, "strideW": 1}
        x, same = tensor(IMAGE), out(0.05, -7)
        settings = options("Conv2D", **window, fusedActivationFunction=RELU6)
        yield single("CONV_2D", [x, *layer((5, 3, 3, 4), 0)], settings, out())
        settings = options("DepthwiseConv2D", **window, depthMultiplier=2)
        yield single("DEPTHWISE_CONV_2D", [x, *layer((1, 3, 3, 8), 3)], settings, out())
        weights, bias = layer((5, 3, 3, 4), 0)
        yield single("TRANSPOSE_CONV", [[2, 14, 6, 5], weights, x, bias], options("TransposeConv", **window), out())
        yield single("FULLY_CONNECTED", [x, *layer((5, 24), 0)], options("FullyConnected"), out())
        for kind in ("ADD", "SUB", "MUL"):
            yield single(kind, [x, tensor((4,), 0.03, 11)], options(kind.title(), fusedActivationFunction=RELU), out())
        for kind in ("MAX_POOL_2D", "AVERAGE_POOL_2D"):
            yield single(kind, [x], options("Pool2D", **window, filterHeight=3, filterWidth=2), same)
        yield single("MEAN", [x, [1, 2]], options("Reducer"), out(0.02))
        yield single("SOFTMAX", [x], options("Softmax", beta=1), out(1 / 256, -128))
        yield single("LOGISTIC", [x], out=out(1 / 256, -128))
        yield single("TANH", [x], out=out(1 / 128, 0))
        yield single("HARD_SWISH", [x], out=out())
        yield single("PRELU", [x, tensor((4,), 0.01, 3)], out=out())
        yield single("PAD", [x, [[0, 0], [1, 2], [0, 1], [0, 0]]], out=same)
        yield single("RESIZE_BILINEAR", [x, [9, 11]], options("ResizeBilinear", halfPixelCenters=True), same)
        yield single("QUANTIZE", [fed(random(IMAGE) * 9)], out=out())
        yield single("QUANTIZE", [x], out=result("uint8" if signed else "int8", 0.07, 60))
        other = tensor(IMAGE, seed=1) if signed else tensor(IMAGE, 0.08, 20, seed=1)
        yield single("CONCATENATION", [x, other], options("Concatenation", axis=3), same)
    x, y = (fed(ints((2, 4, 4), -128, 128, np.int8, seed), 0.05, 3) for seed in (0, 1))
    yield single("BATCH_MATMUL", [x, y], options("BatchMatMul", adjY=True), result("int8", 0.5, -4))
    x, weights = fed(ints(IMAGE, -30000, 30000, np.int16), 1e-4), constant(ints((3, 2, 2, 4), -127, 127, np.int8), 0.01)
    bias = constant(ints((3,), -(10**6), 10**6, np.int64), 1e-6)
    yield single("CONV_2D", [x, weights, bias], options("Conv2D", strideH=1, strideW=1), result("int16", 0.01))


def named(*families):
    """The files by names such as `CONV_2D-3`."""
    files = {}
    for file in itertools.chain.from_iterable(family() for family in families):
        graph, numbers = file.model.subgraphs[0], itertools.count()
        kind = operator_kinds(file)[graph.operators[-1].opcodeIndex]
        files[next(name for name in (f"{kind}-{n}" for n in numbers) if name not in files)] = file
    return files


def operator_kinds(file):
    names = {code: name for name, code in vars(schema.BuiltinOperator).items()}
    return [code.customCode or names[code.builtinCode] for code in file.model.operatorCodes]


PLAIN = named(elementwise, layers, images, reductions, shapes, indexing, spectra, recurrent, detection)
QUANTIZED = named(quantized)

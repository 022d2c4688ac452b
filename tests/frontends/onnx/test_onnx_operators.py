"""Sweeps each op's attributes and opsets against ONNX Runtime. The reference backend shows the lowering alone."""

import math
from fractions import Fraction

import numpy as np
import pytest

from frontends.onnx.build import agree, describe, floats, ints, model, node, run, single, sweep
from graphs import assert_close, random

PADDINGS = ["explicit", "VALID", "SAME_UPPER", "SAME_LOWER"]


def cases(count, **choices):
    return pytest.mark.parametrize("case", sweep(count, **choices), ids=describe)


def geometry(case):
    rank = case["rank"]
    padding = {"pads": [1, 0, 1][:rank] + [0, 1, 1][:rank]} if case["pad"] == "explicit" else {"auto_pad": case["pad"]}
    dilation = 1 if case["pad"].startswith("SAME") else case["dilation"]  # the peer gets that pair wrong
    return {"strides": [case["stride"], 2, 1][:rank], "dilations": [dilation, 1, 1][:rank], **padding}


@cases(
    40, op=["Conv", "ConvTranspose"], rank=[1, 2, 3], pad=PADDINGS, stride=[1, 2, 3], dilation=[1, 2], group=[1, 2, 4]
)
def test_convolution(case):
    rank, group = case["rank"], case["group"]
    channels = (8, 4 // group) if case["op"] == "Conv" else (4, 8 // group)
    x, w = random((2, 4, *(8, 7, 5)[:rank])), random((*channels, *(3, 2, 2)[:rank]))
    agree(*single(case["op"], x, w, random((8,)), group=group, **geometry(case)))


@pytest.mark.parametrize(
    "attributes",
    [
        {"output_padding": [1, 0], "pads": [1, 0, 2, 1]},
        {"output_shape": [8, 6]},
        {"output_shape": [10, 8], "output_padding": [1, 1]},
        {"output_shape": [8, 6], "auto_pad": "SAME_UPPER"},
        {"auto_pad": "SAME_LOWER", "output_padding": [1, 1]},
    ],
    ids=str,
)
def test_transposed_convolution_sizes(attributes):
    agree(*single("ConvTranspose", random((1, 2, 4, 3)), random((2, 3, 3, 3)), strides=[2, 2], **attributes))


@cases(
    60,
    op=["MaxPool", "AveragePool", "LpPool"],
    rank=[1, 2, 3],
    pad=PADDINGS,
    stride=[1, 2, 3],
    dilation=[1, 2],
    ceil=[0, 1],
    flag=[0, 1],
)
def test_pooling(case):
    op, x = case["op"], random((2, 3, *(8, 7, 5)[: case["rank"]]))
    flag = {"MaxPool": "storage_order", "AveragePool": "count_include_pad", "LpPool": "p"}[op]
    attributes = {"kernel_shape": [3, 2, 2][: case["rank"]], "ceil_mode": case["ceil"], **geometry(case)}
    attributes[flag] = case["flag"] + 2 * (op == "LpPool")
    agree(*single(op, x, outputs=1 + (op == "MaxPool"), opset=19, **attributes))


def test_unpooling_undoes_pooling_of_an_odd_size():
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    nodes = [node("MaxPool", "x", "p,i", **window), node("Shape", "x", "s"), node("MaxUnpool", "p,i,s", **window)]
    feeds = {"x": random((2, 3, 5, 7))}
    agree(model(nodes, feeds), feeds)


COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


@cases(
    120,
    mode=["nearest", "linear", "cubic"],
    coordinates=COORDINATES,
    rounding=ROUNDINGS,
    size=[(14, 5), (3, 27), (1, 13), (2.0, 1.5), (0.7, 0.5), (1.3, 3.0)],
    exclude=[0, 1],
)
def test_resize(case):
    size, mode = case["size"], case["mode"]
    target = (floats(1, 1, *size),) if isinstance(size[0], float) else (None, ints(2, 3, *size))
    attributes = {"coordinate_transformation_mode": case["coordinates"], "nearest_mode": case["rounding"], "mode": mode}
    exclude = case["exclude"] * (mode == "cubic")
    rows = 8 if mode == "nearest" and size[0] == 1 else 7  # the peer's float32 misses the middle one of 7
    agree(*single("Resize", random((2, 3, rows, 9)), None, *target, exclude_outside=exclude, **attributes))


HALF = Fraction(1, 2)
EXACT_POSITIONS = {
    "half_pixel": lambda at, before, after: (at + HALF) * before / after - HALF,
    "half_pixel_symmetric": lambda at, before, after: (at + HALF) * before / after - HALF,
    "asymmetric": lambda at, before, after: Fraction(at * before, after),
    "align_corners": lambda at, before, after: Fraction(at * (before - 1), max(after - 1, 1)),
}
EXACT_ROUNDINGS = {
    "round_prefer_floor": lambda at: math.ceil(at - HALF),
    "round_prefer_ceil": lambda at: math.floor(at + HALF),
    "floor": math.floor,
    "ceil": math.ceil,
}


@pytest.mark.parametrize("coordinates", EXACT_POSITIONS)
@pytest.mark.parametrize("rounding", EXACT_ROUNDINGS)
def test_nearest_resize_decides_ties_exactly(coordinates, rounding):
    attributes = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    for before, after in [(20, 6), (14, 19), (10, 15), (22, 13), (14, 46), (42, 18), (26, 66), (7, 1), (3000, 4200)]:
        positions = (EXACT_POSITIONS[coordinates](at, before, after) for at in range(after))
        want = np.clip([EXACT_ROUNDINGS[rounding](at) for at in positions], 0, before - 1).tolist()
        x, scale = np.arange(before, dtype=np.float32), floats(after / before)
        assert run(*single("Resize", x, None, None, ints(after), **attributes))[0].tolist() == want
        if "prefer" in rounding and int(np.float32(before) * scale[0]) == after:
            assert run(*single("Resize", x, None, scale, **attributes))[0].tolist() == want


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(("op", "opset"), [("Upsample", 7), ("Upsample", 9), ("Resize", 10)])
def test_resize_before_opset_11(op, opset, mode):
    x, scales = random((1, 2, 5, 6)), floats(1, 1, 0.6 if op == "Resize" else 1.5, 2.5)
    given = single(op, x, scales=scales.tolist(), opset=7, mode=mode) if opset == 7 else None
    agree(*(given or single(op, x, scales, opset=opset, mode=mode)))


SAMPLING = {"mode": ["linear", "nearest", "cubic"], "padding_mode": ["zeros", "border", "reflection"]}


@cases(30, **SAMPLING, align_corners=[0, 1])
def test_grid_sample(case):
    agree(*single("GridSample", random((2, 3, 5, 7)), random((2, 4, 6, 2)) * 1.5, fed=2, **case))


@cases(
    12, mode=["avg", "max"], sampling_ratio=[0, 2], coordinate_transformation_mode=["half_pixel", "output_half_pixel"]
)
def test_roi_align(case):
    regions = floats([0, 0, 17, 13], [3.3, 2.1, 9, 4], [-6, -5, 30, 30], [5, 5, 5.2, 5.1])
    sizes = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    agree(*single("RoiAlign", random((2, 3, 7, 9)), regions, ints(0, 1, 1, 0), fed=3, opset=16, **sizes, **case))


@cases(
    60,
    op=["RNN", "GRU", "LSTM"],
    direction=["forward", "reverse", "bidirectional"],
    steps=[1, 5, 70],
    extras=[0, 1],
    lengths=[0, 1],
    variant=[0, 1],
    layout=[0, 1],
)
def test_recurrent_layers(case):
    op, steps, ways = case["op"], case["steps"], 1 + (case["direction"] == "bidirectional")
    rows, extras = 4 * {"RNN": 1, "GRU": 3, "LSTM": 4}[op], case["extras"]
    states = [random((ways, 3, 4), seed=seed) if extras else None for seed in range(1 + (op == "LSTM"))]
    weights = [random((ways, rows, 2)), random((ways, rows, 4)) / 4, random((ways, 2 * rows)) if extras else None]
    lengths = np.int32([steps, steps // 2, 0]) if case["lengths"] else None
    peepholes = [random((ways, 12)) / 4] if op == "LSTM" and extras else []
    attributes = {"hidden_size": 4, "direction": case["direction"], "outputs": 1 + len(states), "fed": 7}
    attributes |= {"GRU": {"linear_before_reset": case["variant"]}, "LSTM": {"input_forget": case["variant"]}}.get(
        op, {}
    )
    x = random((steps, 3, 2))
    proto, feeds = single(op, x, *weights, lengths, *states, *peepholes, **attributes)
    agree(proto, feeds)
    if case["layout"]:  # which the peer lacks
        x, *states = (None if array is None else array.swapaxes(0, 1) for array in (x, *states))
        y, *last = run(*single(op, x, *weights, lengths, *states, *peepholes, layout=1, **attributes))
        for got, want in zip(
            [y.transpose(1, 2, 0, 3), *(s.swapaxes(0, 1) for s in last)], run(proto, feeds), strict=True
        ):
            assert_close(got, want)


EQUATIONS = "ij,jk bhid,bhjd->bhij ...ij,...j->...i ii->i iji ij,jk,kl->li i,j ij,ij-> b...,b->... Ba,ab ij,k->i ,i"


@pytest.mark.parametrize("equation", EQUATIONS.split())
def test_einsum(equation):
    sizes = dict(zip("ijklbhdBa", (2, 3, 4, 5, 3, 2, 4, 5, 2), strict=True))
    terms = equation.partition("->")[0].replace("...", "hl").split(",")
    arrays = [random([sizes[label] for label in term], seed=seed) for seed, term in enumerate(terms)]
    (got,) = run(*single("Einsum", *arrays, fed=len(arrays), equation=equation))
    assert_close(got, np.float32(np.einsum(equation, *(array.astype(np.float64) for array in arrays))))


@pytest.mark.parametrize("axes", [None, [1], [-1, 0]], ids=str)
@pytest.mark.parametrize("opset", [11, 13, 18])
@pytest.mark.parametrize("kind", ["Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "LogSum", "LogSumExp", "SumSquare"])
def test_reductions_take_axes_as_their_opset_does(kind, opset, axes):
    x, by_input = np.abs(random((3, 4, 2))), opset >= (13 if kind == "Sum" else 18)
    inputs, attributes = ([ints(*axes)], {}) if axes and by_input else ([], {"axes": axes})
    agree(*single(f"Reduce{kind}", x, *inputs, opset=opset, keepdims=opset % 2, **attributes))


X, IMAGE = random((3, 4, 5)), random((2, 8, 4, 6))
BOXES = np.abs(random((2, 40, 4)))
OTHERS = {
    "batch norm for each element": single("BatchNormalization", X, *np.abs(random((4, 4, 5))), spatial=0, opset=7),
    "batch norm of a matrix": single("BatchNormalization", X[0], *np.abs(random((4, 5))), opset=15),
    "clip by attributes": single("Clip", X, min=-0.5, opset=10),
    "clip with crossed bounds": single("Clip", X, np.float32(1), np.float32(-1), fed=3),
    "col2im": single(
        "Col2Im", random((2, 12, 12)), ints(5, 6), ints(2, 3), strides=[1, 2], dilations=[2, 1], pads=[0, 1, 1, 1]
    ),
    "cumsum of integers": single("CumSum", random((2, 37), np.int64), np.int64(1)),
    "cumsum": single("CumSum", X, np.int32(-2), exclusive=1, reverse=1),
    "deformable convolution": single(
        "DeformConv",
        IMAGE,
        random((4, 4, 2, 3)),
        random((2, 24, 3, 4)),
        random((4,)),
        random((2, 12, 3, 4)),
        group=2,
        offset_group=2,
        fed=5,
    ),
    "depth to space": single("DepthToSpace", IMAGE, blocksize=2, mode="CRD"),
    "dropout before opset 12": single("Dropout", X, ratio=0.9, opset=10),
    "gather elements of a smaller shape": single(
        "GatherElements", X, random((2, 7, 3), np.int64) % 8 - 4, axis=1, fed=2
    ),
    "gather nd in batches": single("GatherND", X, random((3, 6, 1), np.int64) % 8 - 4, batch_dims=1, fed=2),
    "gemm with a column bias": single("Gemm", X[0], X[1], random((5, 1)), transA=1, alpha=0.5, beta=2.0),
    "global lp pool": single("GlobalLpPool", IMAGE, p=3),
    "grid sample of a volume": single("GridSample", IMAGE[None], random((1, 2, 3, 4, 3)), fed=2),
    "group norm": single("GroupNormalization", IMAGE, *random((2, 8)), num_groups=2),
    "instance norm of a signal": single("InstanceNormalization", X, *random((2, 4))),
    "layer norm with statistics": single("LayerNormalization", X, random((4, 5)), axis=1, outputs=3),
    "lrn": single("LRN", IMAGE, size=3, alpha=0.3, beta=0.6, bias=2.0),
    "lstm with other activations": single(
        "LSTM",
        X,
        random((1, 8, 5)),
        random((1, 8, 2)),
        hidden_size=2,
        clip=0.8,
        activations=["HardSigmoid", "LeakyRelu", "ScaledTanh"],
        activation_alpha=[0.3, 0.1, 1.5],
        activation_beta=[0.4, 0.7],
    ),
    "max roi pool": single(
        "MaxRoiPool", IMAGE, floats([1, 0, 0, 9, 6], [0, 3, 1, 20, 4]), pooled_shape=[2, 3], spatial_scale=0.5, fed=2
    ),
    "mel filters": single("MelWeightMatrix", *ints(20, 400, 16000), *floats(20, 7600)),
    "nms by centres": single(
        "NonMaxSuppression", BOXES, random((2, 3, 40)), ints(9), floats(0.2), floats(0), center_point_box=1, fed=2
    ),
    "nms by corners": single("NonMaxSuppression", BOXES, random((2, 3, 40)).round(1), ints(99), floats(0.1), fed=2),
    "non-zero of a scalar": single("NonZero", np.float32(2)),
    "one-hot": single("OneHot", ints([0, -1], [7, 2]), np.int64(4), floats(2, 5), axis=1),
    "pad by a fed value": single("Pad", X, ints(0, 1, -1, 1, 0, 2), np.float32(7), fed=3),
    "pad that cuts into its own margin": single("Pad", X, ints(4, -6), None, ints(-1)),
    "pad by attributes": single("Pad", X, pads=[0, 2, 1, 0, 1, 3], mode="reflect", opset=10),
    "pad that crops and reflects": single("Pad", X, ints(-1, 2), None, ints(-1), mode="reflect"),
    "power of integers": single("Pow", ints(2, -3, 7, -1, 0), ints(40, 5, 0, 99, 3), fed=2),
    "resize of a volume": single("Resize", IMAGE[None], None, floats(1, 1, 2, 1.5, 0.5), mode="linear"),
    "resize of a signal": single("Resize", X, None, floats(1, 1, 2)),
    "resize of channels-last": single("Resize", IMAGE, None, floats(1, 2, 2, 1), mode="linear"),
    "resize of integers": single("Resize", random((1, 2, 3, 4), np.int32), None, None, ints(1, 2, 5, 9)),
    "resize with antialiasing": single("Resize", IMAGE, None, None, ints(2, 8, 3, 2), mode="linear", antialias=1),
    "resize with a region": single(
        "Resize",
        IMAGE,
        floats(0, 0, 0.1, -0.3, 1, 1, 0.8, 1.2),
        None,
        ints(2, 8, 5, 7),
        mode="linear",
        coordinate_transformation_mode="tf_crop_and_resize",
        extrapolation_value=9.0,
    ),
    "reverse sequence": single("ReverseSequence", X, ints(3, 1, 0, 2), fed=2),
    "scatter with repeats": single(
        "ScatterND", X, ints([0, 1], [-3, 1], [2, 3]), random((3, 5)), reduction="add", fed=3
    ),
    "scatter to known rows": single("ScatterND", X, ints([0, 1], [-1, 3]), random((2, 5))),
    "slice by attributes": single("Slice", X, starts=[1, -3], ends=[99, -1], axes=[0, 2], opset=9),
    "split by attribute": single("Split", X, axis=-1, split=[2, 0, 3], outputs=3, opset=11),
    "squeeze by attribute": single("Squeeze", X[None, :, None], axes=[-3], opset=11),
    "stft": single("STFT", random((2, 64, 1)), np.int64(8), random((16,))),
    "tile": single("Tile", X, ints(2, 1, 3)),
    "top k by attribute": single("TopK", X, k=2, axis=1, outputs=2, opset=9),
    "top k with ties": single("TopK", X.round(), ints(3), largest=0, outputs=2),
    "unique rows": single("Unique", X.round()[:, 0, :1], axis=0, sorted=0, outputs=4),
    "fused matmul": single("com.microsoft.FusedMatMul", X, X, transB=1, alpha=0.5, fed=2),
    "fused attention": single(
        "com.microsoft.Attention",
        X,
        random((5, 14)),
        random((14,)),
        np.int32([4, 2, 3]),
        None,
        random((1, 2, 4, 4)),
        num_heads=2,
        qkv_hidden_sizes=[4, 4, 6],
    ),
    "fused causal attention": single(
        "com.microsoft.Attention",
        X,
        random((5, 12)),
        random((12,)),
        np.int32(np.tri(3, 4, 1)),
        num_heads=2,
        unidirectional=1,
        scale=0.3,
    ),
    "fused cross-attention": single(
        "com.microsoft.MultiHeadAttention",
        IMAGE[0],
        *random((2, 8, 3, 6)),
        random((18,)),
        np.int32(np.tri(8, 3)),
        num_heads=3,
        fed=3,
    ),
    "fused embedding": single(
        "com.microsoft.EmbedLayerNormalization",
        *random((2, 3, 4), np.int32) % 4,
        *X,
        *random((2, 5)),
        np.int32(np.tri(3, 4)),
        fed=2,
        outputs=3,
    ),
    "fast gelu": single("com.microsoft.FastGelu", X, random((5,))),
    "bias gelu": single("com.microsoft.BiasGelu", X, random((5,))),
    "quick gelu": single("com.microsoft.QuickGelu", X),
    "skip layer norm": single("com.microsoft.SkipLayerNormalization", X, X[::-1], *random((3, 5)), fed=2),
    "simplified layer norm": single("SimplifiedLayerNormalization", X, random((5,))),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_ops(name, backend):
    agree(*OTHERS[name], backend)


def test_powers_of_integers_are_exact_beyond_float64():
    (got,) = run(*single("Pow", ints(3, -7, 2, -1), ints(39, 21, -1, -5), fed=2))
    assert got.tolist() == [3**39, (-7) ** 21, 0, -1]


def test_log_softmax_keeps_a_probability_near_one(backend):
    (got,) = run(*single("LogSoftmax", floats([0, -20, -20], [5, 5, -np.inf])), backend)
    np.testing.assert_allclose(got[:, 0], [-2 * np.exp(-20), -np.log(2)], rtol=1e-5)


@pytest.mark.parametrize("domain", ["onnx.brevitas", "qonnx.custom_op.general"])
def test_bipolar_quant_takes_zero_as_positive(domain):
    (got,) = run(*single(f"{domain}.BipolarQuant", floats(-2, -0.0, 0, 3), np.float32(0.5)))
    assert got.tolist() == [-0.5, 0.5, 0.5, 0.5]

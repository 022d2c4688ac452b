"""The list of cases. Sizes are small and mostly odd, so that they end in the middle of a kernel's tile."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from dualnet.conformance.case import Case, Sample, fed, fixed
from dualnet.conformance.op_cases import OP_CASES
from dualnet.frontends.topology.pointwise import ACTIVATIONS, ELTWISE_MODES
from dualnet.ir.layout import PACKED_FEATURES, PLAIN_FORMATS

_SHAPE = (2, 5, 3, 7)
_MARGINS = ((1, 2, 0, 1), (0, 1, 2, 3))
_PADDED_OUTPUT: dict[str, Any] = {"padding": ((0, 1, 1, 2), (1, 0, 2, 1)), "fill": 7}
_EXTREMES = (np.nan, np.inf, -np.inf, 0, 1, -1, 0.5, 100, -100)
_WIDE = (-1000.0, 1000.0)

_bits = partial(fed, dtype="bin", format=PACKED_FEATURES)


def _case(primitive: str, label: str, exact: bool = False, **arguments: Any) -> Case:
    return Case(primitive, label, arguments, exact)


def _awkward(*shape: int, **keywords: Any) -> Sample:
    """An input that is neither dense nor in logical order."""
    return fed(*shape, format="yxfb", padding=_MARGINS, **keywords)


def _reorder() -> Iterator[Case]:
    case = partial(_case, "reorder", exact=True)
    for source, target in zip(PLAIN_FORMATS, PLAIN_FORMATS[1:] + PLAIN_FORMATS[:1], strict=True):
        yield case(f"{source}_to_{target}", x=fed(*_SHAPE, format=source), format=target)
    yield case("padded", x=_awkward(*_SHAPE), format="byxf", **_PADDED_OUTPUT)
    yield case("to_ioo4i4", x=fed(7, 10, 1, 1), format="ioo4i4")
    yield case("from_ioo4i4", x=fed(7, 10, 1, 1, format="ioo4i4"), format="bfyx")
    edges = (*_EXTREMES, 127.9, -128.9, 255.5, 2049, 2051, 65519, 65520, 3e9, -3e9, 1e19, -1e19, 1e-7, -0.9)
    for dtype in ("f16", "i8", "u8", "i32", "i64"):
        yield case(f"f32_to_{dtype}", x=fed(*_SHAPE, values=edges), dtype=dtype)
        yield case(f"{dtype}_to_f32", x=fed(*_SHAPE, dtype=dtype, between=(-120, 250)), dtype="f32")
    for source, target in (("i32", "i8"), ("i8", "u8"), ("u8", "i8"), ("i64", "i32"), ("i8", "i64")):
        values = (0, -1, 127, 128, -129, 255, 1 << 40, -(1 << 40))
        yield case(f"{source}_to_{target}", x=fed(*_SHAPE, dtype=source, values=np.array(values, float)), dtype=target)
    yield case("to_bits", x=fed(2, 37, 3, 2, values=(*_EXTREMES, 1e-30)), dtype="bin", format=PACKED_FEATURES)
    yield case("to_bit_stream", x=fed(2, 5, 3, 3, dtype="i8"), dtype="bin")
    yield case("from_bits", x=_bits(2, 37, 3, 2), dtype="f32", format="byxf")
    yield case("padded_bits", x=_bits(2, 31, 3, 2, padding=_MARGINS), **_PADDED_OUTPUT)
    yield case("mean_of_bytes", x=fed(*_SHAPE, dtype="u8", between=(0, 256)), dtype="f32", mean=fixed(5))
    yield case("mean_image", x=fed(*_SHAPE), mean=fed(1, 5, 3, 7, format="byxf"), mean_mode="mul")
    yield case("mean_div", x=fed(*_SHAPE), mean=fixed(1, 5, 1, 1, between=(1, 2)), mean_mode="div", exact=False)


def _movement() -> Iterator[Case]:
    reshape, crop, join = (partial(_case, name, exact=True) for name in ("reshape", "crop", "concatenation"))
    for format in PLAIN_FORMATS:
        yield reshape(format, x=fed(2, 6, 4, 5, format=format), shape=(3, 10, 2, 4))
    yield reshape("zero_and_rest", x=fed(*_SHAPE, dtype="i64", between=_WIDE), shape=(-1, 0, 1, 3))
    yield reshape("padded", x=_awkward(*_SHAPE, dtype="f16"), shape=(3, 2, 7, 5), **_PADDED_OUTPUT)
    yield crop("every_axis", x=fed(3, 9, 6, 7), shape=(2, 5, 3, 4), offset=(1, 3, 2, 1))
    yield crop("padded", x=_awkward(*_SHAPE, dtype="i8", between=(-99, 99)), shape=(1, 3, 3, 2), **_PADDED_OUTPUT)
    yield crop("bits", x=_bits(1, 70, 2, 3), shape=(1, 35, 1, 2), offset=(0, 30, 1, 1))
    for axis, letter in enumerate("bfyx"):
        shapes = [(*_SHAPE[:axis], size, *_SHAPE[axis + 1 :]) for size in (1, 4, 2)]
        parts = [fed(*shapes[0], format=PLAIN_FORMATS[axis]), _awkward(*shapes[1]), fixed(*shapes[2])]
        yield join(letter, inputs=parts, axis=letter)
    yield join("one_input", inputs=[fed(*_SHAPE, dtype="f16")], **_PADDED_OUTPUT)
    yield join("integers", inputs=[fed(*_SHAPE, dtype="i32", between=_WIDE)] * 2, axis="x")
    yield join("bits", inputs=[_bits(1, 20, 2, 3), _bits(1, 33, 2, 3)])


def _convolution() -> Iterator[Case]:
    case = partial(_case, "convolution")
    yield case("pointwise", x=fed(2, 19, 5, 7), weights=fixed(21, 19, 1, 1), bias=fixed(21))
    yield case("3x3", x=fed(1, 17, 9, 11), weights=fixed(18, 17, 3, 3), bias=fixed(1, 18, 1, 1), pad=1)
    yield case("stem", x=fed(1, 3, 19, 21), weights=fixed(16, 3, 7, 7), stride=2, pad=3)
    yield case("uneven", x=fed(2, 3, 9, 8), weights=fixed(5, 3, 2, 3), stride=(2, 1), pad=(0, 2), dilation=(3, 2))
    yield case("pad_after", x=fed(1, 4, 8, 8), weights=fixed(5, 4, 3, 3), stride=2, pad=((0, 0), (1, 2)))
    yield case("pad_beyond_window", x=fed(1, 2, 2, 3), weights=fixed(3, 2, 2, 2), bias=fixed(1, 1, 1, 3), pad=3)
    yield case("groups", x=fed(2, 6, 5, 5), weights=fixed(15, 2, 3, 3), bias=fixed(15), pad=1, groups=3)
    yield case("depthwise", x=fed(2, 19, 7, 9), weights=fixed(19, 1, 3, 3), stride=2, pad=1, groups=19)
    yield case("multiplier", x=fed(1, 5, 6, 7), weights=fixed(10, 1, 3, 2), groups=5)
    yield case("fed_weights", x=fed(2, 5, 6, 7), weights=fed(6, 5, 3, 3, format="yxfb"), bias=fed(6))
    yield case("padded", x=_awkward(*_SHAPE), weights=fixed(4, 5, 3, 3), pad=1, **_PADDED_OUTPUT)
    yield case("f16", x=fed(1, 9, 6, 7, dtype="f16"), weights=fixed(7, 9, 3, 3, dtype="f16"), bias=fixed(7), pad=1)

    case = partial(_case, "deconvolution")
    yield case("upsample", x=fed(2, 5, 4, 3), weights=fixed(6, 5, 4, 4), bias=fixed(6), stride=2, pad=1)
    yield case("gaps", x=fed(1, 3, 3, 4), weights=fixed(2, 3, 2, 1), bias=fixed(2), stride=(3, 2))
    yield case("groups", x=fed(1, 6, 4, 4), weights=fixed(9, 2, 3, 2), stride=(2, 1), pad=(1, 0), groups=3)
    yield case("output_size", x=fed(1, 4, 3, 3), weights=fixed(3, 4, 3, 3), stride=2, pad=1, output_size=(6, 6))
    yield case("fed_weights", x=_awkward(*_SHAPE), weights=fed(3, 5, 3, 3), stride=2, **_PADDED_OUTPUT)
    yield case("f16", x=fed(1, 4, 3, 5, dtype="f16"), weights=fixed(4, 4, 2, 2, dtype="f16"), stride=2)

    case, filters = partial(_case, "binary_convolution", exact=True), partial(fixed, dtype="bin")
    for value in (-1, 0, 1):
        yield case(f"pad_value_{value}", x=_bits(2, 37, 5, 6), weights=filters(9, 37, 3, 3), pad=1, pad_value=value)
    yield case("uneven", x=_bits(1, 64, 9, 8), weights=filters(5, 64, 2, 3), stride=(2, 1), pad=(1, 2), dilation=2)
    yield case("groups", x=_bits(1, 60, 4, 4), weights=filters(6, 20, 3, 3), pad=1, groups=3, dtype="f16")
    yield case("fed_weights", x=_bits(1, 17, 4, 4), weights=fed(4, 17, 3, 3, dtype="bin"), pad=1)
    yield case("padded", x=_bits(2, 33, 3, 4, padding=_MARGINS), weights=filters(3, 33, 1, 1), **_PADDED_OUTPUT)

    case = partial(_case, "fully_connected")
    yield case("vector", x=fed(1, 70, 1, 1), weights=fixed(37, 70, 1, 1), bias=fixed(37))
    yield case("image", x=fed(*_SHAPE, format="byxf"), weights=fixed(9, 5, 3, 7), bias=fixed(1, 1, 1, 9))
    yield case("flat_weights", x=_awkward(*_SHAPE), weights=fixed(4, 105, 1, 1), **_PADDED_OUTPUT)
    yield case("batch", x=fed(19, 33, 1, 1), weights=fixed(18, 33, 1, 1, format="ioo4i4"))
    yield case("fed_weights", x=fed(3, 11, 1, 1), weights=fed(6, 11, 1, 1), bias=fed(6))
    yield case("f16", x=fed(2, 30, 1, 1, dtype="f16"), weights=fixed(5, 30, 1, 1, dtype="f16"), bias=fixed(5))


def _pooling() -> Iterator[Case]:
    for mode in ("max", "average", "average_no_padding", "max_with_argmax"):
        case = partial(_case, "pooling", exact=mode.startswith("max"), mode=mode)
        yield case(f"{mode}_overhang", x=fed(2, 9, 8, 6), window=3, stride=2, pad=1)
        yield case(f"{mode}_uneven", x=_awkward(*_SHAPE), window=(2, 3), stride=(2, 3), pad=(1, 0), **_PADDED_OUTPUT)
        yield case(f"{mode}_global", x=fed(2, 19, 5, 4, dtype="f16"))
    case = partial(_case, "pooling", exact=True, mode="max")
    yield case("floor", x=fed(1, 3, 8, 8), window=3, stride=2, output_size=(3, 3))
    yield case("window_beyond_image", x=fed(1, 3, 2, 3, between=(-9, -1)), window=4)
    yield case("stride_beyond_window", x=fed(1, 3, 7, 9), window=1, stride=3)
    yield case("extremes", x=fed(1, 3, 4, 5, values=_EXTREMES), window=(1, 2))
    yield case("i8", x=fed(1, 5, 5, 5, dtype="i8", between=(-128, 20)), window=2, stride=2, pad=1)
    yield case("bits", x=_bits(1, 37, 4, 5), window=2, stride=2, pad=(0, 1))
    yield case("ties", x=fed(2, 3, 5, 6, values=(1, 0, 1, 1, 0)), window=3, pad=1, mode="max_with_argmax")


def _normalisation() -> Iterator[Case]:
    case = partial(_case, "lrn", k=1, alpha=0.6, beta=0.75)
    yield case("across", x=fed(2, 11, 3, 4), size=5)
    yield case("across_few_features", x=_awkward(1, 2, 3, 4), size=7, k=2, beta=0.4, **_PADDED_OUTPUT)
    yield case("within", x=fed(2, 3, 6, 5), size=3, region="within")
    yield case("within_k", x=fed(1, 2, 3, 7), size=5, k=0.5, beta=1.25, region="within")
    yield case("large_f16", x=fed(1, 9, 3, 3, dtype="f16", between=_WIDE), size=5, alpha=1e-4)
    yield case("large_f32", x=fed(1, 9, 3, 3, between=_WIDE), size=3, alpha=1e-4, region="within")

    case = partial(_case, "softmax")
    for axis in ("f", "y", "x", "all"):
        yield case(axis, x=fed(*_SHAPE), axis=axis)
    yield case("default", x=_awkward(*_SHAPE), **_PADDED_OUTPUT)
    yield case("large", x=fed(2, 300, 1, 1, between=(995, 1000)))
    yield case("masked", x=fed(2, 5, 1, 1, values=(1, -np.inf, 2)))
    yield case("f16", x=fed(*_SHAPE, dtype="f16"), axis="f")

    case, spread = partial(_case, "batch_norm"), partial(fixed, between=(0.1, 3))
    yield case("plain", x=fed(*_SHAPE), mean=fixed(5), variance=spread(5), eps=0.1)
    yield case("affine", x=_awkward(*_SHAPE), mean=fixed(5), variance=spread(5), gamma=fixed(5), beta=fixed(5))
    yield case("fed_statistics", x=fed(*_SHAPE), mean=fed(1, 5, 1, 1), variance=fed(5, between=(0.1, 3)))
    yield case(
        "tiny_eps", x=fed(*_SHAPE, dtype="f16"), mean=fixed(5), variance=fixed(5, dtype="f16", values=0), eps=1e-8
    )

    case = partial(_case, "scale")
    yield case("features", x=fed(*_SHAPE), factor=fixed(5), bias=fixed(5))
    yield case("rows", x=_awkward(*_SHAPE), factor=fed(2, 1, 3, 1), bias=fed(2, 1, 3, 1), **_PADDED_OUTPUT)
    yield case("f16", x=fed(*_SHAPE, dtype="f16"), factor=fed(*_SHAPE, dtype="f16", format="byxf"))


def _eltwise() -> Iterator[Case]:
    case = partial(_case, "eltwise")
    left, right = fed(*_SHAPE, values=(-3.5, 0, 2, 1.25, -1, 7)), fed(1, 5, 1, 7, values=(2, -1.5, 0.5, -1, 1.25))
    for mode in ELTWISE_MODES:
        first = fed(*_SHAPE, between=(0.1, 3)) if mode == "pow" else left
        second = fed(2, 1, 3, 7, values=(0, 2, 0, -1, 0)) if mode.startswith("logic") else right
        yield case(mode, inputs=[first, second], mode=mode, exact=mode not in ("pow", "div"))
    for mode, dtype in (("sum", "i8"), ("prod", "i64"), ("div", "i32"), ("mod", "i8"), ("max", "u8"), ("ge", "i32")):
        operands = [fed(*_SHAPE, dtype=dtype, between=(-60, 60)), fed(1, 1, 3, 7, dtype=dtype, values=(7, -3, 2, -60))]
        yield case(f"{mode}_{dtype}", inputs=operands, mode=mode)
    for mode in ("max", "min", "ne"):
        operands = [fed(1, 1, 9, 1, values=_EXTREMES), fed(1, 1, 1, 9, values=_EXTREMES)]
        yield case(f"{mode}_extremes", inputs=operands, mode=mode, exact=True)
    three = [_awkward(2, 1, 3, 7), fed(1, 5, 3, 1, format="byxf"), fixed(*_SHAPE)]
    yield case("left_to_right", inputs=three, mode="sub", **_PADDED_OUTPUT)
    yield case("coefficients", inputs=three, mode="sum", coefficients=(0.5, -2, 1))
    yield case("f16", inputs=[fed(*_SHAPE, dtype="f16")] * 2, mode="prod")


def _activation() -> Iterator[Case]:
    case = partial(_case, "activation")
    domains = dict.fromkeys(("sqrt", "log", "log2", "pow", "reciprocal"), (0.1, 9.0))
    domains |= dict.fromkeys(("asin", "acos", "atanh", "tan"), (-0.95, 0.95)) | {"acosh": (1.05, 9)}
    for function in ACTIVATIONS:
        x = fed(*_SHAPE, between=domains.get(function, (-4, 4)), values=(0, 2, -1) if function == "negation" else None)
        yield case(function, x=x, function=function, a=0.3, b=1.25)
    for function in ("relu", "logistic", "tanh", "softplus", "elu", "exp", "log"):
        yield case(f"{function}_extremes", x=fed(1, 9, 1, 1, values=_EXTREMES), function=function, a=1)
    yield case("pow_of_negatives", x=fed(*_SHAPE), function="pow", a=3)
    yield case("slope_per_feature", x=_awkward(*_SHAPE), function="relu_negative_slope", a=fed(5), **_PADDED_OUTPUT)
    yield case("tanh_f16", x=fed(*_SHAPE, dtype="f16"), function="tanh")
    yield case("clamp_i8", x=fed(*_SHAPE, dtype="i8", between=(-99, 99)), function="clamp", a=-5, b=60)


def _detection() -> Iterator[Case]:
    case = partial(_case, "prior_box", x=fed(1, 2, 3, 4), image_size=(90, 120), exact=True)
    yield case("squares", min_sizes=(30,))
    yield case(
        "ssd", min_sizes=(20, 45), max_sizes=(45, 70), aspect_ratios=(2, 1, 3, 0.5), variance=(0.1, 0.1, 0.2, 0.2)
    )
    yield case("clipped", min_sizes=(40,), aspect_ratios=(2,), flip=False, clip=True, step=25, offset=0.25)

    # Inside, one cell, over two borders, outside, corners on halves, and wider than the image.
    corners = [(1, 2, 12, 9), (4, 4, 4, 4), (-5, 8, 6, 30), (40, 40, 50, 50), (2.5, 1, 9, 6.5), (0, 0, 26, 20)]
    rows = [(index % 2, *box) for index, box in enumerate(corners)]
    regions, unusual = fed(6, 5, 1, 1, values=rows), fed(2, 5, 1, 1, values=[(-1, 0, 0, 5, 5), (1, 9, 7, 3, 2)])
    case = partial(_case, "roi_pooling", x=fed(2, 19, 11, 14), regions=regions, size=(3, 4), exact=True)
    yield case("max")
    yield case("scaled", x=_awkward(2, 3, 6, 7), size=2, spatial_scale=0.5, **_PADDED_OUTPUT)
    yield case("unused_and_reversed", regions=unusual)
    yield case("f16", x=fed(2, 5, 11, 14, dtype="f16"), regions=fed(6, 5, 1, 1, values=rows, dtype="f16"))
    shares = fed(3, 5, 1, 1, values=[(0, 0.1, 0.2, 0.8, 0.7), (1, 0, 0, 1, 1), (1, -0.3, 0.5, 0.6, 1.2)])
    yield case("bilinear", regions=shares, mode="bilinear", exact=False)
    yield case("bilinear_one_row", x=_awkward(2, 3, 5, 4), regions=shares, size=(1, 3), mode="bilinear", exact=False)

    case = partial(_case, "psroi_pooling", x=fed(2, 12, 11, 14), regions=regions, group_size=2)
    yield case("plain")
    yield case("scaled", x=_awkward(2, 18, 6, 7), group_size=3, spatial_scale=0.375, **_PADDED_OUTPUT)
    yield case("unused_and_reversed", regions=unusual, spatial_scale=0.5)
    yield case("f16", x=fed(2, 12, 11, 14, dtype="f16"), spatial_scale=1 / 16)

    def proposal(
        label: str, batch: int = 1, zoom: float = 1, scores: Any = None, dtype: str = "f32", **given: Any
    ) -> Case:
        return _case(
            "proposal",
            label,
            scores=fed(batch, 12, 7, 9, between=(0.01, 1), values=scores, dtype=dtype),
            deltas=fed(batch, 24, 7, 9, between=(-0.4, 0.4), dtype=dtype),
            image_info=fed(1, 3, 1, 1, values=(112, 144, zoom)),
            **{"ratios": (0.5, 1, 2), "scales": (2, 4), "post_nms_topn": 20, **given},
        )

    yield proposal("plain")
    yield proposal("few_candidates", batch=2, pre_nms_topn=25, iou_threshold=0.3)
    yield proposal("small_boxes", zoom=2, min_size=25, post_nms_topn=40, iou_threshold=0.5)
    yield proposal("fractional_zoom", zoom=1.9, min_size=25, base_size=12, feature_stride=15, post_nms_topn=15)
    yield proposal("ties", scores=(0.5, 0.25, 0.5, 0.5, 0.75), pre_nms_topn=100, **_PADDED_OUTPUT)
    yield proposal("f16", dtype="f16")


_FAMILIES = (_reorder, _movement, _convolution, _pooling, _normalisation, _eltwise, _activation, _detection)
PRIMITIVE_CASES: tuple[Case, ...] = tuple(case for family in _FAMILIES for case in family())
CASES = PRIMITIVE_CASES + OP_CASES

"""Convolution and pooling."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, Literal

from dualnet.errors import require
from dualnet.frontends.onnx.ops.common import along, read_ints, require_rank
from dualnet.frontends.onnx.registry import Ints, op
from dualnet.frontends.ops.indexing import scatter_nd
from dualnet.frontends.ops.windows import places_of_maxima
from dualnet.ir.expr import I64, call
from dualnet.ir.graph import Shape, Value
from dualnet.ir.sizes import largest
from dualnet.ops.builder import Builder
from dualnet.ops.convolution import Conv, ConvTranspose
from dualnet.ops.overlap_add import overlap_add
from dualnet.ops.pooling import Pool
from dualnet.ops.window import Window
from dualnet.support.integers import ceil_div

AutoPad = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID", ""]


def make_window(
    shape: Shape, size: Ints, *, auto_pad: AutoPad = "NOTSET", dilations: Ints = (), pads: Ints = (), strides: Ints = ()
) -> Window:
    """Empty attributes take their defaults."""
    rank = len(size)
    pads = pads or (0,) * 2 * rank
    window = Window(size, strides or (1,) * rank, dilations or (1,) * rank, pads[:rank], pads[rank:])
    window.validate(shape)
    if auto_pad in ("", "NOTSET"):
        return window
    axes = zip(shape[2:], window.stride, window.span, strict=True)
    totals = [0 if auto_pad == "VALID" else (ceil_div(n, step) - 1) * step + span - n for n, step, span in axes]
    padded = _share_padding(window, totals, auto_pad)
    require(not any(pads) or padded == window, f"its pads {list(pads)} contradict auto_pad={auto_pad}")
    return padded


def _share_padding(window: Window, totals: list[int], auto_pad: str) -> Window:
    smaller, larger = (tuple((largest(total, 0) + odd) // 2 for total in totals) for odd in (0, 1))
    before, after = (smaller, larger) if auto_pad == "SAME_UPPER" else (larger, smaller)
    return replace(window, before=before, after=after)


def kernel_window(x: Value, weights: Value, *, kernel_shape: Ints = (), **sliding: Any) -> Window:
    require_rank(weights, 3)
    require(kernel_shape in ((), weights.shape[2:]), f"kernel_shape is {kernel_shape}, but the weights are {weights}")
    return make_window(x.shape, weights.shape[2:], **sliding)


def with_bias(b: Builder, y: Value, bias: Value | None) -> Value:
    return y if bias is None else b.map("add", y, along(b, bias, y))


@op("Conv", forwards_to=[kernel_window, make_window])
def conv(b: Builder, x: Value, weights: Value, bias: Value | None = None, *, group: int = 1, **sliding: Any) -> Value:
    return with_bias(b, b.add(Conv(kernel_window(x, weights, **sliding), group), x, weights), bias)


@op("ConvTranspose", forwards_to=[kernel_window, make_window])
def conv_transpose(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    group: int = 1,
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    **sliding: Any,
) -> Value:
    given = window = kernel_window(x, weights, pads=pads, **sliding)
    image, extra = x.shape[2:], output_padding or (0,) * window.rank
    require(len(extra) == window.rank and min(extra) >= 0, f"output_padding needs {window.rank} numbers of 0 or more")
    full = [
        (n - 1) * s + span + more for n, s, span, more in zip(image, window.stride, window.span, extra, strict=True)
    ]
    if output_shape:  # the standard has it overrule the pads
        size = output_shape[2:] if len(output_shape) == x.rank else output_shape
        require(len(size) == window.rank, f"output_shape needs {window.rank} numbers")
    elif auto_pad.startswith("SAME"):
        size = tuple(min(n * step, most) for n, step, most in zip(image, window.stride, full, strict=True))
    else:
        size = tuple(n - low - high for n, low, high in zip(full, window.before, window.after, strict=True))
    if output_shape or auto_pad.startswith("SAME"):
        window = _share_padding(window, [have - want for have, want in zip(full, size, strict=True)], auto_pad)
    agreed = output_shape or not any(pads) or (window == given and auto_pad != "VALID")
    require(agreed, f"its pads {list(pads)} contradict auto_pad={auto_pad}")

    channels, features, *taps = weights.shape
    require(group > 0 and channels % group == 0, f"{channels} input channels do not divide into {group} groups")
    grouped = b.reshape(weights, (group, channels // group, features, math.prod(taps)))
    weights = b.reshape(b.transpose(grouped, (0, 2, 1, 3)), (group * features, channels // group, *taps))
    return with_bias(b, b.add(ConvTranspose(window, size, group), x, weights), bias)


def make_pool(mode: str, x: Value, *, kernel_shape: Ints, ceil_mode: bool = False, **sliding: Any) -> Pool:
    window = make_window(x.shape, kernel_shape, **sliding)
    size = []
    for n, span, step, before, after in zip(
        x.shape[2:], window.span, window.stride, window.before, window.after, strict=True
    ):
        room = n + before + after - span
        count = (ceil_div(room, step) if ceil_mode else room // step) + 1
        size.append(
            count - (ceil_mode and after + step > span and (count - 1) * step >= n + before)
        )  # no window starts beyond the image
    require(
        all(count >= 0 for count in size) or not x.size,
        f"the window {list(window.span)} is larger than the padded input {x}",
    )
    return Pool(mode, window, tuple(max(count, 0) for count in size))


@op("AveragePool", forwards_to=[make_pool, make_window])
def average_pool(b: Builder, x: Value, *, count_include_pad: bool = False, **attributes: Any) -> Value:
    return b.add(make_pool("average" if count_include_pad else "average_no_padding", x, **attributes), x)


@op("LpPool", since=2, forwards_to=[make_pool, make_window])
def lp_pool(b: Builder, x: Value, *, p: int = 2, **attributes: Any) -> Value:
    pool = make_pool("average", x, **attributes)
    window = pool.window
    # With room for the overhang, every window's average has the same divisor.
    roomy = replace(window, after=tuple(after + step for after, step in zip(window.after, window.stride, strict=True)))
    mean = b.add(replace(pool, window=roomy), _powers(b, x, p))
    return b.cast(b.map(lambda v: call("pow", v * math.prod(window.size), 1 / p), mean), x.dtype)


def _powers(b: Builder, x: Value, p: int) -> Value:
    require(p > 0, f"p must be positive, not {p}")
    return b.map(lambda v: call("pow", call("abs", v), p), b.widen(x))


@op("MaxPool", forwards_to=[make_pool, make_window])
def max_pool(
    b: Builder, x: Value, *, storage_order: Literal[0, 1] = 0, outputs: int, **attributes: Any
) -> tuple[Value, ...]:
    pool = make_pool("max", x, **attributes)
    y = b.add(pool, x)
    return (y,) if outputs < 2 else (y, places_of_maxima(b, x, pool, I64, bool(storage_order)))


@op("MaxUnpool")
def max_unpool(
    b: Builder,
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = make_window(x.shape, kernel_shape, strides=strides, pads=pads)
    axes = zip(x.shape[2:], window.stride, window.size, window.before, window.after, strict=True)
    shape = (*x.shape[:2], *((n - 1) * step + size - low - high for n, step, size, low, high in axes))
    shape = shape if output_shape is None else read_ints(b, output_shape)
    require(indices.shape == x.shape, f"the indices {indices} must have the shape of the input {x}")
    zeros = b.broadcast(b.constant(0, x.dtype), (math.prod(shape),))
    return b.reshape(scatter_nd(b, zeros, b.reshape(indices, (x.size, 1)), b.reshape(x, (x.size,)), "none"), shape)


@op("Col2Im")
def columns_to_image(
    b: Builder,
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    require_rank(x, 3, 3)
    image, block = read_ints(b, image_shape), read_ints(b, block_shape)
    window = make_window((1, 1, *image), block, strides=strides, dilations=dilations, pads=pads)
    taps = math.prod(block)
    require(x.shape[1] % taps == 0, f"{x} does not hold blocks of {taps} cells")
    window.validate((1, 1, *image))
    require(min(image) > 0, f"the image's size {list(image)} must be positive")
    blocks = b.reshape(x, (x.shape[0], x.shape[1] // taps, *block, *window.positions(image)))
    return overlap_add(b, blocks, window, image)


@op("GlobalAveragePool")
def global_average_pool(b: Builder, x: Value) -> Value:
    require_rank(x, 2)
    return b.reduce(x, "mean", range(2, x.rank))


@op("GlobalMaxPool")
def global_max_pool(b: Builder, x: Value) -> Value:
    require_rank(x, 2)
    return b.reduce(x, "max", range(2, x.rank))


@op("GlobalLpPool", since=2)
def global_lp_pool(b: Builder, x: Value, *, p: int = 2) -> Value:
    require_rank(x, 2)
    return b.cast(b.map("pow", b.reduce(_powers(b, x, p), "sum", range(2, x.rank)), 1 / p), x.dtype)

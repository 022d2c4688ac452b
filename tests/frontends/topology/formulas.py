"""Each primitive's definition, written out in float64 with plain loops. Nothing here comes from dualnet."""

import math
from fractions import Fraction
from functools import reduce

import numpy as np


def two(value):
    return tuple(np.broadcast_to(value, 2).tolist())


def sides(pad):
    """The pads before and after."""
    return tuple(map(tuple, pad)) if np.ndim(pad) == 2 else (two(pad), two(pad))


def round_away(value):
    return int(math.copysign(math.floor(abs(value) + 0.5), value))


def by_feature(values):
    return np.reshape(values, (1, -1, 1, 1)) if values.ndim == 1 else values


def biased(out, bias):
    return out if bias is None else out + bias.reshape(1, -1, 1, 1)


def reorder(x, dtype=None, format=None, mean=None, mean_mode="subtract"):
    if mean is not None:
        x = {"subtract": np.subtract, "mul": np.multiply, "div": np.divide}[mean_mode](x, by_feature(mean))
    if dtype == "bin":
        return np.where(x > 0, 1, -1)
    if dtype is None or dtype[0] == "f":
        return x
    bounds = np.iinfo(f"{dtype[0]}{int(dtype[1:]) // 8}")
    whole = [0 if math.isnan(v) else int(min(max(v, bounds.min), bounds.max)) for v in x.ravel().tolist()]
    return np.reshape(whole, x.shape)


def reshape(x, shape, input_format):
    shape = np.empty(x.shape).reshape([size or x.shape[axis] for axis, size in enumerate(shape)]).shape
    order, out = ["bfyx".index(letter) for letter in input_format], np.empty(shape, x.dtype)
    out.transpose(order).flat = x.transpose(order).ravel()
    return out


def crop(x, shape, offset=(0, 0, 0, 0)):
    return x[tuple(slice(start, start + size) for start, size in zip(offset, shape, strict=True))]


def concatenation(inputs, axis="f"):
    return np.concatenate(inputs, "bfyx".index(axis))


def convolution(x, weights, bias=None, stride=1, pad=0, dilation=1, groups=1, pad_value=0, dtype=None):
    (sy, sx), (dy, dx), (count, depth, ky, kx) = two(stride), two(dilation), weights.shape
    x = np.pad(x.astype(float), [(0, 0), (0, 0), *zip(*sides(pad), strict=True)], constant_values=pad_value)
    high, wide = (ky - 1) * dy + 1, (kx - 1) * dx + 1
    out = np.zeros((len(x), count, (x.shape[2] - high) // sy + 1, (x.shape[3] - wide) // sx + 1))
    for b, o, i, j in np.ndindex(out.shape):
        first = o // (count // groups) * depth
        seen = x[b, first : first + depth, i * sy : i * sy + high : dy, j * sx : j * sx + wide : dx]
        out[b, o, i, j] = (seen * weights[o]).sum()
    return biased(out, bias)


binary_convolution = convolution


def deconvolution(x, weights, bias=None, stride=1, pad=0, groups=1, output_size=None):
    (sy, sx), (py, px), (count, depth, ky, kx) = two(stride), two(pad), weights.shape
    size = output_size or ((x.shape[2] - 1) * sy + ky - 2 * py, (x.shape[3] - 1) * sx + kx - 2 * px)
    out = np.zeros((len(x), count, *size))
    for o, y, column, i, j in np.ndindex(count, *x.shape[2:], ky, kx):
        first, down, across = o // (count // groups) * depth, y * sy - py + i, column * sx - px + j
        if 0 <= down < size[0] and 0 <= across < size[1]:
            out[:, o, down, across] += x[:, first : first + depth, y, column] @ weights[o, :, i, j]
    return biased(out, bias)


def fully_connected(x, weights, bias=None):
    return biased(np.einsum("bfyx,ofyx->bo", x, weights.reshape(-1, *x.shape[1:]))[:, :, None, None], bias)


def pooling(x, mode, window=None, stride=1, pad=0, output_size=None):
    axes = list(zip(x.shape[2:], two(window or x.shape[2:]), two(stride), two(pad), strict=True))
    size = output_size or [
        max(1, min(math.ceil((n + 2 * p - k) / s) + 1, math.ceil((n + p) / s))) for n, k, s, p in axes
    ]
    out, winners = np.zeros((*x.shape[:2], *size)), np.zeros((*x.shape[:2], *size), int)
    numbers = np.arange(x.size).reshape(x.shape)
    for b, f, *at in np.ndindex(out.shape):
        spans = [(i * s - p, min(i * s - p + k, n + p)) for i, (n, k, s, p) in zip(at, axes, strict=True)]
        inside = (b, f, *(slice(max(start, 0), stop) for start, stop in spans))
        cells, area = x[inside], math.prod(stop - start for start, stop in spans)
        choices = {"average": cells.sum() / area, "average_no_padding": cells.mean()}
        out[b, f, *at], winners[b, f, *at] = choices.get(mode, cells.max()), numbers[inside].flat[cells.argmax()]
    return (out, winners) if mode == "max_with_argmax" else out


def lrn(x, size, k, alpha, beta, region="across"):
    def near(i):
        return slice(max(i - size // 2, 0), i + size // 2 + 1)

    out = np.zeros(x.shape)
    for b, f, i, j in np.ndindex(x.shape):
        cells, count = (x[b, near(f), i, j], size) if region == "across" else (x[b, f, near(i), near(j)], size**2)
        out[b, f, i, j] = x[b, f, i, j] * (k + alpha / count * (cells**2).sum()) ** -beta
    return out


def softmax(x, axis="fyx"):
    axes = tuple("bfyx".index(letter) for letter in ("bfyx" if axis == "all" else axis))
    return np.exp(x - np.logaddexp.reduce(x, axes, keepdims=True))


def batch_norm(x, mean, variance, gamma=None, beta=None, eps=1e-5):
    out = (x - by_feature(mean)) / np.sqrt(by_feature(variance) + eps)
    return out if gamma is None else out * by_feature(gamma) + by_feature(beta)


def scale(x, factor, bias=None):
    return x * by_feature(factor) + (0 if bias is None else by_feature(bias))


def eltwise(inputs, mode, coefficients=None):
    rules = {
        "sum": np.add,
        "sub": np.subtract,
        "prod": np.multiply,
        "max": np.maximum,
        "min": np.minimum,
        "pow": np.power,
        "mod": np.fmod,
        "floor_mod": np.mod,
        "squared_diff": lambda a, b: (a - b) ** 2,
        "eq": np.equal,
        "ne": np.not_equal,
        "lt": np.less,
        "le": np.less_equal,
        "gt": np.greater,
        "ge": np.greater_equal,
        "div": lambda a, b: a / b if a.dtype.kind == "f" else np.trunc(a / b),
        "logic_and": np.logical_and,
        "logic_or": np.logical_or,
        "logic_xor": np.logical_xor,
    }
    return reduce(rules[mode], [x * c for x, c in zip(inputs, coefficients or [1] * len(inputs), strict=True)])


def activation(x, function, a=None, b=None):
    a = by_feature(a) if isinstance(a, np.ndarray) else a
    rules = {
        "none": lambda: x,
        "relu": lambda: np.maximum(x, 0),
        "relu_negative_slope": lambda: np.where(x > 0, x, a * x),
        "clamp": lambda: np.clip(x, a, b),
        "linear": lambda: a * x + b,
        "pow": lambda: x**a,
        "logistic": lambda: 1 / (1 + np.exp(-x)),
        "hard_sigmoid": lambda: np.clip(a * x + b, 0, 1),
        "elu": lambda: np.where(x > 0, x, a * (np.exp(x) - 1)),
        "selu": lambda: b * rules["elu"](),
        "softplus": lambda: np.logaddexp(0, x),
        "softrelu": lambda: np.logaddexp(0, x),
        "softsign": lambda: x / (1 + abs(x)),
        "negation": lambda: x == 0,
        "erf": lambda: np.vectorize(math.erf)(x),
    }
    return rules[function]() if function in rules else getattr(np, function)(x)


def prior_box(
    x, image_size, min_sizes, max_sizes=(), aspect_ratios=(), flip=True, clip=False, variance=0.1, step=0, offset=0.5
):
    (height, width), ratios, boxes = image_size, [1], []
    for ratio in aspect_ratios:
        if not np.isclose(ratio, ratios, rtol=0, atol=1e-6).any():
            ratios += [ratio, 1 / ratio][: 1 + flip]
    for i, j in np.ndindex(x.shape[2:]):
        cy, cx = (i + offset) * (step or height / x.shape[2]), (j + offset) * (step or width / x.shape[3])
        for n, side in enumerate(min_sizes):
            shapes = [(side * ratio**0.5, side / ratio**0.5) for ratio in ratios]
            shapes[1:1] = [((side * largest) ** 0.5,) * 2 for largest in max_sizes[n : n + 1]]
            for w, h in shapes:
                boxes += [(cx - w / 2) / width, (cy - h / 2) / height, (cx + w / 2) / width, (cy + h / 2) / height]
    variances = np.tile(np.broadcast_to(variance, 4), len(boxes) // 4)
    return np.reshape([np.clip(boxes, 0, 1) if clip else boxes, variances], (1, 2, -1, 1))


def cover(start, extent, i):
    """The cells that bin `i` touches. Fractions keep an edge that lies on a border there."""
    return slice(max(math.floor(start + i * extent), 0), max(math.ceil(start + (i + 1) * extent), 0))


def roi_pooling(x, regions, size, spatial_scale=1, mode="max"):
    (rows, columns), (height, width) = two(size), x.shape[2:]
    out = np.zeros((len(regions), x.shape[1], rows, columns))
    for r, i, j in np.ndindex(len(regions), rows, columns):
        image, *corners = regions[r].ravel().tolist()
        if image == -1:
            continue
        if mode == "max":
            x1, y1, x2, y2 = (round_away(corner * spatial_scale) for corner in corners)
            h, w = Fraction(max(y2 - y1 + 1, 1), rows), Fraction(max(x2 - x1 + 1, 1), columns)
            cells = x[int(image), :, cover(y1, h, i), cover(x1, w, j)]
            out[r, :, i, j] = cells.max((1, 2)) if cells.size else 0
            continue
        x1, y1, x2, y2 = map(Fraction, corners)
        down = (y1 + i * (y2 - y1) / (rows - 1) if rows > 1 else (y1 + y2) / 2) * (height - 1)
        across = (x1 + j * (x2 - x1) / (columns - 1) if columns > 1 else (x1 + x2) / 2) * (width - 1)
        if 0 <= down <= height - 1 and 0 <= across <= width - 1:
            tents = [np.maximum(1 - abs(np.arange(n) - float(at)), 0) for n, at in ((height, down), (width, across))]
            out[r, :, i, j] = tents[0] @ x[int(image)] @ tents[1]
    return out


def psroi_pooling(x, regions, group_size, spatial_scale=1):
    side, factor = group_size, Fraction(spatial_scale)
    out = np.zeros((len(regions), x.shape[1] // side**2, side, side))
    for r, c, i, j in np.ndindex(out.shape):
        image, x1, y1, x2, y2 = map(round_away, regions[r].ravel())
        h, w = (max((far + 1 - near) * factor, Fraction(1, 10)) / side for near, far in ((y1, y2), (x1, x2)))
        cells = x[image, (c * side + i) * side + j, cover(y1 * factor, h, i), cover(x1 * factor, w, j)]
        out[r, c, i, j] = cells.mean() if cells.size and image != -1 else 0
    return out


def overlap(a, b):
    width, height = (min(a[i + 2], b[i + 2]) - max(a[i], b[i]) for i in (0, 1))
    common = (width + 1) * (height + 1) if width >= 0 and height >= 0 else 0
    return common / (sum((box[2] - box[0] + 1) * (box[3] - box[1] + 1) for box in (a, b)) - common)


def proposal(scores, deltas, image_info, ratios, scales, **given):
    settings = {
        "base_size": 16,
        "feature_stride": 16,
        "min_size": 16,
        "pre_nms_topn": 6000,
        "iou_threshold": 0.7,
    } | given
    (*image_size, zoom), base, rows = image_info.ravel(), settings["base_size"], []
    widths = [round_away(math.sqrt(base * base / ratio)) for ratio in ratios]
    anchors = [(w * s, round_away(w * ratio) * s) for w, ratio in zip(widths, ratios, strict=True) for s in scales]
    for image in range(len(scores)):
        scored = []
        for i, j, a in np.ndindex(*scores.shape[2:], len(anchors)):
            box = [0] * 4
            for axis, (cell, side, limit) in enumerate(zip((j, i), anchors[a], image_size[::-1], strict=True)):
                first = (base - 1) / 2 - (side - 1) / 2 + cell * settings["feature_stride"]
                shift, growth = deltas[image, 4 * a + axis : 4 * a + 4 : 2, i, j]
                centre, half = first + side / 2 + shift * side, side * math.exp(growth) / 2
                box[axis], box[axis + 2] = (min(max(edge, 0), limit - 1) for edge in (centre - half, centre + half))
            small = min(box[2] - box[0], box[3] - box[1]) + 1 < settings["min_size"] * zoom
            scored.append((0 if small else scores[image, len(anchors) + a, i, j], box))
        kept = []
        for _, box in sorted(scored, key=lambda entry: -entry[0])[: settings["pre_nms_topn"]]:
            if len(kept) < given["post_nms_topn"] and all(overlap(box, k) <= settings["iou_threshold"] for k in kept):
                kept.append(box)
        rows += [(image, *box) for box in kept] + [(-1, 0, 0, 0, 0)] * (given["post_nms_topn"] - len(kept))
    return np.reshape(rows, (-1, 5, 1, 1))

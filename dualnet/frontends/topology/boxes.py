"""prior_box and proposal, which lay a set of boxes over each cell of a feature map."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from dualnet.errors import ModelError
from dualnet.frontends.topology.arguments import flag, pair, real, reals, whole
from dualnet.frontends.topology.operand import Operand
from dualnet.ir.expr import F32, F64, Term, call, where
from dualnet.ir.graph import Value
from dualnet.ops.activations import clamp
from dualnet.ops.builder import Builder
from dualnet.ops.proposal import SelectBoxes

_SAME_RATIO = 1e-6


def _cell_centres(grid: tuple[int, ...], offset: float, step: tuple[float, ...]) -> np.ndarray:
    """(Y, X, 1, 2), with x before y as in a box."""
    rows, columns = ((np.arange(count) + offset) * size for count, size in zip(grid, step, strict=True))
    return np.stack(np.meshgrid(columns, rows), -1)[:, :, None]


def prior_box(
    b: Builder, x: Operand, image_size: Any, clip: bool, variance: Any, step: Any, offset: float, **sizes: Any
) -> Value:
    grid, image = x.image().shape[2:], pair("image_size", image_size, 1)
    dtype, variances, steps = x.floats().dtype, reals("variance", variance, positive=True), reals("step", step)
    if len(variances) not in (1, 4):
        raise ModelError(f"variance needs 1 or 4 numbers, but is {variance!r}")
    if len(steps) not in (1, 2) or not all(0 <= size < math.inf for size in steps):
        raise ModelError(f"step needs one or two numbers of 0 or more, but is {step!r}")
    sides = np.array(_prior_sides(**sizes))
    b.limits.check_tensor((2, *grid, len(sides), 4), F64)
    steps = tuple(given or size / max(n, 1) for given, size, n in zip((steps * 2)[:2], image, grid, strict=True))
    centres = _cell_centres(grid, real("offset", offset), steps)
    boxes = (np.concatenate([centres - sides / 2, centres + sides / 2], -1) / np.tile(image[::-1], 2)).ravel()
    table = np.stack([boxes.clip(0, 1) if flag("clip", clip) else boxes, np.resize(variances, boxes.size)])
    return b.constant(table.reshape(1, 2, boxes.size, 1), dtype)


def _prior_sides(min_sizes: Any, max_sizes: Any, aspect_ratios: Any, flip: bool) -> list[tuple[float, float]]:
    """The width and height of each box of a cell."""
    smallest, largest = reals("min_sizes", min_sizes, positive=True), reals("max_sizes", max_sizes, positive=True)
    if not smallest or len(largest) not in (0, len(smallest)):
        raise ModelError(f"it needs min_sizes, and no max_sizes or one for each, but has {smallest} and {largest}")
    flip = flag("flip", flip)
    ratios: list[float] = []
    for ratio in reals("aspect_ratios", aspect_ratios, positive=True):
        if all(abs(ratio - listed) >= _SAME_RATIO for listed in (1, *ratios)):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    sides = []
    for index, side in enumerate(smallest):
        squares = [side, math.sqrt(side * largest[index])] if largest else [side]
        sides += [(s, s) for s in squares] + [(side * math.sqrt(r), side / math.sqrt(r)) for r in ratios]
    return sides


def _anchor_sides(base_size: int, ratios: Any, scales: Any) -> np.ndarray:
    """(A, 2) widths and heights."""
    sides = []
    for ratio in reals("ratios", ratios, positive=True):
        width = math.floor(math.sqrt(base_size * base_size / ratio) + 0.5)
        height = math.floor(width * ratio + 0.5)
        sides += [(width * scale, height * scale) for scale in reals("scales", scales, positive=True)]
    if not sides:
        raise ModelError("it needs at least one ratio and one scale")
    return np.array(sides)


def proposal(
    b: Builder,
    scores: Operand,
    deltas: Operand,
    image_info: Operand,
    ratios: Any,
    scales: Any,
    base_size: int,
    feature_stride: int,
    min_size: float,
    pre_nms_topn: int,
    post_nms_topn: int,
    iou_threshold: float,
) -> Value:
    base_size, smallest = whole("base_size", base_size, 1), real("min_size", min_size)
    sides = _anchor_sides(base_size, ratios, scales)
    (batch, features, *grid), anchors = scores.image().shape, len(sides)
    if features != 2 * anchors:
        raise scores.misfit(f"of {2 * anchors} features, two for each of {anchors} anchors")
    if deltas.shape != (batch, 4 * anchors, *grid):
        raise deltas.misfit(f"of shape {batch}x{4 * anchors}x{grid[0]}x{grid[1]}, four for each anchor")
    if image_info.value.size != 3 and (image_info.shape[:1] != (batch,) or image_info.value.size != 3 * batch):
        raise image_info.misfit("three values (height, width, zoom), for all images or for each")
    if not 0 <= (threshold := real("iou_threshold", iou_threshold)) <= 1:
        raise ModelError(f"iou_threshold must be from 0 to 1, not {threshold:g}")
    select = SelectBoxes(whole("pre_nms_topn", pre_nms_topn, 1), whole("post_nms_topn", post_nms_topn, 1), threshold)

    # Everything below is (batch, y, x, anchor, which corner, x or y), or broadcasts to that.
    info = b.reshape(b.cast(image_info.numbers(), F32), (-1, 1, 1, 1, 1, 3))
    limits, zoom = b.narrow(info, 5, 1, 2, -1), b.narrow(info, 5, 2, 1)
    moves = b.reshape(b.transpose(b.cast(deltas.floats(), F32), (0, 2, 3, 1)), (batch, *grid, anchors, 2, 2))
    centres = _cell_centres(tuple(grid), 0, (whole("feature_stride", feature_stride, 1),) * 2) + base_size / 2

    def corner(shift: Term, growth: Term, centre: Term, side: Term, half: Term, limit: Term) -> Term:
        return clamp(centre + shift * side + call("exp", growth) * side * half, 0, limit - 1)

    tables = [b.constant(table, F32) for table in (centres[:, :, None], sides[:, None], [[-0.5], [0.5]])]
    boxes = b.map(corner, b.narrow(moves, 4, 0, 1), b.narrow(moves, 4, 1, 1), *tables, limits)

    def score_unless_small(score: Term, zoom: Term, x1: Term, y1: Term, x2: Term, y2: Term) -> Term:
        return where(call("min", x2 - x1, y2 - y1) + 1 < zoom * smallest, 0, score.cast(F32))

    objectness = b.transpose(b.narrow(scores.floats(), 1, anchors, anchors), (0, 2, 3, 1))
    corners = [b.narrow(b.narrow(boxes, 4, i, 1), 5, j, 1) for i in range(2) for j in range(2)]
    ranking = b.map(score_unless_small, b.reshape(objectness, corners[0].shape), zoom, *corners)
    count = math.prod(grid) * anchors
    rows = b.add(select, b.reshape(ranking, (batch, count)), b.reshape(boxes, (batch, count, 4)))
    return b.cast(b.reshape(rows, (batch * select.count, 5, 1, 1)), scores.value.dtype)

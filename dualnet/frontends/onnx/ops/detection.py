"""Boxes and regions of interest."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Literal

import numpy as np

from dualnet.errors import require
from dualnet.frontends.onnx.ops.common import require_rank
from dualnet.frontends.onnx.registry import Ints, op
from dualnet.frontends.ops.indexing import checked_offsets, iota
from dualnet.ir.expr import F32, I32, I64, Term, call, where
from dualnet.ir.graph import Value
from dualnet.ir.program import Host
from dualnet.ops.activations import clamp, round_away
from dualnet.ops.builder import Builder
from dualnet.ops.regions import PoolBins
from dualnet.ops.roi_align import RoiAlign
from dualnet.ops.suppression import overlaps, ranked, suppress, upright


@op("NonMaxSuppression", action=Host)
def non_max_suppression(
    boxes: np.ndarray,
    scores: np.ndarray,
    most: np.ndarray | None = None,
    overlap_limit: np.ndarray | None = None,
    least_score: np.ndarray | None = None,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> tuple[np.ndarray]:
    fits = scores.ndim == 3 and boxes.shape == (len(scores), scores.shape[2], 4)
    require(fits, f"boxes of shape {boxes.shape} do not suit scores of shape {scores.shape}")
    require(all(x is None or x.size == 1 for x in (most, overlap_limit, least_score)), "each limit must be one number")
    count, limit = (0 if given is None else given.item() for given in (most, overlap_limit))
    require(0 <= limit <= 1, f"its IoU threshold must be from 0 to 1, not {limit}")
    first, second = boxes[..., :2].astype(F32), boxes[..., 2:].astype(F32)

    def survivors(corners: np.ndarray, best: int, others: np.ndarray) -> np.ndarray:
        return others[~(overlaps(corners[best], corners[others]) > limit)]

    kept = []
    with np.errstate(all="ignore"):
        corners = upright(first - second / 2, first + second / 2) if center_point_box else upright(first, second)
        for image, label in itertools.product(*map(range, scores.shape[:2] if scores.size else (0, 0))):
            row = scores[image, label]
            candidates = np.arange(len(row)) if least_score is None else np.flatnonzero(row > least_score.item())
            chosen = suppress(ranked(row, candidates), count, partial(survivors, corners[image]))
            kept += [(image, label, box) for box in chosen]
    return (np.array(kept, I64).reshape(-1, 3),)


@op("RoiAlign")
def roi_align(
    b: Builder,
    x: Value,
    regions: Value,
    images: Value,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] | None = None,
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    version: int,
) -> Value:
    half_pixel = coordinate_transformation_mode == "half_pixel" if coordinate_transformation_mode else version >= 16
    align = RoiAlign(mode, (output_height, output_width), sampling_ratio, spatial_scale, half_pixel)
    return b.add(align, x, regions, images)


@op("MaxRoiPool")
def max_roi_pool(b: Builder, x: Value, regions: Value, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Value:
    require_rank(x, 4, 4)
    require(regions.shape[1:] == (5,), f"the regions need five numbers each, but are {regions}")
    require(len(pooled_shape) == 2 and min(pooled_shape) > 0, "pooled_shape needs two positive numbers")
    image, x1, y1, x2, y2 = (b.unsqueeze(b.narrow(b.cast(regions, F32), 1, column, 1), 2) for column in range(5))

    def edge(bins: int, low: Term, high: Term, number: Term, is_end: Term) -> Term:
        first, last = (clamp(round_away(corner * spatial_scale), -(1 << 24), 1 << 24) for corner in (low, high))
        at = (number + is_end.cast(I64)).cast(F32) * (call("max", last - first + 1, 1) / bins)
        return (where(is_end, call("ceil", at), call("floor", at)) + first).cast(I32)

    rows, columns = (
        b.map(partial(edge, bins), *corners, b.unsqueeze(iota(b, bins), 1), b.constant([False, True]))
        for bins, corners in zip(pooled_shape, ((y1, y2), (x1, x2)), strict=True)
    )
    images = checked_offsets(b, b.reshape(b.cast(image, I64), (image.size,)), x.shape[0], 1)
    return b.add(PoolBins(), x, b.cast(images, I32), rows, columns)

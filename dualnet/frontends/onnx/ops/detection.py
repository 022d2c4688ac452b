"""Boxes and regions of interest."""

from __future__ import annotations

from functools import partial
from typing import Literal

from dualnet.errors import require
from dualnet.frontends.onnx.ops.common import read_int, read_number, require_rank
from dualnet.frontends.onnx.registry import Ints, op
from dualnet.frontends.ops import masks
from dualnet.frontends.ops.indexing import checked, gather_nd, iota
from dualnet.ir.expr import F32, I32, I64, Term, call, where
from dualnet.ir.graph import Value
from dualnet.ir.sizes import smallest
from dualnet.ops.activations import clamp, round_away
from dualnet.ops.builder import Builder
from dualnet.ops.regions import PoolBins
from dualnet.ops.roi_align import RoiAlign
from dualnet.ops.suppression import Suppress


def _kept_boxes(b: Builder, counted: masks.Counted) -> Value:
    """A row (image, class, box) for each."""
    places = b.transpose(masks.positions(b, counted), (1, 0))
    boxes = b.cast(gather_nd(b, counted[-1], places), I64)
    return b.concat([b.narrow(places, 1, 0, 2), b.unsqueeze(boxes, 1)], 1)


@op("NonMaxSuppression", then=_kept_boxes)
def non_max_suppression(
    b: Builder,
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    overlap_limit: Value | None = None,
    least_score: Value | None = None,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> masks.Counted:
    fits = scores.rank == 3 and boxes.shape == (scores.shape[0], scores.shape[2], 4)
    require(fits, f"boxes of shape {boxes.shape} do not suit scores of shape {scores.shape}")
    count = smallest(max(read_int(b, most), 0), scores.shape[2]) if most else 0
    limit = float(read_number(b, overlap_limit)) if overlap_limit else 0.0
    require(0 <= limit <= 1, f"its IoU threshold must be from 0 to 1, not {limit}")
    boxes = b.cast(boxes, F32)
    if center_point_box:
        centres, sizes = (b.narrow(boxes, 2, start, 2) for start in (0, 2))
        boxes = b.concat([b.map(side, centres, b.map("mul", sizes, 0.5)) for side in ("sub", "add")], 2)
    least = float(read_number(b, least_score)) if least_score else None
    chosen = b.add(Suppress(count, limit, least), boxes, b.cast(scores, F32))
    return masks.count(b, b.map("le", 0, chosen), chosen)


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
    images = checked(b, b.reshape(b.cast(image, I64), (image.size,)), x.shape[0], wraps=True)
    return b.add(PoolBins(), x, b.cast(images, I32), rows, columns)

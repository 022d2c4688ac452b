"""Non-maximum suppression, alone and as the last step of an SSD detector. Results are padded to a fixed size."""

from __future__ import annotations

import numpy as np

from dualnet.errors import InputError, require
from dualnet.frontends.ops.indexing import iota
from dualnet.frontends.tflite.attributes import BOOL, NEEDED_FLOAT, NEEDED_INT, Field, flexible
from dualnet.frontends.tflite.registry import Node, lowers
from dualnet.ir.expr import F32, I32, call, where
from dualnet.ir.graph import Value
from dualnet.ops.builder import Builder
from dualnet.ops.indexing import GatherElements
from dualnet.ops.ordering import TopK
from dualnet.ops.suppression import SoftSuppress, Suppress


def _just_below(threshold: float) -> float:
    """A float32 is above this if it reaches the threshold."""
    return float(np.nextafter(F32.type(threshold), F32.type(-np.inf)))


def _picked(b: Builder, table: Value, chosen: Value) -> Value:
    """The rows of a table that a vector of numbers names, where -1 names none."""
    return b.gather(b.pad(table, [0] * table.rank, [1] + [0] * (table.rank - 1)), chosen, 0)


def _how_many(b: Builder, chosen: Value, dtype: np.dtype) -> Value:
    return b.reduce(b.cast(b.map("le", 0, chosen), dtype), "sum", [0])


@lowers("NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5", mode="stored")
def non_max_suppression(
    b: Builder,
    node: Node,
    boxes: Value,
    scores: Value,
    most: Value,
    overlap: Value,
    least_score: Value,
    sigma: Value | None = None,
) -> tuple[Value, ...]:
    """With a positive sigma, boxes that overlap less than the threshold lose some of their score."""
    settings = most, overlap, least_score, sigma or b.constant(0, F32)
    require(scores.rank == 1 and boxes.shape == (scores.size, 4), "it needs four corners and one score for each box")
    require(all(x.shape == () for x in settings), "its thresholds must be scalars")
    require(
        all(x.dtype == F32 for x in (boxes, scores, settings[3])) and most.dtype == I32, "it needs float32 and int32"
    )
    count, limit, least, softness = (b.read(x).item() for x in settings)
    if count < 0 or softness < 0:
        raise InputError(f"the number of boxes and sigma must be 0 or more, but are {count} and {softness}")
    limit = _just_below(limit) if limit > 0 else -1.0  # a device may read the number just below 0 as 0
    if softness > 0:
        chosen, final_scores = b.add_many(SoftSuppress(count, limit, float(least), softness), boxes, scores)
    else:
        chosen = b.add(Suppress(count, limit, float(least)), b.with_rank(boxes, 3), b.with_rank(scores, 3))
        chosen = b.reshape(chosen, (count,))
        final_scores = _picked(b, scores, chosen)
    columns = [b.map("max", chosen, 0), *[final_scores] * node.kind.endswith("5")]
    return *columns, b.reshape(_how_many(b, chosen, I32), ())


@lowers(
    "TFLite_Detection_PostProcess",
    flexible(
        **dict.fromkeys(["max_detections", "max_classes_per_detection", "num_classes"], NEEDED_INT),
        **dict.fromkeys(["nms_score_threshold", "nms_iou_threshold"], NEEDED_FLOAT),
        **dict.fromkeys(["y_scale", "x_scale", "h_scale", "w_scale"], NEEDED_FLOAT),
        detections_per_class=Field("i", 100),
        use_regular_nms=BOOL,
    ),
)
def detection_post_process(
    b: Builder, node: Node, encodings: Value, predictions: Value, anchors: Value
) -> tuple[Value, ...]:
    """The boxes, classes, scores and number of the detections. Unused rows are zero."""
    most, classes, per_box = node["max_detections"], node["num_classes"], node["max_classes_per_detection"]
    require(min(most, classes, per_box) > 0, "its numbers of detections and classes must be positive")
    require(anchors.shape[1:] == (4,), f"the anchors need 4 columns, but have shape {anchors.shape}")
    alike = encodings.shape[:-1] == predictions.shape[:-1] == (1, anchors.shape[0])
    require(alike and encodings.shape[2] >= 4, "it needs a batch of one, with a box and scores for each anchor")
    require(predictions.shape[2] - classes in (0, 1), f"it needs scores for {classes} classes, and at most one more")
    boxes = _decoded(b, node, b.cast(b.squeeze(encodings, 0), F32), b.cast(anchors, F32))
    scores = b.narrow(b.cast(b.squeeze(predictions, 0), F32), 1, predictions.shape[2] - classes, classes)
    chosen, labels, best = (_by_class if node["use_regular_nms"] else _by_box)(b, node, boxes, scores)
    found = _how_many(b, chosen, F32)
    chosen = b.broadcast(b.unsqueeze(chosen, 1), labels.shape)
    columns = [
        _picked(b, boxes, chosen),
        *(b.map(lambda i, x: where(i < 0, 0, x.cast(F32)), chosen, x) for x in (labels, best)),
    ]
    places = 1 if node["use_regular_nms"] else per_box
    return *(_as_rows(b, column, places, most * per_box) for column in columns), found


def _decoded(b: Builder, node: Node, encodings: Value, anchors: Value) -> Value:
    """Boxes as (top, left, bottom, right)."""
    shifts = b.map("div", b.narrow(encodings, 1, 0, 4), b.constant([node[f"{part}_scale"] for part in "yxhw"], F32))
    (moves, growths), (centres, sizes) = ([b.narrow(x, 1, start, 2) for start in (0, 2)] for x in (shifts, anchors))
    centres = b.map(lambda move, size, centre: move * size + centre, moves, sizes, centres)
    halves = b.map(lambda growth, size: call("exp", growth) * size * 0.5, growths, sizes)
    return b.concat([b.map(side, centres, halves) for side in ("sub", "add")], 1)


def _suppress(b: Builder, node: Node, boxes: Value, scores: Value, most: int) -> Value:
    """(classes, most) numbers of boxes, for (boxes, classes) scores."""
    op = Suppress(min(most, boxes.shape[0]), float(node["nms_iou_threshold"]), _just_below(node["nms_score_threshold"]))
    return b.squeeze(b.add(op, b.unsqueeze(boxes, 0), b.unsqueeze(b.transpose(scores, (1, 0)), 0)), 0)


def _by_box(b: Builder, node: Node, boxes: Value, scores: Value) -> tuple[Value, Value, Value]:
    """The boxes that their best scores choose, and for each its best classes and their scores."""
    chosen = b.squeeze(_suppress(b, node, boxes, b.reduce(scores, "max", [1]), node["max_detections"]), 0)
    best, labels = b.add_many(
        TopK(1, min(node["max_classes_per_detection"], scores.shape[1])), b.gather(scores, chosen, 0)
    )
    return chosen, labels, best


def _by_class(b: Builder, node: Node, boxes: Value, scores: Value) -> tuple[Value, Value, Value]:
    """The best of the boxes that each class chooses for itself, and a column each of their classes and scores."""
    kept = _suppress(b, node, boxes, scores, max(node["detections_per_class"], 0))
    labels = b.broadcast(b.unsqueeze(iota(b, kept.shape[0]), 1), kept.shape)
    own = b.add(GatherElements(1), b.transpose(scores, (1, 0)), kept)
    ranked = b.reshape(b.map(lambda i, score: where(i < 0, -np.inf, score), kept, own), (kept.size,))
    best, order = b.add_many(TopK(0, min(node["max_detections"], kept.size)), ranked)
    chosen, labels = (b.gather(b.reshape(x, (kept.size,)), order, 0) for x in (kept, labels))
    return chosen, b.unsqueeze(labels, 1), b.unsqueeze(best, 1)


def _as_rows(b: Builder, x: Value, places: int, rows: int) -> Value:
    """(1, rows, ...) from (detections, classes, ...), with so many places for each detection, and zeros in the rest."""
    rest, none = x.shape[2:], [0] * (x.rank - 2)
    x = b.reshape(b.pad(x, [0] * x.rank, [0, places - x.shape[1], *none]), (1, x.shape[0] * places, *rest))
    return b.pad(x, [0] * x.rank, [0, rows - x.shape[1], *none])

"""Non-maximum suppression, alone and as the last step of an SSD detector. How long it takes depends on the data."""

from __future__ import annotations

import numpy as np

from dualnet.errors import InputError, require
from dualnet.frontends.tflite.attributes import BOOL, NEEDED_FLOAT, NEEDED_INT, Field, flexible
from dualnet.frontends.tflite.registry import Node, lowers
from dualnet.ir.expr import F32, I32
from dualnet.ops.suppression import overlaps, ranked, suppress, upright


@lowers("NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5", mode="host")
@np.errstate(all="ignore")
def non_max_suppression(
    node: Node,
    boxes: np.ndarray,
    scores: np.ndarray,
    most: np.ndarray,
    overlap: np.ndarray,
    least_score: np.ndarray,
    sigma: np.ndarray | None = None,
) -> tuple[np.ndarray, ...]:
    """With a positive sigma, boxes that overlap less than the threshold lose some of their score."""
    sigma = np.zeros((), F32) if sigma is None else sigma
    require(scores.ndim == 1 and boxes.shape == (len(scores), 4), "it needs four corners and one score for each box")
    require(all(x.shape == () for x in (most, overlap, least_score, sigma)), "its thresholds must be scalars")
    require(all(x.dtype == F32 for x in (boxes, scores, sigma)) and most.dtype == I32, "it needs float32 and int32")
    if most < 0 or sigma < 0:
        raise InputError(f"the number of boxes and sigma must be 0 or more, but are {most} and {sigma}")
    node.limits.check_tensor((int(most),), I32)
    boxes, scores = upright(boxes[:, :2], boxes[:, 2:]), scores.copy()

    def survivors(best: int, others: np.ndarray) -> np.ndarray:
        shares = overlaps(boxes[best], boxes[others])
        if sigma > 0:
            scores[others] *= np.exp(-0.5 / sigma * shares * shares)
        left = others[(shares < overlap) & (scores[others] > least_score)]
        return ranked(scores, np.sort(left)) if sigma > 0 else left

    chosen = suppress(ranked(scores, np.flatnonzero(scores > least_score)), int(most), survivors)
    columns = [np.array(chosen, I32), *([scores[chosen]] if node.kind.endswith("5") else [])]
    return *(np.pad(column, (0, int(most) - len(chosen))) for column in columns), np.array(len(chosen), I32)


def _detect(node: Node, boxes: np.ndarray, scores: np.ndarray, most: int) -> list[int]:
    least, limit = np.float32(node["nms_score_threshold"]), np.float32(node["nms_iou_threshold"])
    ranking = ranked(scores, np.flatnonzero(scores >= least))
    return suppress(ranking, most, lambda best, others: others[overlaps(boxes[best], boxes[others]) <= limit])


def _real(node: Node, index: int, array: np.ndarray) -> np.ndarray:
    quantization = node.input_quantizations[index]
    require(not quantization or quantization.scale.size == 1, "its inputs need one scale each")
    return (array.astype(F32) - quantization.zero_point) * quantization.scale if quantization else array.astype(F32)


@lowers(
    "TFLite_Detection_PostProcess",
    flexible(
        **dict.fromkeys(["max_detections", "max_classes_per_detection", "num_classes"], NEEDED_INT),
        **dict.fromkeys(["nms_score_threshold", "nms_iou_threshold"], NEEDED_FLOAT),
        **dict.fromkeys(["y_scale", "x_scale", "h_scale", "w_scale"], NEEDED_FLOAT),
        detections_per_class=Field("i", 100),
        use_regular_nms=BOOL,
    ),
    "host",
)
@np.errstate(all="ignore")
def detection_post_process(
    node: Node, encodings: np.ndarray, predictions: np.ndarray, anchors: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The boxes, classes, scores and number of the detections. Unused rows are zero."""
    most, classes, per_box = node["max_detections"], node["num_classes"], node["max_classes_per_detection"]
    require(min(most, classes, per_box) > 0, "its numbers of detections and classes must be positive")
    require(anchors.shape[1:] == (4,), f"the anchors need 4 columns, but have shape {anchors.shape}")
    alike = encodings.shape[:-1] == predictions.shape[:-1] == (1, len(anchors))
    require(alike and encodings.shape[2] >= 4, "it needs a batch of one, with a box and scores for each anchor")
    require(predictions.shape[2] - classes in (0, 1), f"it needs scores for {classes} classes, and at most one more")
    node.limits.check_tensor((most * per_box, 6), F32)

    shifts = _real(node, 0, encodings)[0, :, :4].astype(np.float64) / [node[f"{part}_scale"] for part in "yxhw"]
    scores, anchors = _real(node, 1, predictions)[0, :, -classes:], _real(node, 2, anchors)
    centres = (shifts[:, :2] * anchors[:, 2:] + anchors[:, :2]).astype(F32)
    halves = (0.5 * np.exp(shifts[:, 2:]) * anchors[:, 2:]).astype(F32)
    boxes = np.hstack([centres - halves, centres + halves])

    if node["use_regular_nms"]:
        per_class = node["detections_per_class"]
        found = [(box, label) for label in range(classes) for box in _detect(node, boxes, scores[:, label], per_class)]
        rows = [[pair] for pair in sorted(found, key=lambda pair: -scores[pair])[:most]]
    else:
        chosen = _detect(node, boxes, scores.max(1), most)
        rows = [[(box, label) for label in np.argsort(-scores[box], kind="stable")[:per_box]] for box in chosen]
    table = np.zeros((1, most * per_box, 6), F32)
    for index, row in enumerate(rows):
        for place, (box, label) in enumerate(row, index * (1 if node["use_regular_nms"] else per_box)):
            table[0, place] = (*boxes[box], label, scores[box, label])
    return table[..., :4].copy(), table[..., 4].copy(), table[..., 5].copy(), np.array([len(rows)], F32)

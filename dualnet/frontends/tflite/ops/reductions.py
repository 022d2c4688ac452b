"""Reductions and normalisations."""

from __future__ import annotations

from dualnet.errors import require
from dualnet.frontends.tflite.attributes import ACTIVATION, BOOL, FLOAT, INT, UNREAD, builtin
from dualnet.frontends.tflite.ops.elementwise import activate
from dualnet.frontends.tflite.registry import Node, integers, lowers
from dualnet.ir.expr import call
from dualnet.ir.graph import Value
from dualnet.ops.builder import Builder, normalize_axis
from dualnet.ops.log_sum_exp import LogSoftmax
from dualnet.ops.lrn import lrn
from dualnet.ops.reduction import ArgReduce, Softmax

_MODES = {
    "MEAN": "mean",
    "REDUCE_ALL": "min",
    "REDUCE_ANY": "max",
    "REDUCE_MAX": "max",
    "REDUCE_MIN": "min",
    "REDUCE_PROD": "prod",
    "SUM": "sum",
}


@lowers(" ".join(_MODES), builtin(27, keep_axes=BOOL))
def reduce(b: Builder, node: Node, x: Value, axes: Value) -> Value:
    return b.reduce(x, _MODES[node.kind], integers(b, axes, "the axes") if x.rank else [], node["keep_axes"])


@lowers("ARG_MAX", builtin(40, output_type=UNREAD), "stored")
@lowers("ARG_MIN", builtin(57, output_type=UNREAD), "stored")
def arg_reduce(b: Builder, node: Node, x: Value, axis: Value) -> Value:
    along = normalize_axis(integers(b, axis, "the axis", 1)[0], x.rank)
    return b.cast(b.squeeze(b.add(ArgReduce(along, node.kind[-3:].lower()), x), along), node.dtype())


@lowers("SOFTMAX", builtin(9, beta=FLOAT))
def softmax(b: Builder, node: Node, x: Value) -> Value:
    return b.add(Softmax(x.rank - 1), x if node["beta"] == 1 else b.map("mul", x, node["beta"]))


@lowers("LOG_SOFTMAX")
def log_softmax(b: Builder, node: Node, x: Value) -> Value:
    return b.add(LogSoftmax(x.rank - 1), x)


@lowers("L2_NORMALIZATION", builtin(12, activation=ACTIVATION))
def l2_normalization(b: Builder, node: Node, x: Value) -> Value:
    squares = b.reduce(b.map("mul", x, x), "sum", [-1])
    return activate(b, node, b.map(lambda v, total: v / call("max", call("sqrt", total), 1e-6), x, squares))


@lowers("LOCAL_RESPONSE_NORMALIZATION", builtin(13, radius=INT, bias=FLOAT, alpha=FLOAT, beta=FLOAT))
def local_response_normalization(b: Builder, node: Node, x: Value) -> Value:
    """Alpha multiplies the sum of the squares, not their mean."""
    require(x.rank == 4 and node["radius"] >= 0, "it needs an image, and a radius of 0 or more")
    size = 2 * min(node["radius"], x.shape[3]) + 1
    return lrn(b, x, (3,), size, node["bias"], node["alpha"] * size, node["beta"])

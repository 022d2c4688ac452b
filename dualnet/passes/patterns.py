"""Recognises normalisation, softmax and attention in the forms in which exporters spell them out."""

from __future__ import annotations

import math

from dualnet.ir.expr import call, trace
from dualnet.ir.graph import Node, Value
from dualnet.ops.elementwise import Map
from dualnet.ops.log_sum_exp import log_sum_exp
from dualnet.ops.matmul import Attention, MatMul
from dualnet.ops.movement import Reshape
from dualnet.ops.reduction import Normalize, Reduce, Softmax
from dualnet.passes.rewrite import Rewriter, number, operands, with_constant, with_factor


def _reduction(value: Value, mode: str) -> tuple[Value, int] | None:
    """`(x, axis)` if the value is that reduction of `x`. A sum that is divided by its length is a mean."""
    if value.node and isinstance(op := value.op, Reduce) and op.mode == mode:
        return value.node.inputs[0], op.axis
    for name in ("div", "mul") if mode == "mean" else ():
        if (
            (pair := with_constant(value, name))
            and (found := _reduction(pair[0], "sum"))
            and pair[0].shape == value.shape
        ):
            length = found[0].shape[found[1]]
            if math.isclose(number(pair[1]) or 0, length if name == "div" else 1 / length, rel_tol=2e-7):
                return found
    return None


def _without(value: Value, mode: str, axis: int) -> Value | None:
    """`x`, if the value is `x` less its own mean or max along the axis."""
    pair = operands(value, "sub")
    return pair[0] if pair and _reduction(pair[1], mode) == (pair[0], axis) else None


def _quotient(value: Value) -> tuple[Value, Value] | None:
    """`(a, b)` if the value is `a / b` or `a * (1 / b)`."""
    if pair := operands(value, "div"):
        return pair[0], pair[1]
    factors = operands(value, "mul") or ()
    for factor, other in zip(factors, factors[::-1], strict=True):
        if (inverse := operands(other, "div")) and number(inverse[0]) == 1 and other.shape == inverse[1].shape:
            return factor, inverse[1]
    return None


def find_normalize(b: Rewriter, node: Node) -> Value | None:
    """`d / sqrt(mean(d * d) + epsilon)`, where `d` may be `x - mean(x)`."""
    if not (quotient := _quotient(node.output)) or not (root := operands(quotient[1], "sqrt")):
        return None
    deviation, shifted = quotient[0], with_constant(root[0], "add")
    if not shifted or (epsilon := number(shifted[1])) is None or not (mean := _reduction(shifted[0], "mean")):
        return None
    if operands(mean[0], "mul") != (deviation, deviation) or deviation.shape != node.output.shape:
        return None
    x = _without(deviation, "mean", mean[1])
    return b.add(Normalize(mean[1], epsilon, centred=x is not None), x or deviation)


def find_softmax(b: Rewriter, node: Node) -> Value | None:
    """`e / sum(e)`, where `e` is `exp(x - max(x))`."""
    if not (quotient := _quotient(node.output)) or not (total := _reduction(quotient[1], "sum")):
        return None
    exponent = operands(quotient[0], "exp")
    x = exponent and total[0] is quotient[0] and _without(exponent[0], "max", total[1])
    return b.add(Softmax(total[1]), x) if x and x.shape == node.output.shape else None


def find_log_sum_exp(b: Rewriter, node: Node) -> Value | None:
    """`log(sum(exp(x - max(x))))`, as in a log-softmax."""
    if not (argument := operands(node.output, "log")) or not (total := _reduction(argument[0], "sum")):
        return None
    exponent = operands(total[0], "exp")
    return log_sum_exp(b, exponent[0], [total[1]]) if exponent and _without(exponent[0], "max", total[1]) else None


def _unscaled(b: Rewriter, value: Value) -> tuple[Value, float]:
    return (b.uses[value] == 1 and with_factor(value)) or (value, 1.0)


def _without_nan_guard(value: Value) -> Value | None:
    """`w`, if the value is `where(isnan(w), 0, w)`, as PyTorch exports it."""
    choice = operands(value, "where")
    if not choice or number(choice[1]) != 0 or not (test := choice[0].node) or not isinstance(test.op, Map):
        return None
    weights = choice[2]
    is_nan = operands(choice[0], "ne") == (weights, weights) or (
        test.inputs == (weights,) and test.op.expr == trace(lambda w: call("ne", w, w), [weights.dtype])
    )
    return weights if is_nan else None


def _regrouped(b: Rewriter, value: Value) -> Value:
    """Look through a reshape that only splits or merges batch and heads."""
    while value.node and isinstance(value.op, Reshape) and b.uses[value] == 1:
        if value.node.inputs[0].shape[-2:] != value.shape[-2:]:
            break
        value = value.node.inputs[0]
    return value


def find_attention(b: Rewriter, node: Node) -> Value | None:
    """`softmax(q @ k * scale + mask) @ v`."""
    if not isinstance(node.op, MatMul) or node.output.dtype.kind != "f" or b.uses[node.inputs[0]] != 1:
        return None
    weights, values = _regrouped(b, node.inputs[0]), node.inputs[1]
    unguarded = _without_nan_guard(weights)
    weights = unguarded or weights
    if not weights.node or weights.op != Softmax(weights.rank - 1) or weights.rank > 4:
        return None
    if b.uses[weights] > (3 if unguarded else 1):  # the guard reads it up to three times
        return None
    logits = weights.node.inputs[0]
    addends = operands(logits, "add") if b.uses[logits] == 1 else None
    for scaled, *mask in (addends, addends[::-1]) if addends else ((logits,),):
        scores, scale = _unscaled(b, _regrouped(b, scaled))
        scores = _regrouped(b, scores)
        if scaled.shape != logits.shape or not scores.node or scores.op != MatMul() or b.uses[scores] != 1:
            continue
        queries, keys = scores.node.inputs
        if queries.shape[:-2] != keys.shape[:-2] or values.shape[:-2] != node.inputs[0].shape[:-2]:
            continue
        heads = (1, 1, *logits.shape)[-4:-2]
        (queries, query_scale), (keys, key_scale) = _unscaled(b, queries), _unscaled(b, keys)
        tensors = [b.reshape(x, (*heads, *x.shape[-2:])) for x in (queries, keys, values)]
        op = Attention(scale * query_scale * key_scale, zero_masked_rows=unguarded is not None)
        return b.reshape(b.add(op, *tensors, *mask), node.output.shape)
    return None

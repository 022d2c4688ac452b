"""RNN and LSTM layers over whole sequences, unrolled. Their last state follows their results, if it is wanted."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from dualnet.errors import require
from dualnet.frontends.ops.lstm import lstm_cell
from dualnet.frontends.tflite.attributes import ACTIVATION, BOOL, FLOAT, UNREAD, Field, builtin
from dualnet.frontends.tflite.ops.elementwise import activate, activation_of
from dualnet.frontends.tflite.registry import Node, lowers, require_rank
from dualnet.ir.expr import call
from dualnet.ir.graph import Value
from dualnet.ops.activations import clamp
from dualnet.ops.builder import Builder
from dualnet.ops.reduction import Normalize

Operands = Sequence[Any]
"""Values, or None for those that are left out."""
Layer = Callable[[Builder, Node, Value, Operands, range], tuple[dict[int, Value], Operands]]
"""From a time-major sequence, its parameters and the order of the steps, each step's output and the last state."""

CLIPS = {"activation": ACTIVATION, "cell_clip": FLOAT, "projection_clip": FLOAT}
_NODES_A_STEP = 32


def real_operands(b: Builder, node: Node, inputs: Operands, counts: tuple[int, ...]) -> list[Any]:
    """The inputs as real numbers. A state that was not fed is zero, so it is left out, which suits any batch."""
    require(len(inputs) in counts, f"it takes {counts[-1]} inputs, but has {len(inputs)}")
    real = [
        node.real(b, index, x) if tensor and not (tensor.is_variable and x.constant) else None
        for index, (x, tensor) in enumerate(zip(inputs, node.operator.inputs, strict=True))
    ]
    return real + [None] * (counts[-1] - len(inputs))


def linear(b: Builder, x: Value, weights: Value | None, bias: Value | None = None) -> Value:
    require(weights is not None and weights.rank == 2, "a matrix of weights is missing")
    assert weights is not None
    product = b.matmul(x, b.transpose(weights, (1, 0)))
    return product if bias is None else b.map("add", product, bias)


def _as_rows(b: Builder, state: Value | None, sequence: Value) -> Any:
    """A row for each of the batch. Some converters declare a state as a flat list."""
    return state and b.reshape(state, (sequence.shape[1], -1))


def _step_of(b: Builder, sequence: Value, step: int) -> Value:
    return b.squeeze(b.narrow(sequence, 0, step, 1), 0)


def rnn_steps(b: Builder, node: Node, x: Value, operands: Operands, steps: range) -> tuple[dict[int, Value], Operands]:
    weights, recurrent, bias, hidden = operands
    hidden = _as_rows(b, hidden, x)
    driven, outputs = linear(b, x, weights, bias), {}
    for step in steps:
        total = _step_of(b, driven, step)
        total = total if hidden is None else b.map("add", linear(b, hidden, recurrent), total)
        hidden = outputs[step] = activate(b, node, total)
    return outputs, [hidden]


def lstm_steps(b: Builder, node: Node, x: Value, operands: Operands, steps: range) -> tuple[dict[int, Value], Operands]:
    """The gates come in the order input, forget, cell, output. With no input gate, that is one less the forget gate."""
    weights, recurrent, biases, gains = operands[0:4], operands[4:8], operands[11:15], operands[19:23]
    peepholes, (projection, projection_bias, hidden, cell) = [*operands[8:10], None, operands[10]], operands[15:19]
    hidden, cell = _as_rows(b, hidden, x), _as_rows(b, cell, x)
    gates = range(1, 4) if weights[0] is None else range(4)
    require(all(group[i] for group in (weights, recurrent, biases) for i in gates), "a gate lacks weights or a bias")
    require(len({biases[i].shape for i in gates}) == biases[1].rank == 1, "the gates' biases differ in shape")
    units, normalized, diagonal = biases[1].size, any(gains), node.options.get("diagonal")
    require(not normalized or all(gains[i] for i in gates), "a gate lacks the gain of its layer norm")
    all_weights, all_recurrent, all_biases = (
        b.concat([group[i] for i in gates], 0) for group in (weights, recurrent, biases)
    )
    driven = linear(b, x, all_weights, None if normalized else all_biases)
    require(driven.shape[-1] == all_biases.size, "the gates' weights and biases differ in size")
    activations = partial(call, "logistic"), activation_of(node), activation_of(node)
    bound = node["projection_clip"]

    def normalize(index: int, total: Value) -> Value:
        if not normalized:
            return total
        return b.map("add", b.map("mul", b.add(Normalize(1, 1e-8), total), gains[index]), biases[index])

    outputs = {}
    for step in steps:
        totals = _step_of(b, driven, step)
        if hidden is not None and diagonal:
            totals = b.map("add", b.map("mul", b.concat([hidden] * len(gates), -1), all_recurrent), totals)
        elif hidden is not None:
            totals = b.map("add", linear(b, hidden, all_recurrent), totals)
        require_rank(totals, 2, "the state")
        sums = [b.narrow(totals, 1, gates.index(i) * units, units) if i in gates else None for i in range(4)]
        hidden, cell = lstm_cell(b, sums, cell, activations, peepholes, node["cell_clip"], normalize)
        if projection:
            hidden = linear(b, hidden, projection, projection_bias)
            hidden = b.map(clamp, hidden, -bound, bound) if bound > 0 else hidden
        outputs[step] = hidden
    return outputs, [hidden, cell]


def _over_time(b: Builder, node: Node, layer: Layer, x: Value | None, *directions: Operands) -> Any:
    """The second direction, if there is one, runs backwards."""
    require(x is not None and x.rank == 3, "it needs a sequence of three axes")
    assert x is not None
    order = (0, 1, 2) if node["time_major"] else (1, 0, 2)
    x = b.transpose(x, order)
    steps = range(x.shape[0])
    b.limits.check("nodes", len(steps) * _NODES_A_STEP, "the number of nodes in the unrolled layer")
    results: list[Value] = []
    states: list[Value] = []
    for operands, way in zip(directions, (steps, steps[::-1]), strict=False):
        outputs, last = layer(b, node, x, operands, way)
        states += last
        results.append(b.concat([b.unsqueeze(outputs[step], order[0]) for step in steps], order[0]))
    results = [b.concat(results, 2)] if node.options.get("merge_outputs") else results
    return (*results, *states) if len(node.operator.outputs) > len(results) else tuple(results)


def _auxiliary_input(position: int) -> Callable[[Node], Iterator[str]]:
    def objections(node: Node) -> Iterator[str]:
        if any(tensor and all(tensor.shape) for tensor in node.operator.inputs[position:]):
            yield "with an auxiliary input"

    return objections


@lowers(
    "UNIDIRECTIONAL_SEQUENCE_RNN",
    builtin(31, time_major=BOOL, activation=ACTIVATION, asymmetric_inputs=UNREAD),
    "stored",
    gaps=True,
)
def rnn(b: Builder, node: Node, *inputs: Value | None) -> Any:
    x, *operands = real_operands(b, node, inputs, (5,))
    return _over_time(b, node, rnn_steps, x, operands)


@lowers(
    "BIDIRECTIONAL_SEQUENCE_RNN",
    builtin(70, time_major=BOOL, activation=ACTIVATION, merge_outputs=BOOL, asymmetric_inputs=UNREAD),
    "stored",
    gaps=True,
    objections=_auxiliary_input(9),
)
def bidirectional_rnn(b: Builder, node: Node, *inputs: Value | None) -> Any:
    x, *operands = real_operands(b, node, inputs, (12,))
    return _over_time(b, node, rnn_steps, x, operands[:4], operands[4:8])


@lowers(
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    builtin(71, **CLIPS, time_major=BOOL, asymmetric_inputs=UNREAD, diagonal=BOOL),
    "stored",
    gaps=True,
)
def lstm(b: Builder, node: Node, *inputs: Value | None) -> Any:
    x, *operands = real_operands(b, node, inputs, (20, 24))
    return _over_time(b, node, lstm_steps, x, operands)


@lowers(
    "BIDIRECTIONAL_SEQUENCE_LSTM",
    builtin(69, **CLIPS, merge_outputs=BOOL, time_major=Field("?", True), asymmetric_inputs=UNREAD),
    "stored",
    gaps=True,
    objections=_auxiliary_input(39),
)
def bidirectional_lstm(b: Builder, node: Node, *inputs: Value | None) -> Any:
    x, *operands = real_operands(b, node, inputs, (48,))
    forward, backward = operands[:17] + operands[34:36], operands[17:34] + operands[36:38]
    return _over_time(b, node, lstm_steps, x, forward + [None] * 4, backward + [None] * 4)

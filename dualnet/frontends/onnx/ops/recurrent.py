"""RNN, GRU and LSTM, unrolled into matrix products and elementwise steps.

A long sequence runs as a loop over one plan of `_CHUNK` steps, so that planning does not grow with its length.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple

import numpy as np

from dualnet.errors import InputError, require
from dualnet.frontends.onnx.bodies import Call
from dualnet.frontends.onnx.ops.common import move_axis, require_rank
from dualnet.frontends.onnx.ops.indexing import checked_lengths
from dualnet.frontends.onnx.registry import Floats, op
from dualnet.frontends.ops.lstm import lstm_cell
from dualnet.ir.expr import Term, call
from dualnet.ir.graph import Value
from dualnet.ir.program import Control, Inline, Lower, Program, Statement, fetch
from dualnet.ops import activations as functions
from dualnet.ops.builder import Builder

_CHUNK = 32
_ACTIVATIONS: dict[str, tuple[Callable[..., Term], Floats]] = {  # with the defaults of the parameters that it takes
    "relu": (functions.relu, ()),
    "tanh": (partial(call, "tanh"), ()),
    "sigmoid": (partial(call, "logistic"), ()),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "leakyrelu": (functions.leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, alpha: call("where", x > alpha, x, 0), (1.0,)),
    "scaledtanh": (lambda x, alpha, beta: call("tanh", x * beta) * alpha, (1.0, 1.0)),
    "hardsigmoid": (functions.hard_sigmoid, (0.2, 0.5)),
    "elu": (functions.elu, (1.0,)),
    "softsign": (functions.softsign, ()),
    "softplus": (functions.softplus, ()),
}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_DEFAULT_ACTIVATIONS = {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}

Direction = Literal["forward", "reverse", "bidirectional"]
Activation = Literal[
    "Relu", "Tanh", "Sigmoid", "Affine", "LeakyRelu", "ThresholdedRelu", "ScaledTanh", "HardSigmoid", "Elu",
    "Softsign", "Softplus",
]  # fmt: skip


class _Inputs(NamedTuple):
    x: Any
    weights: Any
    recurrent_weights: Any
    bias: Any = None
    lengths: Any = None
    hidden: Any = None
    cell: Any = None
    peepholes: Any = None


@dataclass(frozen=True)
class _Pass:
    """One direction of a layer. Its data is (steps, batch, features), and its states are (batch, hidden)."""

    kind: str
    node: str
    index: int
    backward: bool
    activations: tuple[tuple[str, Floats], ...]
    clip: float | None
    variant: bool
    """A GRU's `linear_before_reset`, or an LSTM's `input_forget`."""

    def activate(self, number: int, x: Term, clipped: bool = True) -> Term:
        name, parameters = self.activations[number]
        x = functions.clamp(x, -self.clip, self.clip) if clipped and self.clip is not None else x
        return _ACTIVATIONS[name][0](x, *parameters)

    def unroll(self, b: Builder, *inputs: Value | None) -> tuple[Value, Value, Value]:
        """The outputs of all steps, and the last hidden and cell states. Beyond its length, a sequence rests."""
        given = _Inputs(*inputs)
        weights, recurrent, bias, peepholes = (
            v and b.squeeze(b.narrow(v, 0, self.index, 1), 0)
            for v in (given.weights, given.recurrent_weights, given.bias, given.peepholes)
        )
        (steps, batch, _), size = given.x.shape, recurrent.shape[1]
        inflow, recurrent = b.matmul(given.x, b.transpose(weights, (1, 0))), b.transpose(recurrent, (1, 0))
        bias, late_bias = _split(b, bias, 2) if bias else (None, None)
        if bias and late_bias and not (self.kind == "GRU" and self.variant):
            bias, late_bias = b.map("add", bias, late_bias), None
        inflow = b.map("add", inflow, bias) if bias else inflow
        zeros = b.broadcast(b.constant(0, given.x.dtype), (batch, size))
        hidden, cell, outputs = given.hidden or zeros, given.cell or zeros, []
        for time in range(steps)[:: -1 if self.backward else 1]:
            current, new_cell = b.squeeze(b.narrow(inflow, 0, time, 1), 0), cell
            if self.kind == "GRU":
                output = self._gru_step(b, current, hidden, recurrent, late_bias)
            elif self.kind == "LSTM":
                output, new_cell = self._lstm_step(
                    b, b.map("add", b.matmul(hidden, recurrent), current), cell, peepholes
                )
            else:
                output = b.map(partial(self.activate, 0), b.map("add", b.matmul(hidden, recurrent), current))
            if given.lengths:
                active = b.unsqueeze(b.map("lt", time, given.lengths), 1)
                hidden, cell = b.map("where", active, output, hidden), b.map("where", active, new_cell, cell)
                output = b.map("where", active, output, 0)
            else:
                hidden, cell = output, new_cell
            outputs.append(b.unsqueeze(output, 0))
        nothing = b.broadcast(zeros, (0, batch, size))
        return b.concat([nothing, *outputs[:: -1 if self.backward else 1]], 0), hidden, cell

    def _gru_step(self, b: Builder, inflow: Value, hidden: Value, recurrent: Value, late_bias: Value | None) -> Value:
        size = hidden.shape[1]
        echo = b.matmul(hidden, recurrent if self.variant else b.narrow(recurrent, 1, 0, 2 * size))
        echoes = _split(b, b.map("add", echo, late_bias) if late_bias else echo, 3 if self.variant else 2)
        update, reset, new = _split(b, inflow, 3)
        gated = b.map(
            lambda x, h, v: self.activate(0, x + h) * v, reset, echoes[1], echoes[2] if self.variant else hidden
        )
        gated = gated if self.variant else b.matmul(gated, b.narrow(recurrent, 1, 2 * size, size))

        def blend(x_update: Term, h_update: Term, x_new: Term, h_new: Term, old: Term) -> Term:
            share = self.activate(0, x_update + h_update)
            return (1 - share) * self.activate(1, x_new + h_new) + share * old

        return b.map(blend, update, echoes[0], new, gated, hidden)

    def _lstm_step(self, b: Builder, gates: Value, cell: Value, peepholes: Value | None) -> tuple[Value, Value]:
        entry, way_out, forget, new = _split(b, gates, 4)
        to_entry, to_way_out, to_forget = _split(b, peepholes, 3) if peepholes else [None] * 3
        activations = [partial(self.activate, number, clipped=number < 2) for number in range(3)]
        ordered = entry, None if self.variant else forget, new, way_out
        return lstm_cell(b, ordered, cell, activations, (to_entry, to_forget, None, to_way_out))


def _split(b: Builder, x: Value, count: int) -> list[Value]:
    size = x.shape[-1] // count
    return [b.narrow(x, -1, index * size, size) for index in range(count)]


def _in_one_plan(passes: list[_Pass], layout: int, b: Builder, *inputs: Value | None) -> tuple[Value, ...]:
    given = _Inputs(*inputs)
    x, results = move_axis(b, given.x, layout, 0), []
    lengths = given.lengths and checked_lengths(b, given.lengths, x.shape[1], x.shape[0])
    for one in passes:
        hidden, cell = (v and b.squeeze(b.narrow(v, layout, one.index, 1), layout) for v in (given.hidden, given.cell))
        y, *states = one.unroll(b, *given._replace(x=x, lengths=lengths, hidden=hidden, cell=cell))
        if lengths:  # an empty sequence ends in zeros, not in its initial state
            states = [b.map("where", b.unsqueeze(b.map("lt", 0, lengths), 1), state, 0) for state in states]
        results.append([b.unsqueeze(y, 1), *(b.unsqueeze(state, layout) for state in states)])
    ys, *last = zip(*results, strict=True)
    return move_axis(b, b.concat(ys, 1), 2, 0 if layout else 2), *(b.concat(states, layout) for states in last)


@lru_cache(256)
def _chunk_program(one: _Pass) -> Program:
    results = ("y", "last hidden", "last cell")
    return Program(
        [Statement(one.node, one.kind, _Inputs._fields, results, Lower(one.unroll))], results, {}, inner=True
    )


def _in_chunks(passes: list[_Pass], layout: int, run: Call, *inputs: Any) -> tuple[np.ndarray, ...]:
    given = _Inputs(*inputs)
    x, lengths, results = np.moveaxis(fetch(given.x), layout, 0), fetch(given.lengths), []
    if lengths is not None and ((lengths < 0) | (lengths > len(x))).any():
        raise InputError(f"a sequence's length is outside the range 0 to {len(x)}")
    for one in passes:
        states: list[Any] = [
            None if v is None else fetch(v).take(one.index, layout) for v in (given.hidden, given.cell)
        ]
        parts = {}
        for start in range(0, len(x), _CHUNK)[:: -1 if one.backward else 1]:
            left = None if lengths is None else lengths - start
            chunk = given._replace(x=x[start : start + _CHUNK], lengths=left, hidden=states[0], cell=states[1])
            parts[start], *states = fetch(run(_chunk_program(one), chunk._asdict()))
        if lengths is not None:
            states = [np.where(lengths[:, None] > 0, state, 0) for state in states]
        results.append([np.concatenate([parts[start] for start in sorted(parts)]), *states])
    ys, *last = zip(*results, strict=True)
    return np.moveaxis(np.stack(ys, 1), 2, 0 if layout else 2), *(np.stack(states, layout) for states in last)


def _check_shapes(given: _Inputs, gates: int, directions: int, hidden_size: int | None, layout: int) -> None:
    require_rank(given.x, 3, 3)
    require_rank(given.recurrent_weights, 3, 3)
    batch, size = given.x.shape[1 - layout], given.recurrent_weights.shape[2] if hidden_size is None else hidden_size
    state = (batch, directions, size) if layout else (directions, batch, size)
    rows, bias, peepholes = ((directions, count * size) for count in (gates, 2 * gates, 3))
    shapes = (given.x.shape, (*rows, given.x.shape[2]), (*rows, size), bias, (batch,), state, state, peepholes)
    for name, value, shape in zip(_Inputs._fields, given, shapes, strict=True):
        require(value is None or value.shape == shape, f"its input {name!r} needs shape {list(shape)}, but is {value}")


def _with_parameters(names: tuple[str, ...], alphas: Floats, betas: Floats) -> Iterator[tuple[str, Floats]]:
    """Each activation takes the next alpha and the next beta, if it has a use for them."""
    supplies = iter(alphas), iter(betas)
    for name in map(str.lower, names):
        yield name, tuple(map(next, supplies, _ACTIVATIONS[name][1]))


def _layer(
    kind: str,
    given: _Inputs,
    variant: bool = False,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: tuple[Activation, ...] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
    node: str,
) -> Lower | Control:
    backward = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    _check_shapes(given, _GATES[kind], len(backward), hidden_size, layout)
    each = len(_DEFAULT_ACTIVATIONS[kind])
    chosen = tuple(_with_parameters(activations or _DEFAULT_ACTIVATIONS[kind] * 2, activation_alpha, activation_beta))
    require(len(chosen) in (each * len(backward), each * 2), f"it needs {each} activations for each direction")
    passes = [_Pass(kind, node, i, back, chosen[i * each :][:each], clip, variant) for i, back in enumerate(backward)]
    if given.x.shape[layout] > _CHUNK:
        return Control(partial(_in_chunks, passes, layout))
    return Lower(partial(_in_one_plan, passes, layout))


def _inputs(most: int, inputs: tuple[Value | None, ...]) -> _Inputs:
    require(3 <= len(inputs) <= most and all(inputs[:3]), f"it needs X, W and R, and at most {most} inputs in all")
    return _Inputs(*inputs)


@op("RNN", since=7, action=Inline, forwards_to=[_layer])
def rnn(b: Builder, *inputs: Value | None, **attributes: Any) -> Lower | Control:
    return _layer("RNN", _inputs(6, inputs), **attributes)


@op("GRU", since=7, action=Inline, forwards_to=[_layer])
def gru(b: Builder, *inputs: Value | None, linear_before_reset: bool = False, **attributes: Any) -> Lower | Control:
    return _layer("GRU", _inputs(6, inputs), linear_before_reset, **attributes)


@op("LSTM", since=7, action=Inline, forwards_to=[_layer])
def lstm(b: Builder, *inputs: Value | None, input_forget: bool = False, **attributes: Any) -> Lower | Control:
    return _layer("LSTM", _inputs(8, inputs), input_forget, **attributes)

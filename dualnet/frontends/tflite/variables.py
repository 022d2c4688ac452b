"""Turns a streaming model's variables into inputs and outputs, so that a network holds no state between runs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from dualnet.errors import require
from dualnet.frontends.tflite.attributes import INT, TEXT, builtin
from dualnet.frontends.tflite.model import Model, Operator, Signature, Subgraph, Tensor, pick

NEXT = ":next"
"""Ends the name of the output that holds a variable's value for the next run."""
_HANDLE = builtin(111, container=TEXT, name=TEXT)
_CALL_ONCE = builtin(103, body=INT)


class State(NamedTuple):
    """An input that carries a variable."""

    first: Tensor | None
    """Its value before anything assigns it, if that is a constant of the model."""
    is_recurrent: bool = False
    """It belongs to a recurrent layer, and starts at zero."""


def with_explicit_state(model: Model, entry: Signature) -> tuple[Signature, dict[str, State]]:
    """The entry with ports for the variables that pass from one run to another, of this signature or any other.

    A read of a variable that nothing gives a value stays as it is, to be refused.
    """
    others = {signature.subgraph for signature in model.signatures.values()} - {entry.subgraph}
    elsewhere = {(operator.kind, name) for graph in others for operator, name in _accesses(graph) if name}
    first: dict[str, Tensor] = {}
    latest: dict[str, Tensor] = {}
    incoming: dict[str, Tensor] = {}
    recurrent: dict[Tensor, str] = {}
    operators = []
    for operator, variable in _accesses(entry.subgraph):
        if operator.kind == "CALL_ONCE" and not operator.is_custom:
            body = pick(model.subgraphs, _CALL_ONCE(operator)[0]["body"], "subgraph")
            first |= {name: value for name, value in _assignments(body) if value.is_constant}
        elif variable and operator.kind == "ASSIGN_VARIABLE":
            latest[variable] = _assigned(operator)
        elif variable in latest:
            operator = replace(operator, inputs=(latest[variable],))
        elif variable in first or (operator.outputs and ("ASSIGN_VARIABLE", variable) in elsewhere):
            like = first.get(variable) or operator.outputs[0]
            operator = replace(operator, inputs=(incoming.setdefault(variable, replace(like, name=variable)),))
        elif operator.kind.endswith(("RNN", "LSTM", "SVDF")) and not operator.is_custom:
            operator = _passing_state_on(operator, recurrent, latest)
        operators.append(operator)
    incoming = {name: x for name, x in incoming.items() if name in latest or ("ASSIGN_VARIABLE", name) in elsewhere}
    state = {name: State(first.get(name)) for name in incoming} | dict.fromkeys(recurrent.values(), State(None, True))
    outgoing = {name + NEXT: x for name, x in latest.items() if name in state or ("READ_VARIABLE", name) in elsewhere}
    clashes = state.keys() & entry.inputs.keys() or outgoing.keys() & entry.outputs.keys()
    require(not clashes, "a variable has the name of an input or an output")
    inputs = entry.inputs | incoming | {name: tensor for tensor, name in recurrent.items()}
    return Signature(replace(entry.subgraph, operators=operators), inputs, entry.outputs | outgoing), state


def _passing_state_on(layer: Operator, names: dict[Tensor, str], latest: dict[str, Tensor]) -> Operator:
    """The layer with a further output for each variable that it changes in place."""
    inputs, outputs = list(layer.inputs), list(layer.outputs)
    for position, tensor in enumerate(layer.inputs):
        if tensor is not None and tensor.is_variable:
            if tensor not in names:
                is_free = tensor.name and tensor.name not in latest
                names[tensor] = tensor.name if is_free else f"{tensor.name or 'state'}#{len(names)}"
            inputs[position] = latest.get(name := names[tensor], tensor)
            latest[name] = replace(tensor, name=name + NEXT, is_variable=False, data=tensor.data[:0])
            outputs.append(latest[name])
    return replace(layer, inputs=tuple(inputs), outputs=tuple(outputs))


def _accesses(graph: Subgraph) -> Iterator[tuple[Operator, str]]:
    """Each operator, with the name of the variable that it reads or assigns, if it does."""
    handles: dict[Tensor | None, str] = {}
    for operator in graph.operators:
        kind = "" if operator.is_custom else operator.kind
        if kind == "VAR_HANDLE":
            options = _HANDLE(operator)[0]
            handles |= dict.fromkeys(operator.outputs, "/".join(filter(None, options.values())) or "variable")
        accesses = kind in ("READ_VARIABLE", "ASSIGN_VARIABLE") and operator.inputs
        yield operator, handles.get(operator.inputs[0], "") if accesses else ""


def _assignments(graph: Subgraph) -> Iterator[tuple[str, Tensor]]:
    for operator, variable in _accesses(graph):
        if variable and operator.kind == "ASSIGN_VARIABLE":
            yield variable, _assigned(operator)


def _assigned(operator: Operator) -> Tensor:
    value = operator.inputs[-1]
    require(len(operator.inputs) == 2 and value, "ASSIGN_VARIABLE needs a variable and a value")
    assert value is not None
    return value

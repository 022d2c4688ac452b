"""Turns a streaming model's variables into inputs and outputs, so that a network holds no state between runs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from dualnet.errors import require
from dualnet.frontends.tflite.attributes import INT, TEXT, builtin
from dualnet.frontends.tflite.model import Model, Operator, Signature, Subgraph, Tensor, pick

NEXT = ":next"
"""Ends the name of the output that holds a variable's value for the next run."""
_HANDLE = builtin(111, container=TEXT, name=TEXT)
_CALL_ONCE = builtin(103, body=INT)


def with_explicit_state(model: Model, entry: Signature) -> tuple[Signature, dict[str, Tensor]]:
    """The entry with an output for each variable that it reads and changes, and those variables' first values.

    A read whose variable has no constant first value stays as it is, to be refused.
    """
    first: dict[str, Tensor] = {}
    latest: dict[str, Tensor] = {}
    state: dict[str, Tensor] = {}
    operators = []
    for operator, variable in _accesses(entry.subgraph):
        if operator.kind == "CALL_ONCE" and not operator.is_custom:
            body = pick(model.subgraphs, _CALL_ONCE(operator)[0]["body"], "subgraph")
            first |= {name: value for name, value in _assignments(body) if value.is_constant}
        elif variable and operator.kind == "ASSIGN_VARIABLE":
            latest[variable] = _assigned(operator)
        elif variable in latest:
            operator = replace(operator, inputs=(latest[variable],))
        elif variable in first:
            operator = replace(operator, inputs=(state.setdefault(variable, replace(first[variable], name=variable)),))
        operators.append(operator)
    state = {name: tensor for name, tensor in state.items() if name in latest}
    outputs = entry.outputs | {name + NEXT: latest[name] for name in state}
    clashes = state.keys() & entry.inputs.keys() or len(outputs) != len(entry.outputs) + len(state)
    require(not clashes, "a variable has the name of an input or an output")
    return Signature(replace(entry.subgraph, operators=operators), entry.inputs | state, outputs), state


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

"""Graphs as Graphviz files."""

from __future__ import annotations

import os
from pathlib import Path

from dualnet.errors import InputError
from dualnet.ir.graph import Graph, Value
from dualnet.support.text import printable


def _label(*lines: str) -> str:
    """Names come from the model, so nothing in them may end the string or start an escape."""
    plain = (printable(line) for line in lines if line)
    return '"' + "\\n".join(line.replace("\\", "\\\\").replace('"', '\\"') for line in plain) + '"'


def graphviz(graph: Graph) -> str:
    lines = ["digraph dualnet {", "  node [shape=box];"]
    origins: dict[Value, str] = {}

    def link(value: Value, target: str) -> None:
        if value not in origins:
            origins[value] = f"constant{len(origins)}"
            lines.append(f"  {origins[value]} [shape=note, label={_label('constant', value.name)}];")
        lines.append(f"  {origins[value]} -> {target} [label={_label(repr(value))}];")

    for index, value in enumerate(graph.inputs):
        origins[value] = f"input{index}"
        lines.append(f"  input{index} [shape=ellipse, label={_label('input', value.name)}];")
    for index, node in enumerate(graph.nodes):
        lines.append(f"  node{index} [label={_label(node.op.label, *node.sources)}];")
        for value in node.inputs:
            link(value, f"node{index}")
        origins.update(dict.fromkeys(node.outputs, f"node{index}"))
    for index, value in enumerate(graph.outputs):
        lines.append(f"  output{index} [shape=ellipse, label={_label('output', value.name)}];")
        link(value, f"output{index}")
    return "\n".join([*lines, "}", ""])


def dump(graph: Graph, folder: str | os.PathLike[str], name: str) -> None:
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, f"{name}.dot").write_text(graphviz(graph), encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write graph dumps to {os.fspath(folder)!r}: {error}") from error

"""`dualnet inspect`."""

from __future__ import annotations

import argparse

from dualnet.errors import UnsupportedError, describe_shape
from dualnet.frontends import open_model, read_model, summarize
from dualnet.frontends.summary import Declared, Weight
from dualnet.options import Options
from dualnet.support.text import printable, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="an ONNX or TFLite file")
    parser.add_argument("--signature", help="which of a TFLite file's signatures to show")


def run(arguments: argparse.Namespace) -> int:
    source, options = open_model(arguments.model), Options(signature=arguments.signature)
    summary = summarize(source, options)
    ops = sorted(summary.ops.items(), key=lambda entry: (-entry[1], entry[0]))
    sections = [
        "\n".join(printable(f"{name}: {fact}") for name, fact in summary.facts.items() if fact),
        _ports("input", summary.inputs),
        _ports("output", summary.outputs),
        table(["op", "count"], [[name, f"{count:,}"] for name, count in ops]),
        _weights(summary.weights),
    ]
    print(*sections, "", sep="\n\n", end="")
    try:
        program = read_model(source, options)
    except UnsupportedError as error:
        print("\n".join(map(printable, str(error).split("\n"))))
        return 1
    if state := [repr(name) for name, port in program.inputs.items() if port.first_value is not None]:
        print(f"its state passes through the further inputs {', '.join(state)}")
    print("every op, attribute and type is supported")
    return 0


def _ports(heading: str, ports: list[Declared]) -> str:
    rows = [[port.name, port.type, "any" if port.shape is None else describe_shape(port.shape)] for port in ports]
    return table([heading, "type", "shape"], rows)


def _weights(weights: list[Weight]) -> str:
    groups = {kind: [x for x in weights if x.type == kind] for kind in sorted({x.type for x in weights})}
    rows = [
        [kind, *(f"{number:,}" for number in (len(group), sum(x.values for x in group), sum(x.nbytes for x in group)))]
        for kind, group in (*groups.items(), ("all", weights))
    ]
    return table(["weights", "tensors", "values", "bytes"], rows)

"""The runs by which a command looks at a decoder that it was given no inputs for."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any, NamedTuple

from dualnet.cli import common
from dualnet.errors import InputError
from dualnet.frontends import read_model
from dualnet.generation.examples import example_feeds
from dualnet.generation.folder import Folder
from dualnet.generation.roles import Roles
from dualnet.ir.program import Program
from dualnet.network import Network
from dualnet.options import Options


class Run(NamedTuple):
    title: str
    model: Path
    feeds: dict[str, Any]


def is_decoder(program: Program) -> bool:
    try:
        Roles.of(program.inputs, program.outputs)
    except InputError:
        return False
    return True


def runs_of(arguments: argparse.Namespace, **options: Any) -> list[Run]:
    """The folder's encoder if it has one, then a prompt, and then a token."""
    if arguments.inputs or arguments.shape:
        raise InputError("inputs and shapes go with a model's file, not with its folder")
    decoder, runs = Path(Folder(arguments.model).model), []
    if Path(arguments.model).is_dir() and (encoder := decoder.with_name("encoder_model.onnx")).exists():
        ports = read_model(encoder, Options.parse(options)).inputs
        runs.append(Run("the encoder", encoder, common.feeds_or_plausible(arguments, ports)))
    with Network(decoder, backend="cpu", crosscheck="off", **options) as network:
        roles = Roles.of(network.inputs, network.outputs)
        prompt, token = example_feeds(network, roles, None, common.feeds_or_plausible(arguments, roles.others))
    return [*runs, Run("a prompt", decoder, prompt), Run("a token", decoder, token)]

"""The runs by which a command looks at a decoder that it was given no inputs for."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dualnet.cli import common
from dualnet.errors import InputError
from dualnet.frontends import read_model
from dualnet.generation.examples import Feeds, example_feeds
from dualnet.generation.folder import Folder
from dualnet.generation.roles import Roles
from dualnet.ir.program import Port
from dualnet.network import Network
from dualnet.options import Options


class Run(NamedTuple):
    title: str
    model: Path
    feeds: dict[str, Any]


def needs_examples(arguments: argparse.Namespace, inputs: Mapping[str, Port], outputs: Mapping[str, Port]) -> bool:
    """Inputs that are made up one by one would not fit each other."""
    try:
        Roles.of(inputs, outputs)
    except InputError:
        return False
    return not arguments.inputs and not arguments.shape


def examples(arguments: argparse.Namespace, network: Network) -> tuple[Feeds, Feeds]:
    """A prompt's feeds, and a token's."""
    if arguments.inputs or arguments.shape:
        raise InputError("inputs and shapes go with a model's file, not with its folder")
    roles = Roles.of(network.inputs, network.outputs)
    return example_feeds(network, roles, None, common.feeds_or_plausible(arguments, roles.others))


def runs_of(arguments: argparse.Namespace, **options: Any) -> list[Run]:
    """The folder's encoder if it has one, then a prompt, and then a token."""
    decoder = Path(Folder(arguments.model).model)
    with Network(decoder, backend="cpu", crosscheck="off", **options) as network:
        prompt, token = examples(arguments, network)
    runs = [Run("a prompt", decoder, prompt), Run("a token", decoder, token)]
    if Path(arguments.model).is_dir() and (encoder := decoder.with_name("encoder_model.onnx")).exists():
        ports = read_model(encoder, Options.parse(options)).inputs
        runs.insert(0, Run("the encoder", encoder, common.feeds_or_plausible(arguments, ports)))
    return runs

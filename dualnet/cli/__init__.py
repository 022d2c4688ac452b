"""The `dualnet` command: a module for each subcommand, with `add_arguments` and `run`. It may use all the core."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

from dualnet import __version__
from dualnet.errors import DualnetError, InputError
from dualnet.support.text import printable

_COMMANDS = {
    "demo": "classify a photo with ResNet-18 on every backend",
    "devices": "list the devices, and why any is unusable",
    "inspect": "show a file's inputs, outputs, ops and weights, and all that is unsupported",
    "run": "run a model on .npy or .npz files",
    "generate": "continue a text, or answer a message, with a language model",
    "check": "compare two backends step by step, or replay a reproducer",
    "explain": "show the steps and kernels that a model runs as",
    "profile": "time each step of a model",
    "bench": "time a model on each backend, and on other engines that are installed",
    "cache": "show, clear or warm the cache of compiled kernels",
}
FAILED, BAD_USAGE, INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="dualnet", description="Neural-network inference on CPUs and OpenCL GPUs.")
    parser.add_argument("--version", action="version", version=f"dualnet {__version__}")
    commands = parser.add_subparsers(required=True, dest="command", metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if words[:1] == [name]:  # the others need not be imported
            module = importlib.import_module(f"dualnet.cli.{'steps' if name in ('explain', 'profile') else name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    arguments = parser.parse_args(words)
    try:
        return arguments.run(arguments)
    except DualnetError as error:
        print("dualnet:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return BAD_USAGE if isinstance(error, InputError) or words[0] == "check" else FAILED
    except KeyboardInterrupt:
        return INTERRUPTED

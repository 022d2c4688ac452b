"""`dualnet explain`, and `dualnet profile`, which also times the steps."""

from __future__ import annotations

import argparse

from dualnet.cli.common import add_network_arguments, feeds_or_plausible, open_network

add_arguments = add_network_arguments


def run(arguments: argparse.Namespace) -> int:
    with open_network(arguments, crosscheck="off") as network:
        show = network.profile if arguments.command == "profile" else network.explain
        print(show(feeds_or_plausible(arguments, network.inputs)))
    return 0

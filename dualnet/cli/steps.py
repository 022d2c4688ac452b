"""`dualnet explain`, and `dualnet profile`, which also times the steps."""

from __future__ import annotations

import argparse

from dualnet.cli.common import add_network_arguments, feeds_or_plausible, minding_made_up_inputs, open_network

add_arguments = add_network_arguments


def run(arguments: argparse.Namespace) -> int:
    with open_network(arguments, crosscheck="off") as network:
        show = network.profile if arguments.command == "profile" else network.explain
        feeds = feeds_or_plausible(arguments, network.inputs)
        with minding_made_up_inputs(arguments, network.inputs):
            print(show(feeds))
    return 0

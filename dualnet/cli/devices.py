"""`dualnet devices`."""

from __future__ import annotations

import argparse

from dualnet.backend.discovery import devices
from dualnet.support.text import printable, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(arguments: argparse.Namespace) -> int:
    found = devices()
    usable = [device for device in found if not device.problem]
    rows = [[d.backend, str(d.index), d.type, d.name, d.driver, " ".join(d.storages)] for d in usable]
    print(table(["backend", "#", "type", "name", "driver", "storages"], rows))
    for device in found:
        if device.problem:
            which = "" if device.type == "none" else f" {device.name}"
            print(printable(f"unusable: {device.backend}{which}: {device.problem}"))
    return 0

"""Checks the options that name a model's nodes, since a misspelt name would silently do nothing."""

from __future__ import annotations

from dualnet.errors import InputError
from dualnet.ir.program import Host, Lower, Program
from dualnet.options import Options


def check_node_names(program: Program, options: Options) -> None:
    """A model with subgraphs is let through, since the names inside those are not known before they run."""
    given = [(option, name) for option in ("keep_f32", "kernels") for name in getattr(options, option)]
    if given and all(isinstance(statement.action, Lower | Host) for statement in program.statements):
        names = {statement.name for statement in program.statements}
        for option, name in given:
            if name not in names:
                raise InputError(f"{option} names {name!r}, but no node that the outputs need has that name")

"""Readers that turn a model into a `Program`. The quirks of each format end here."""

from __future__ import annotations

from typing import Any

from dualnet.errors import UnsupportedError
from dualnet.options import Options
from dualnet.program import Program


def read_model(model: Any, options: Options) -> Program:
    if isinstance(model, Program):
        return model
    raise UnsupportedError(f"cannot read a model from a {type(model).__name__}")

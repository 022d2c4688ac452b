"""Reads the `.cl` files. A test plants a fault in a kernel by replacing `read` here."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path

_FOLDER = Path(__file__).with_name("kernels")
_INCLUDE = re.compile(r'^#include "(\w+)\.cl"$', re.MULTILINE)


@cache
def read(name: str) -> str:
    """The text of `kernels/NAME.cl` with the files that it includes, so that a cache key covers them."""
    return _INCLUDE.sub(lambda match: read(match[1]), (_FOLDER / f"{name}.cl").read_text(encoding="utf-8"))

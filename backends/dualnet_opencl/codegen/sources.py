"""Reads the `.cl` files. A test plants a fault in a kernel by replacing `read` here."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path

_FILES = {path.stem: path for path in Path(__file__).parents[1].rglob("*.cl")}
_INCLUDE = re.compile(r'^#include "(\w+)\.cl"$', re.MULTILINE)


@cache
def read(name: str) -> str:
    """The text of `NAME.cl`, in whichever folder, with the files that it includes, for cache keys to cover."""
    return _INCLUDE.sub(lambda match: read(match[1]), _FILES[name].read_text(encoding="utf-8"))

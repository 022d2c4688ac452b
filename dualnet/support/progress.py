"""Progress bars. tqdm only draws them: its own bars take a lock that forked processes share."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from dualnet.support.locks import import_late

T = TypeVar("T")
_COLUMNS = 79


def progress(items: Iterable[T], total: int, what: str, delay: float = 0) -> Iterator[T]:
    """On a terminal, a bar shows from `delay` seconds on, and goes when the loop ends."""
    start, stream, drawn = time.monotonic(), sys.stderr, False
    visible = hasattr(stream, "isatty") and stream.isatty()
    try:
        for done, item in enumerate(items):
            if visible and (elapsed := time.monotonic() - start) >= delay:
                bar = import_late("tqdm").tqdm.format_meter(done, total, elapsed, _COLUMNS, what, ascii=True)
                print(f"\r{bar}", end="", file=stream, flush=True)
                drawn = True
            yield item
    finally:
        if drawn:
            print(f"\r{'':{_COLUMNS}}\r", end="", file=stream, flush=True)

"""Progress bars. tqdm only draws them: its own bars take a lock that forked processes share."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from dualnet.support.locks import import_late

T = TypeVar("T")
_COLUMNS = 79
_PAUSE_SECONDS = 0.1


def _draw(done: int, total: int | None, elapsed: float, what: str, end: str = "") -> None:
    bar = import_late("tqdm").tqdm.format_meter(done, total, elapsed, _COLUMNS, what, ascii=True)
    print(f"\r{bar}", end=end, file=sys.stderr, flush=True)


def lasting_progress(items: Iterable[T], total: int | None, what: str) -> Iterator[T]:
    """A bar that was asked for: it shows in a log too, and stays."""
    start = drawn = time.monotonic()
    done = 0
    _draw(done, total, 0, what)
    try:
        for done, item in enumerate(items, 1):
            if (now := time.monotonic()) - drawn >= _PAUSE_SECONDS:
                _draw(done, total, now - start, what)
                drawn = now
            yield item
    finally:
        _draw(done, total, time.monotonic() - start, what, "\n")


def progress(items: Iterable[T], total: int, what: str, delay: float = 0) -> Iterator[T]:
    """On a terminal, a bar shows from `delay` seconds on, and goes when the loop ends."""
    start, stream, drawn = time.monotonic(), sys.stderr, False
    visible = hasattr(stream, "isatty") and stream.isatty()
    try:
        for done, item in enumerate(items):
            if visible and (elapsed := time.monotonic() - start) >= delay:
                _draw(done, total, elapsed, what)
                drawn = True
            yield item
    finally:
        if drawn:
            print(f"\r{'':{_COLUMNS}}\r", end="", file=stream, flush=True)

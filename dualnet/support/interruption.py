"""Lets one thread end a run that another has begun."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

check: ContextVar[Callable[[], None]] = ContextVar("check", default=lambda: None)
"""What a run calls between a loop's turns. It raises if the run should end."""

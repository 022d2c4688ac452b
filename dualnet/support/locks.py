"""Locks that a forked child finds free, even if another of its parent's threads held them."""

from __future__ import annotations

import os
import threading
import weakref
from typing import Any

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def fork_safe_lock() -> threading.RLock:
    """For work that leaves nothing half done if its thread vanishes, such as filling a cache."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def _free_all() -> None:
    for lock in _locks:
        if not lock._is_owned():
            lock._at_fork_reinit()  # what the standard library does for its own


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_all)

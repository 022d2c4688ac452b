"""Keeps a forked child from releasing its parent's driver objects, which on NVIDIA's driver kills it."""

from __future__ import annotations

import ctypes
import os
import weakref

_holders: weakref.WeakSet[object] = weakref.WeakSet()


def keep_in_children(holder: object) -> None:
    _holders.add(holder)


def _keep_all() -> None:
    for holder in _holders:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(holder))  # a list of them would be cleared as Python exits


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_all)

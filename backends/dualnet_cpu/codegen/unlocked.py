"""Lets threads optimise and emit code side by side.

llvmlite holds one lock around every call into LLVM, since its users may share a context. LLVM itself needs none for
modules with contexts and target machines of their own, as ours are.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite.binding import ffi

_LONG_CALLS = ("LLVMPY_RunNewModulePassManager", "LLVMPY_TargetMachineEmitToMemory")
_thread = threading.local()


class _LockForOthers:
    def __init__(self, lock: Any) -> None:
        self._lock = lock

    def __enter__(self) -> None:
        if not getattr(_thread, "shares_nothing", False):
            self._lock.__enter__()

    def __exit__(self, *error: object) -> None:
        if not getattr(_thread, "shares_nothing", False):
            self._lock.__exit__(*error)


for _name in _LONG_CALLS:
    _call = getattr(ffi.lib, _name)
    _call._lock = _LockForOthers(_call._lock)


@contextmanager
def sharing_nothing() -> Iterator[None]:
    """The block uses no object of LLVM's that another thread can reach."""
    _thread.shares_nothing = True
    try:
        yield
    finally:
        _thread.shares_nothing = False

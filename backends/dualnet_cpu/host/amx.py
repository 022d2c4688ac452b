"""Intel's matrix unit, whose registers Linux gives only to a process that asks for them."""

from __future__ import annotations

import ctypes
import sys
from functools import cache

from dualnet_cpu.host.target import Target

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


@cache
def may_use_amx(target: Target) -> bool:
    """Asking makes every signal's frame 8 KB larger, so it waits until a network has integer layers."""
    if "+amx-int8" not in target.features.split(",") or target.vector_bytes < 64 or sys.platform != "linux":
        return False
    return bool(ctypes.CDLL(None).syscall(_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA) == 0)

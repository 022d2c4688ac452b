"""How a kernel that multiplies one row shares the weights out, so that enough of their loads are in flight."""

from __future__ import annotations

from dualnet_opencl.codegen.launch import Launch
from dualnet_opencl.device.target import Target

_AT_ONCE = 2
_LEAST_GROUP = 64


def row_group(target: Target, groups: int, loads: int) -> int:
    """The work-items for each of so many groups, which has so many loads to make.

    Few groups must be large to fill the device. Many are better small, since each ends in adding up its shares.
    """
    if target.type == "cpu":
        return max(target.group, 8)
    size, most = _LEAST_GROUP, min(512 if target.ptx else 256, loads // _AT_ONCE)
    while 2 * size <= most and 1.5 * size * groups < target.busy_items:
        size *= 2
    return max(min(size, 1 << target.max_group.bit_length() - 1), 8)


def define_loads(launch: Launch) -> None:
    """`AT_ONCE` is how many loads of weights a work-item starts before it uses any."""
    launch.define(AT_ONCE=1 if launch.target.type == "cpu" else _AT_ONCE)

"""The registry of kernel families. Each module of `kernels` is imported when a backend first opens."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

from dualnet.graph import Node, Op
from dualnet_cpu import kernels
from dualnet_cpu.launch import CpuKernel, Machine

Offer = Callable[[Node, Machine], Iterable[CpuKernel]]


class Family(NamedTuple):
    offer: Offer
    ops: tuple[type[Op], ...]
    accepts: Callable[[Any], bool]
    fuses: bool
    priority: int


_FAMILIES: list[Family] = []


def family(
    *ops: type[Op], accepts: Callable[[Any], bool] = lambda op: True, fuses: bool = False, priority: int = 0
) -> Callable[[Offer], Offer]:
    """Register `offer(node, machine)`, which yields its kernels for a node, best first, or none.

    With `fuses`, the node may be a `Fused` of one of the ops. Families of a higher priority are asked first.
    """

    def register(offer: Offer) -> Offer:
        _FAMILIES.append(Family(offer, ops, accepts, fuses, priority))
        _FAMILIES.sort(key=lambda entry: -entry.priority)
        return offer

    return register


@cache
def _import_kernels() -> None:
    for module in pkgutil.iter_modules(kernels.__path__):
        importlib.import_module(f"{kernels.__name__}.{module.name}")


def families_for(op: Op) -> list[Family]:
    _import_kernels()
    return [entry for entry in _FAMILIES if isinstance(op, entry.ops) and entry.accepts(op)]

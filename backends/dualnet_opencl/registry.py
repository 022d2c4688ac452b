"""Kernel families, which register here when their files in `kernels/` are imported."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from dualnet.backend import Kernel, Refusal
from dualnet.expr import F64
from dualnet.graph import Node, Op
from dualnet.ops.elementwise import Map, unfuse
from dualnet.schedule import Task
from dualnet_opencl import kernels
from dualnet_opencl.launch import MAX_ELEMENTS, Launch
from dualnet_opencl.target import Target


@dataclass(eq=False, kw_only=True)
class Variant(Kernel):
    emit: Callable[[Task, Target], Iterable[Launch]]
    """The launches that compute the node, once the places of its tensors are known."""


Offer = Callable[[Node, Target], Iterable[Variant]]


@dataclass(frozen=True)
class _Family:
    ops: tuple[type[Op], ...]
    offer: Offer
    fuses: bool
    when: Callable[[Any], bool]
    priority: int


_registered: list[_Family] = []


def family(
    *ops: type[Op], fuses: bool = False, when: Callable[[Any], bool] = lambda op: True, priority: int = 0
) -> Callable[[Offer], Offer]:
    """Register a function that offers a node's variants, best first. Families of higher priority are asked first.

    `fuses` says that they apply an epilogue. An op for which `when` is false in every family is decomposed.
    """

    def register(offer: Offer) -> Offer:
        _registered.append(_Family(ops, offer, fuses, when, priority))
        _serving.cache_clear()
        return offer

    return register


@cache
def _serving(kind: type) -> list[_Family]:
    for module in pkgutil.iter_modules(kernels.__path__):
        importlib.import_module(f"{kernels.__name__}.{module.name}")
    return sorted((one for one in _registered if issubclass(kind, one.ops)), key=lambda one: -one.priority)


def families(op: Op) -> list[_Family]:
    kind: type = type(op)
    return [one for one in _serving(kind) if one.when(op)]


def variants(node: Node, target: Target) -> Iterator[Variant]:
    core, _, epilogue, _ = unfuse(node)
    values = node.inputs + node.outputs
    if any(value.size > MAX_ELEMENTS or value.nbytes > target.max_buffer_bytes for value in values):
        raise Refusal("a tensor is too large for one of the device's buffers, or for 32-bit indices")
    expr = core.expr if isinstance(core, Map) else epilogue
    types = [value.dtype for value in values] + [step.dtype for step in (expr.instructions if expr else ())]
    if not target.doubles and F64 in types:
        raise Refusal("the device has no float64")
    reasons, offered = [], False
    for candidate in families(core):
        try:
            for variant in candidate.offer(node, target) if candidate.fuses or not epilogue else ():
                offered = True
                yield variant
        except Refusal as refusal:
            reasons.append(str(refusal))
    if not offered:
        raise Refusal("; ".join(reasons) or f"no kernel computes {core.label}")

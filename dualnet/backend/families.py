"""A backend's registry of kernel families."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from dualnet.ir.graph import Op
from dualnet.support.locks import import_late

Offer = TypeVar("Offer")


@dataclass(frozen=True)
class Family(Generic[Offer]):
    offer: Offer
    ops: tuple[type[Op], ...]
    accepts: Callable[[Any], bool]
    fuses: bool
    priority: int


class Families(Generic[Offer]):
    """Families register when their modules are imported, which happens to all of a package when one is first needed."""

    def __init__(self, package: str) -> None:
        self._package = package
        self._registered: list[Family[Offer]] = []
        self._by_class: dict[type[Op], list[Family[Offer]]] = {}

    def register(
        self, *ops: type[Op], accepts: Callable[[Any], bool] = lambda op: True, fuses: bool = False, priority: int = 0
    ) -> Callable[[Offer], Offer]:
        """Marks a function that yields its kernels for a node, best first. Families of a higher priority go first.

        With `fuses`, the node may be a `Fused` of one of the ops. An op that no family `accepts` is decomposed.
        """

        def add(offer: Offer) -> Offer:
            self._registered.append(Family(offer, ops, accepts, fuses, priority))
            return offer

        return add

    def serving(self, op: Op) -> list[Family[Offer]]:
        if type(op) not in self._by_class:
            for module in pkgutil.walk_packages(import_late(self._package).__path__, f"{self._package}."):
                import_late(module.name)
            found = (family for family in self._registered if isinstance(op, family.ops))
            self._by_class[type(op)] = sorted(found, key=lambda family: -family.priority)
        return [family for family in self._by_class[type(op)] if family.accepts(op)]

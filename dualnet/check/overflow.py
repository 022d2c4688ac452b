"""Notices results in half precision that are not finite, since any run's data may be the first to overflow."""

from __future__ import annotations

import zlib
from collections.abc import Hashable, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from dualnet.ir.graph import Graph, Type, Value
from dualnet.ir.tensor import AnyArray, on_host
from dualnet.ops.builder import Builder
from dualnet.planning.plan import Plan
from dualnet.planning.selection import Selector
from dualnet.support.locks import fork_safe_lock

_WORTH_DOWNLOADING = 1 << 16
"""A device tensor with more elements is looked at where it is."""
_MOST_REMEMBERED = 1024


class OverflowWatch:
    def __init__(self, selector: Selector) -> None:
        self._selector = selector
        self._excused: WeakKeyDictionary[Plan, set[Hashable]] = WeakKeyDictionary()
        self._sums: WeakKeyDictionary[Plan, dict[Type, Plan]] = WeakKeyDictionary()
        self._planning = fork_safe_lock()

    def suspects(self, plan: Plan, outputs: Sequence[AnyArray]) -> bool:
        if all(self._is_finite(plan, memory) for memory in outputs):
            return False
        return _masked_places(outputs) not in self._excused.get(plan, ())

    def excuse(self, plan: Plan, outputs: Sequence[AnyArray]) -> None:
        """A check has found that the model itself gives these."""
        if (places := _masked_places(outputs)) is None:
            return
        excused = self._excused.setdefault(plan, set())
        if len(excused) >= _MOST_REMEMBERED:
            excused.clear()
        excused.add(places)

    def _is_finite(self, plan: Plan, memory: AnyArray) -> bool:
        if memory.dtype.kind != "f":
            return True
        if not isinstance(memory, np.ndarray) and np.prod(memory.shape) > _WORTH_DOWNLOADING:
            (memory,) = self._sum_of(plan, Type(memory.shape, memory.dtype)).run([memory])
        return bool(np.isfinite(on_host(memory)).all())

    def _sum_of(self, plan: Plan, kind: Type) -> Plan:
        with self._planning:
            if kind not in (sums := self._sums.setdefault(plan, {})):
                b, x = Builder(self._selector.options.limits), Value(*kind)
                total = b.reduce(b.widen(x), "sum", range(x.rank))
                sums[kind] = Plan(Graph([x], b.nodes, [total]), self._selector, rewritten=False)
            return sums[kind]


def _masked_places(outputs: Sequence[AnyArray]) -> Hashable | None:
    """Where minus infinity falls, with which models mask scores. None for what an overflow could give just as well."""
    arrays = [on_host(memory) for memory in outputs if memory.dtype.kind == "f"]
    if not all((x < np.inf).all() for x in arrays) or not any(np.isfinite(x).any() for x in arrays):
        return None
    return tuple(zlib.crc32(np.packbits(np.isneginf(x)).data) for x in arrays)

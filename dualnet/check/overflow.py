"""Notices results in half precision that are not finite, since any run's data may be the first to overflow."""

from __future__ import annotations

import math
import zlib
from collections.abc import Hashable, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from dualnet.ir.expr import call
from dualnet.ir.graph import Value
from dualnet.ir.program import Lower, Program, Statement
from dualnet.ir.tensor import AnyArray, on_host
from dualnet.ops.builder import Builder
from dualnet.planning.plan import Plan
from dualnet.planning.runner import Runner
from dualnet.planning.selection import Selector

_WORTH_DOWNLOADING = 1 << 16
"""A device tensor with more elements is looked at where it is."""
_MOST_REMEMBERED = 1024


def _all_finite(b: Builder, x: Value) -> Value:
    return b.reduce(b.map(lambda value: call("abs", value) < math.inf, x), "min", range(x.rank))


_ALL_FINITE = Program([Statement("overflow watch", "Watch", ("x",), ("y",), Lower(_all_finite))], ["y"], {})
"""A program, so that one plan serves an output that grows, as a decoder's cache does."""


class OverflowWatch:
    def __init__(self, selector: Selector) -> None:
        self._runner = Runner(selector)
        self._excused: WeakKeyDictionary[Plan, set[Hashable]] = WeakKeyDictionary()

    def suspects(self, plan: Plan, outputs: Sequence[AnyArray]) -> bool:
        if all(self._is_finite(memory) for memory in outputs):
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

    def _is_finite(self, memory: AnyArray) -> bool:
        if memory.dtype.kind != "f":
            return True
        if isinstance(memory, np.ndarray) or math.prod(memory.shape) <= _WORTH_DOWNLOADING:
            return bool(np.isfinite(on_host(memory)).all())
        return bool(on_host(self._runner.run(_ALL_FINITE, {"x": memory})[0]).item())


def _masked_places(outputs: Sequence[AnyArray]) -> Hashable | None:
    """Where minus infinity falls, with which models mask scores. None for what an overflow could give just as well."""
    arrays = [on_host(memory) for memory in outputs if memory.dtype.kind == "f"]
    if not all((x < np.inf).all() for x in arrays) or not any(np.isfinite(x).any() for x in arrays):
        return None
    return tuple(zlib.crc32(np.packbits(np.isneginf(x)).data) for x in arrays)

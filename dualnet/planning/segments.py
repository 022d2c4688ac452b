"""The plans that a network keeps, and how a request finds the one that serves it."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from dualnet.errors import DualnetError
from dualnet.ir.constant import Constant
from dualnet.ir.program import Statement, needed
from dualnet.ir.sizes import Binding, evaluator, range_test
from dualnet.planning.plan import Plan, are_too_many
from dualnet.planning.tracing import FreeAxes, Live, Trace, free_axes

MAX_PLANS = 64
"""For each point of a program, so that a model of many segments does not push out its own plans within one run."""
SPARE_BYTES = 32 << 20
"""What those plans' constants may take in all, beyond twice the largest plan's. Most constants are shared."""


class Segment:
    def __init__(self, key: Hashable, trace: Trace, plan: Plan, following: Remainder | None) -> None:
        self.key, self.trace, self.plan, self.following = key, trace, plan, following
        self.constants = {x.constant.key: x.nbytes for node in plan.graph.nodes for x in node.inputs if x.constant}
        self.sizes_follow_content = trace.is_body and trace.reads_content(
            [(node.op, *(x.shape for x in node.outputs)) for node in plan.graph.nodes]
        )
        tables = [x.table for x in plan.graph.inputs if x.table is not None and trace.is_body]
        self.content_places = [place for place, table in enumerate(tables) if trace.reads_content(table)]
        self.content_tables = evaluator([tables[place] for place in self.content_places])
        """Makes those of a body's tables that follow from fed values, and so may differ from turn to turn."""
        self.last_turns: tuple[Hashable, Any] | None = None
        self._in_range = range_test(trace.scope)
        trace.scope.close()
        self._bound: dict[tuple[Any, ...], tuple[Plan, Binding]] = {}

    def serves(self, sources: Sequence[Any]) -> bool:
        try:
            return self._in_range(*sources)
        except (DualnetError, ArithmeticError):  # tracing will meet it too, and can name the node
            return False

    def bind(self, live: Live) -> tuple[Plan, Binding] | None:
        """The plan at this request's sizes, or None if they are out of its range."""
        return self.bind_sources(self.trace.read_sources(live))

    def bind_sources(self, sources: tuple[Any, ...]) -> tuple[Plan, Binding] | None:
        if (bound := self._bound.get(sources)) is None:
            if not self.serves(sources):
                return None
            binding = Binding(sources)
            bound = self.plan.at(binding), binding
            if are_too_many(len(self._bound), bound[0]):
                self._bound = {}
            self._bound[sources] = bound
        return bound


class Remainder:
    """The statements that are left at one point of a program, and the plans that were last used to go on from there."""

    def __init__(
        self, statements: Sequence[Statement], results: Sequence[str], free: Mapping[str, FreeAxes] | None
    ) -> None:
        """`free` is None where plans are for exact shapes. All axes are free in data that it does not list."""
        self.statements, self.free, self.reads = statements, free, needed(statements, results)[1]
        self._variants: dict[Hashable, tuple[Segment, ...]] = {}
        self._recent: OrderedDict[Segment, None] = OrderedDict()

    def key(self, live: Live) -> Hashable:
        """Equal for data that differs only in its free sizes."""
        return tuple([(name, self._signature(name, data)) for name, data in live.items()])

    def _signature(self, name: str, data: Any) -> Hashable:
        if isinstance(data, list):
            return tuple([self._signature(name, item) for item in data])
        if data is None or isinstance(data, Constant):
            return data and data.key
        shape = data.shape
        if axes := free_axes(self.free, name, shape):
            shape = tuple([None if axis in axes else size for axis, size in enumerate(shape)])
        return shape, data.dtype

    def find(self, key: Hashable, live: Live) -> tuple[Segment, Plan, Binding] | None:
        for segment in self._variants.get(key, ()):
            if bound := segment.bind(live):
                with contextlib.suppress(KeyError):  # another thread has just dropped it, but it can still run
                    self._recent.move_to_end(segment)
                return segment, *bound
        return None

    def keep(self, segment: Segment) -> None:
        self._variants[segment.key] = (segment, *self._variants.get(segment.key, ()))
        self._recent[segment] = None
        while len(kept := list(self._recent)) > MAX_PLANS or _hold_too_much(kept):
            self.drop(next(other for other in kept if other is not segment))

    def drop(self, segment: Segment) -> bool:
        if self._recent.pop(segment, False) is False:
            return False
        segment.plan.retired = True
        self._variants[segment.key] = tuple(other for other in self._variants[segment.key] if other is not segment)
        if not self._variants[segment.key]:
            del self._variants[segment.key]
        return True


def _hold_too_much(segments: Sequence[Segment]) -> bool:
    distinct = {key: nbytes for segment in segments for key, nbytes in segment.constants.items()}
    return sum(distinct.values()) > 2 * max(sum(segment.constants.values()) for segment in segments) + SPARE_BYTES

"""Greedy steps on a device, each started before the last has ended: its token never leaves the device on its way."""

from __future__ import annotations

import contextlib
from collections.abc import Generator

from dualnet.backend.relay import Relay
from dualnet.errors import DualnetError
from dualnet.generation.cache import Cache
from dualnet.generation.steps import feeds_of
from dualnet.ir.program import Program
from dualnet.ir.tensor import AnyArray
from dualnet.network.engine import Engine
from dualnet.network.shortcut import Route
from dualnet.planning.plan import Plan

_Started = tuple[Plan, list[AnyArray]]


def write_ahead(engine: Engine, step: Program, cache: Cache, token: int, planned: int) -> Generator[int, None, int]:
    """Yields the tokens after this one, and returns the last. The cache holds all before the latest.

    It ends at a step that is anything but routine, such as one with a new plan, or one that fails. An ordinary run of
    that step then plans, checks, reports or falls back.
    """
    with contextlib.suppress(DualnetError):
        with engine:
            if engine.retired or (relay := engine.backend.relay()) is None:
                return token
        try:
            steps = _Steps(engine, step, cache, planned, relay)
            started = steps.first(token)
            while started:
                (plan, outputs), started = started, steps.after(started)
                if (likeliest := relay.finish()) is None or engine.retired or steps.are_suspect(plan, outputs):
                    break
                cache.extend([token], outputs[2])
                yield (token := likeliest)
        finally:
            cache.forget_later_rows()
            relay.close()
    return token


class _Steps:
    """Starts steps for as long as one plan serves them."""

    def __init__(self, engine: Engine, step: Program, cache: Cache, planned: int, relay: Relay) -> None:
        self._engine, self._step, self._cache, self._planned, self._relay = engine, step, cache, planned, relay
        self._route: Route

    def first(self, token: int) -> _Started | None:
        with self._engine as engine:
            self._cache.make_room(engine.backend, 1, self._planned)
            feeds = feeds_of(engine.options, self._step, [token], self._cache.rows)
            if engine.retired or (route := engine.route(self._step, feeds)) is None or route.reads_content:
                return None
        self._route = route
        return self._start(feeds)

    def after(self, last: _Started) -> _Started | None:
        token, _, rows = last[1]
        if rows.shape[0] == self._planned or not self._cache.can_grow_to(rows.shape[0] + 1):
            return None
        return self._start(feeds_of(self._engine.options, self._step, token, rows))

    def are_suspect(self, plan: Plan, outputs: list[AnyArray]) -> bool:
        return self._route.overflow is not None and self._route.overflow.suspects(plan, outputs)

    def _start(self, feeds: dict[str, AnyArray]) -> _Started | None:
        plan = self._route.plan_for(feeds, [size for memory in feeds.values() for size in memory.shape])
        if plan is None or not plan.is_one_stage:
            return None
        outputs = plan.start([feeds[name] for name in plan.input_names] + plan.tables, self._relay)
        return None if outputs is None else (plan, outputs)

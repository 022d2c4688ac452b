"""The hot path: feeds of a kind that has run before go straight to their plan, with no validation and no search.

A `Shortcut` serves one set of shapes. A `Route` makes those for the other shapes in a plan's range, since a decoder,
with its dozens of inputs, never has the same shapes twice.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from itertools import accumulate, chain
from typing import Any, cast

import numpy as np

from dualnet.backend import KernelFailure
from dualnet.check.overflow import OverflowWatch
from dualnet.ir.layout import Layout, from_memory
from dualnet.ir.program import Program
from dualnet.ir.sizes.scope import LEAST_FREE
from dualnet.ir.tensor import AnyArray, Tensor, on_host, unwrap, wrap
from dualnet.ops.binary import NoSignError
from dualnet.planning.plan import Plan, are_too_many
from dualnet.planning.segments import Segment


class Route:
    """For feeds with the names, ranks and types of those that it was made from. All their sizes are put in one list."""

    def __init__(
        self, program: Program, feeds: dict[str, Any], segment: Segment, overflow: OverflowWatch | None
    ) -> None:
        self.segment, self.overflow, self.ports = segment, overflow, list(program.outputs.values())
        self.names = list(program.outputs)
        self.as_arrays = [on_host if _is_plain(x.layout) else partial(_logical, x.layout) for x in self.ports]
        signatures = dict(cast(Any, segment.key))
        shapes = [signatures[name][0] for name in feeds]  # with None for a free size
        starts, sizes = dict(zip(feeds, accumulate(map(len, shapes), initial=0), strict=False)), [*chain(*shapes)]
        self._fixed = [(place, size) for place, size in enumerate(sizes) if size is not None]
        self._free = [place for place, size in enumerate(sizes) if size is None]
        self._sources = [name if axis is None else starts[name] + axis for (name, _), axis in segment.trace.sources]
        self.reads_content = str in map(type, self._sources)

    def plan_for(self, memories: dict[str, AnyArray], sizes: list[int]) -> Plan | None:
        if [place for place, size in self._fixed if sizes[place] != size]:
            return None
        if min([sizes[place] for place in self._free], default=LEAST_FREE) < LEAST_FREE:
            return None
        sources = [on_host(memories[at]).tobytes() if isinstance(at, str) else sizes[at] for at in self._sources]
        bound = self.segment.bind_sources(tuple(sources))
        return bound and bound[0]


class Shortcut:
    __slots__ = ("_as_tensors", "plan", "route")

    def __init__(self, route: Route, plan: Plan) -> None:
        self.route, self.plan = route, plan
        self._as_tensors: list[Callable[[AnyArray], Any]] = []

    def run(self, feeds: dict[str, Any], tensors: bool) -> dict[str, Any] | None:
        """None if these feeds need the long way after all."""
        plan, route = self.plan, self.route
        if plan.general.retired:
            return None
        try:
            inputs = [x if type(x := feeds[name]) is np.ndarray else unwrap(x) for name in plan.input_names]
            outputs = plan.run(inputs + plan.tables)
        except (NoSignError, KernelFailure):
            return None
        if route.overflow is not None:
            outputs = outputs if tensors else [on_host(memory) for memory in outputs]
            if route.overflow.suspects(plan, outputs):
                return None
        converters = (self._as_tensors or self._wrappers()) if tensors else route.as_arrays
        return {name: convert(x) for name, convert, x in zip(route.names, converters, outputs, strict=True)}

    def _wrappers(self) -> list[Callable[[AnyArray], Any]]:
        plain = {kind: Layout(*kind) for kind in set(self.plan.output_types)}
        pairs = zip(self.route.ports, self.plan.output_types, strict=True)
        self._as_tensors = [partial(wrap, port.layout or plain[kind]) for port, kind in pairs]
        return self._as_tensors


def _signature(feeds: Any) -> Hashable:
    """Equal for feeds that pass the same checks and take the same plan, if they are all arrays and tensors."""
    if type(feeds) is not dict:
        return None
    return tuple(
        [
            (name, x.shape, x.dtype) if type(x) is np.ndarray else (name, x.layout) if type(x) is Tensor else None
            for name, x in feeds.items()
        ]
    )


def _kind(feeds: dict[str, Any]) -> Hashable:
    """The same, but for sizes."""
    return tuple(
        [
            (name, x.ndim, x.dtype)
            if type(x) is np.ndarray
            else (name, len(x.layout.shape), x.layout.dtype, x.layout.format, x.layout.padding)
            if type(x) is Tensor
            else None
            for name, x in feeds.items()
        ]
    )


class Shortcuts:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._shortcuts: dict[Hashable, Shortcut] = {}
        self._routes: dict[Hashable, list[Route]] = {}
        ports = (*program.inputs.values(), *program.outputs.values())
        distinct = len(set(program.results)) == len(program.results)
        self._possible = distinct and not program.random and not any(port.sequence for port in ports)

    def could_serve(self, feeds: Any) -> bool:
        """Whether these feeds, which the network has accepted, reach the plan just as they are."""
        if not self._possible or type(feeds) is not dict:
            return False
        ports = self.program.inputs
        return all(
            type(x) is Tensor or (type(x) is np.ndarray and x.dtype == ports[n].dtype and _is_plain(ports[n].layout))
            for n, x in feeds.items()
        )

    def find(self, feeds: Any) -> Shortcut | None:
        signature = _signature(feeds)
        if (shortcut := self._shortcuts.get(signature)) or signature is None or not self._routes:
            return shortcut
        if not (routes := self._routes.get(_kind(feeds))):
            return None
        memories = {name: x if type(x) is np.ndarray else unwrap(x) for name, x in feeds.items()}
        sizes = [size for memory in memories.values() for size in memory.shape]
        for route in routes:
            if not route.segment.plan.retired and (plan := route.plan_for(memories, sizes)):
                return self._keep(signature, Shortcut(route, plan))
        return None

    def add(self, feeds: dict[str, Any], segment: Segment, plan: Plan, overflow: OverflowWatch | None) -> None:
        route, kind = Route(self.program, feeds, segment, overflow), _kind(feeds)
        if any(other.plan.general.retired for other in list(self._shortcuts.values())):
            self._shortcuts.clear()
        self._keep(_signature(feeds), Shortcut(route, plan))
        routes = {
            each: [
                other for other in others if not other.segment.plan.retired and (each, other.segment) != (kind, segment)
            ]
            for each, others in self._routes.items()
        }
        if segment.trace.sources and not any(port.layout for port in self.program.inputs.values()):
            routes[kind] = [route, *routes.get(kind, ())]
        self._routes = routes

    def _keep(self, signature: Hashable, shortcut: Shortcut) -> Shortcut:
        if are_too_many(len(self._shortcuts), shortcut.plan):
            self._shortcuts.clear()
        if not shortcut.route.reads_content:
            self._shortcuts[signature] = shortcut
        return shortcut


def _is_plain(layout: Layout | None) -> bool:
    return layout is None or (layout.format == "bfyx" and layout.dtype != "bin" and not layout.padding)


def _logical(layout: Layout | None, memory: AnyArray) -> np.ndarray:
    assert layout is not None
    return from_memory(layout, on_host(memory))

"""The hot path: feeds of a kind that has run before go straight to their plan, with no validation and no search."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dualnet.check.overflow import OverflowWatch
from dualnet.ir.layout import Layout, from_memory
from dualnet.ir.program import Program
from dualnet.ir.tensor import AnyArray, Tensor, on_host, unwrap, wrap
from dualnet.ops.binary import NoSignError
from dualnet.planning.plan import Plan, are_too_many


@dataclass(frozen=True, slots=True)
class Shortcut:
    plan: Plan
    inputs: list[str]
    as_arrays: list[tuple[str, Callable[[AnyArray], np.ndarray]]]
    as_tensors: list[tuple[str, Callable[[AnyArray], Tensor]]]
    overflow: OverflowWatch | None

    def run(self, feeds: dict[str, Any], tensors: bool) -> dict[str, Any] | None:
        """None if these feeds' values need the long way after all."""
        if self.plan.general.retired:
            return None
        try:
            outputs = self.plan.run(
                [x if type(x := feeds[name]) is np.ndarray else unwrap(x) for name in self.inputs] + self.plan.tables
            )
        except NoSignError:
            return None
        if self.overflow is not None:
            outputs = outputs if tensors else [on_host(memory) for memory in outputs]
            if self.overflow.suspects(self.plan, outputs):
                return None
        pairs = zip(self.as_tensors if tensors else self.as_arrays, outputs, strict=True)
        return {name: convert(memory) for (name, convert), memory in pairs}


def signature(feeds: Any) -> Hashable:
    """Equal for feeds that pass the same checks and take the same plan, if they are all arrays and tensors."""
    if type(feeds) is not dict:
        return None
    return tuple(
        [
            (name, x.shape, x.dtype) if type(x) is np.ndarray else (name, x.layout) if type(x) is Tensor else None
            for name, x in feeds.items()
        ]
    )


class Shortcuts(dict[Hashable, Shortcut]):
    def __init__(self, program: Program) -> None:
        self._program = program
        ports = (*program.inputs.values(), *program.outputs.values())
        distinct = len(set(program.results)) == len(program.results)
        self._possible = distinct and not program.random and not any(port.sequence for port in ports)

    def could_serve(self, feeds: Any) -> bool:
        """Whether these feeds, which the network has accepted, reach the plan just as they are."""
        if not self._possible or type(feeds) is not dict:
            return False
        ports = self._program.inputs
        return all(
            type(x) is Tensor or (type(x) is np.ndarray and x.dtype == ports[n].dtype and _is_plain(ports[n].layout))
            for n, x in feeds.items()
        )

    def add(self, feeds: dict[str, Any], plan: Plan, overflow: OverflowWatch | None) -> None:
        as_arrays: list[tuple[str, Callable[[AnyArray], np.ndarray]]] = []
        as_tensors: list[tuple[str, Callable[[AnyArray], Tensor]]] = []
        for (name, port), value in zip(self._program.outputs.items(), plan.output_types, strict=True):
            layout = port.layout or Layout(value.shape, value.dtype)
            as_arrays.append((name, on_host if _is_plain(layout) else partial(_logical, layout)))
            as_tensors.append((name, partial(wrap, layout)))
        plans = [shortcut.plan for shortcut in list(self.values())]
        if are_too_many(plans) or any(other.general.retired for other in plans):
            self.clear()
        self[signature(feeds)] = Shortcut(plan, plan.input_names, as_arrays, as_tensors, overflow)


def _is_plain(layout: Layout | None) -> bool:
    return layout is None or (layout.format == "bfyx" and layout.dtype != "bin" and not layout.padding)


def _logical(layout: Layout, memory: AnyArray) -> np.ndarray:
    return from_memory(layout, on_host(memory))

"""A network's hold on one backend, which backend `auto` means, and when it gives way to the CPU."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from dualnet.backend import Device
from dualnet.backend.discovery import backend_class
from dualnet.check.overflow import OverflowWatch
from dualnet.errors import BackendError, DualnetWarning, InputError
from dualnet.ir.program import Program, needed
from dualnet.network.shortcut import Route, Shortcuts
from dualnet.options import Options
from dualnet.planning.plan import Plan
from dualnet.planning.runner import Runner
from dualnet.planning.segments import Segment
from dualnet.planning.selection import Selector
from dualnet.support.locks import importing
from dualnet.support.text import printable

if TYPE_CHECKING:
    from dualnet.check.guard import Guard

_MOST_PARTS = 16
"""Each has plans of its own."""
_reported: set[str] = set()


class Engine:
    """Use it in a `with` block. Once retired, it is freed by whoever leaves it last, so no run loses its memory."""

    def __init__(self, options: Options, model: Any, program: Program) -> None:
        self.options, self.model, self.program = options, model, program
        self.runner = Runner(Selector(options))
        self.backend = self.runner.selector.backend
        self.shortcuts = Shortcuts(program)
        self._parts: dict[frozenset[str], Shortcuts] = {}
        is_safe = options.backend in ("cpu", "reference") and options.precision == "f32"
        self._guarded = options.crosscheck == "always" or (options.crosscheck == "first" and not is_safe)
        self._guard: Guard | None = None
        self._users: list[None] = []  # appending and popping are atomic, and cheaper than a lock
        self._unfreed = [None]
        self.retired = False

    @property
    def guard(self) -> Guard:
        if self._guard is None:
            with importing:
                from dualnet.check.guard import Guard

            with self.runner.planning:
                self._guard = self._guard or Guard(self.runner, self.model, self.program)
        return self._guard

    def part(self, outputs: Sequence[str]) -> Shortcuts:
        """The shortcuts of a program that computes these outputs, and no others unless many parts exist already."""
        known = self.program.outputs
        is_list = isinstance(outputs, Collection) and not isinstance(outputs, str)
        if not (is_list and all(isinstance(name, str) and name in known for name in outputs) and len(outputs)):
            raise InputError(f"the outputs to compute must be a list from {list(known)}, not {outputs!r}")
        names = frozenset(outputs)
        if len(names) == len(known) or (names not in self._parts and len(self._parts) >= _MOST_PARTS):
            return self.shortcuts
        return self._parts.get(names) or self._parts.setdefault(names, Shortcuts(_part_of(self.program, names)))

    def run(self, shortcuts: Shortcuts, feeds: Any, live: Mapping[str, Any]) -> list[Any]:
        """The long way, which leaves a shortcut for the next feeds like these if it can."""
        results = self.run_program(shortcuts.program, live)
        if shortcuts.could_serve(feeds) and (found := self._trusted_plan(shortcuts.program, live)):
            shortcuts.add(feeds, *found, self._overflow)
        return results

    def route(self, program: Program, feeds: dict[str, Any]) -> Route | None:
        """For feeds like these, if one plan gives all the results, and has passed its check."""
        found = self._trusted_plan(program, feeds)
        return found and Route(program, feeds, found[0], self._overflow)

    def _trusted_plan(self, program: Program, live: Mapping[str, Any]) -> tuple[Segment, Plan] | None:
        found = self.runner.only_segment(program, live)
        return found if found and (not self._guarded or found[1].general in self.guard.trusted) else None

    @property
    def _overflow(self) -> OverflowWatch | None:
        return self.guard.overflow if self._guarded else None

    def run_program(self, program: Program, live: Mapping[str, Any]) -> list[Any]:
        """Any program that is made from the network's own shares its weights, and is checked as that is."""
        return self.guard.run(program, live) if self._guarded else self.runner.run(program, live)

    def __enter__(self) -> Engine:
        self._users.append(None)
        return self

    def __exit__(self, *exception: object) -> None:
        self._users.pop()
        if self.retired and not self._users:
            self._free()

    def retire(self) -> None:
        with self:
            self.retired = True

    def _free(self) -> None:
        try:
            self._unfreed.pop()
        except IndexError:
            return
        if self._guard is not None:
            self._guard.close()
        self.runner.close()
        self.model, self.program = None, Program((), (), {})
        self._guard, self.shortcuts, self._parts = None, Shortcuts(self.program), {}


def _part_of(program: Program, names: frozenset[str]) -> Program:
    results = {name: result for name, result in zip(program.outputs, program.results, strict=True) if name in names}
    statements, outputs = needed(program.statements, results.values())[0], {x: program.outputs[x] for x in results}
    return replace(program, statements=statements, results=list(results.values()), outputs=outputs)


def resolve_auto(options: Options) -> tuple[Options, str | None]:
    """The options with `auto` spelled out, and why that is not a GPU if it is not. A CPU's OpenCL driver is no GPU."""
    if options.backend != "auto":
        return options, None
    if options.device is not None:
        return options.on(options.device.backend if isinstance(options.device, Device) else "opencl"), None
    try:
        devices = backend_class("opencl").gpus()
    except BackendError as error:
        devices = [Device("opencl", "none", "none", problem=str(error), broken=True)]
    if any(not device.problem for device in devices):
        return options.on("opencl"), None
    failure = next((device for device in devices if device.broken or device.type == "gpu"), None)
    if failure is None:
        return options.on_cpu(), "".join(["there is no GPU", *(f" ({device.problem})" for device in devices)])
    reason = f"OpenCL is not usable: {failure.problem}"
    if options.strict:
        raise BackendError(f"{reason}; strict=True forbids running on the CPU instead")
    if reason not in _reported:
        _reported.add(reason)
        warn_of_fallback(reason)
    return options.on_cpu(), reason


def warn_of_fallback(reason: str) -> None:
    warnings.warn(f"running on the CPU, because {printable(reason)}", DualnetWarning, stacklevel=4)

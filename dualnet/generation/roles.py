"""A decoder's inputs and outputs by what they are for, as their usual names tell."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from dualnet.errors import InputError
from dualnet.frontends.ops.counting import counting
from dualnet.ir.expr import I64
from dualnet.ir.graph import Shape, Value
from dualnet.ir.program import Port, describe_ports
from dualnet.ops.builder import Builder

TOKENS, LOGITS, BRANCH = "input_ids", "logits", "use_cache_branch"


def _positions(b: Builder, held: int, new: int) -> Value:
    return counting(b, held, held + new, 1, I64)


DERIVED: dict[str, Callable[[Builder, int, int], Value]] = {
    "attention_mask": lambda b, held, new: b.broadcast(b.constant(1, I64), (1, held + new)),
    "position_ids": lambda b, held, new: b.unsqueeze(_positions(b, held, new), 0),
    "cache_position": _positions,
    "token_type_ids": lambda b, held, new: b.broadcast(b.constant(0, I64), (1, new)),
    "num_logits_to_keep": lambda b, held, new: b.constant(1, I64),
    BRANCH: lambda b, held, new: b.constant([held > 0]),
}
"""The inputs that follow from how many tokens the cache holds, and how many are new."""


@dataclass(frozen=True)
class Slot:
    """One layer's keys, its values, or both."""

    past: str
    present: str
    axis: int
    """Along which it has a row for each token."""
    row: Shape
    """Its other sizes, for one sequence."""
    is_sure: bool
    """False while a size that the file leaves free is guessed to be 1."""

    @property
    def features(self) -> int:
        return math.prod(self.row)

    def shape(self, rows: int) -> Shape:
        return (*self.row[: self.axis], rows, *self.row[self.axis :])

    def like(self, present: Shape) -> Slot:
        return replace(self, row=(*present[: self.axis], *present[self.axis + 1 :]), is_sure=True)


@dataclass(frozen=True)
class Roles:
    inputs: Mapping[str, Port]
    slots: tuple[Slot, ...]
    dtype: np.dtype
    """The cache's."""
    vocabulary: int | None

    @classmethod
    def of(cls, inputs: Mapping[str, Port], outputs: Mapping[str, Port]) -> Roles:
        """Raises `InputError` for a model that is no decoder."""

        inputs = {name: port for name, port in inputs.items() if not port.has_default}
        pasts = [port for name, port in inputs.items() if name.startswith("past")]
        if TOKENS not in inputs:
            _refuse(f"it has no input {TOKENS!r}, only {describe_ports(inputs)}")
        if LOGITS not in outputs:
            _refuse(f"it has no output {LOGITS!r}")
        if not pasts:
            _refuse("it has no key-value cache, in inputs such as 'past_key_values.0.key'; export it with its past")
        dtype = pasts[0].dtype
        if dtype is None or any(port.dtype != dtype for port in pasts):
            _refuse("its caches are not all of one type")
        vocabulary = (outputs[LOGITS].shape or (None,))[-1]
        slots = tuple(_slot(port, outputs) for port in pasts)
        return cls(inputs, slots, dtype, vocabulary if isinstance(vocabulary, int) else None)

    @property
    def derived(self) -> list[str]:
        return [name for name in self.inputs if name in DERIVED]

    @property
    def others(self) -> dict[str, Port]:
        """The inputs that have no role, such as an encoder's result."""
        known = {TOKENS, *DERIVED, *(slot.past for slot in self.slots)}
        return {name: port for name, port in self.inputs.items() if name not in known}

    @property
    def features(self) -> int:
        """Of all caches together, for one token."""
        return sum(slot.features for slot in self.slots)

    def derive(self, b: Builder, name: str, held: int, new: int) -> Value:
        port, value = self.inputs[name], DERIVED[name](b, held, new)
        if value.size == 1 and port.shape is not None:
            value = b.reshape(value, (1,) * len(port.shape))
        return b.cast(value, port.dtype or value.dtype)

    def most_new(self, held: int) -> int | None:
        """How many tokens one run may take, if that has a limit.

        Merged exports trace their branch with a cache on one token, and so may lack the causal mask there.
        """
        takes_one = (self.inputs[TOKENS].shape or (None,))[-1] == 1
        return 1 if takes_one or (held and BRANCH in self.inputs) else None


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"the model is no decoder: {reason}")


def _slot(past: Port, outputs: Mapping[str, Any]) -> Slot:
    names = [past.name.replace(old, "present", 1) for old in ("past_key_values", "past")]
    present = next((name for name in names if name in outputs), None)
    if present is None:
        _refuse(f"it has no output {names[0]!r} to go with its input {past.name!r}")
    shape = past.shape or ()
    free = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
    axis = next((axis for axis in (len(shape) - 2, len(shape) - 1) if axis in free and axis > 0), None)
    if axis is None:
        _refuse(f"its cache {past} has no axis that can grow")
    row = tuple(size if isinstance(size, int) else 1 for index, size in enumerate(shape) if index != axis)
    return Slot(past.name, present, axis, row, is_sure=set(free) <= {0, axis})

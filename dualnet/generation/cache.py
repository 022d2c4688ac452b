"""The keys and values of one sequence, which stay on the device and grow where they lie."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dualnet.backend import Backend
from dualnet.backend.rooms import room_of
from dualnet.generation.roles import Roles
from dualnet.ir.tensor import AnyArray, on_host
from dualnet.support.integers import round_up

_LEAST_REUSED = 2  # a lone row would need a plan of its own
_ROOM_STEP, _MOST_SPARE = 256, 4096  # in tokens


class Cache:
    """For one thread at a time."""

    def __init__(self, roles: Roles) -> None:
        self.tokens: list[int] = []
        self.rows: AnyArray = np.empty((0, roles.features), roles.dtype)
        self._row_bytes = roles.features * roles.dtype.itemsize
        self._room_helps = True

    def shared_with(self, prompt: Sequence[int]) -> int:
        """How many rows serve this prompt too. Its last token must be run in any case, for its logits."""
        count = min(len(self.tokens), len(prompt) - 1)
        count = next((index for index in range(count) if self.tokens[index] != prompt[index]), count)
        return count if count >= _LEAST_REUSED else 0

    def cut(self, count: int) -> None:
        if count < len(self.tokens):
            del self.tokens[count:]
            shape, dtype = (count, self.rows.shape[1]), self.rows.dtype
            if count == 0:
                self.rows = np.empty(shape, dtype)
            else:
                self.rows = room.hold(shape, dtype) if (room := room_of(self.rows)) else on_host(self.rows)[:count]

    def make_room(self, backend: Backend, new: int, planned: int) -> None:
        """For so many more rows now, and within reason for the count that the sequence is `planned` to reach."""
        needed = len(self.tokens) + new
        if self.tokens and self._room_helps and not (room_of(self.rows) and self.can_grow_to(needed)):
            capacity = round_up(max(min(planned, max(2 * needed, needed + _MOST_SPARE)), needed), _ROOM_STEP)
            self.rows = backend.with_room(self.rows, capacity * self._row_bytes)

    def can_grow_to(self, count: int) -> bool:
        """Without a new call of `make_room`."""
        room = room_of(self.rows)
        return room is None or count * self._row_bytes <= room.capacity

    def forget_later_rows(self) -> None:
        """Those that steps have added in its room, but that it was never extended by."""
        if room := room_of(self.rows):
            self.rows = room.hold(self.rows.shape, self.rows.dtype)

    def extend(self, tokens: Sequence[int], rows: AnyArray) -> None:
        if len(tokens) == 1 and room_of(self.rows) and not room_of(rows):  # this model's steps copy their cache
            self._room_helps = False
        self.tokens += tokens
        self.rows = rows

"""The memory planner: from the lifetimes of buffers to offsets in reused arenas."""

from __future__ import annotations

import bisect
import heapq
import math
from collections.abc import Iterable, Mapping, Sequence

from dualnet.backend.strides import Buffer
from dualnet.ir.sizes import is_free, largest, pinned, typical
from dualnet.support.integers import round_up


class _Arena:
    def __init__(self) -> None:
        self.size = 0
        self._holes: list[tuple[int, int]] = []  # (start, end), sorted

    def take(self, nbytes: int, capacity: float) -> int | None:
        """The tightest hole that fits, or else new room at the end."""
        fitting = [hole for hole in self._holes if hole[1] - hole[0] >= nbytes]
        if fitting:
            start, end = hole = min(fitting, key=lambda hole: hole[1] - hole[0])
            self._holes.remove(hole)
            if start + nbytes < end:
                bisect.insort(self._holes, (start + nbytes, end))
            return start
        open_ended = bool(self._holes) and self._holes[-1][1] == self.size
        start = self._holes[-1][0] if open_ended else self.size
        if self.size and start + nbytes > capacity:
            return None
        if open_ended:
            self._holes.pop()
        self.size = start + nbytes
        return start

    def give_back(self, start: int, end: int) -> None:
        at = bisect.bisect(self._holes, (start, end))
        if at < len(self._holes) and self._holes[at][0] == end:
            end = self._holes.pop(at)[1]
        if at and self._holes[at - 1][1] == start:
            at -= 1
            start = self._holes.pop(at)[0]
        self._holes.insert(at, (start, end))


def assign_offsets(buffers: Iterable[Buffer], alignment: int, capacity: float = math.inf) -> list[int]:
    """Set each buffer's arena index and offset, so that no two overlap while both live. Return the arenas' sizes.

    An arena exceeds `capacity` only to hold one buffer that does.
    """
    buffers = list(buffers)
    spans = {buffer: round_up(largest(buffer.nbytes, 1), alignment) for buffer in buffers}
    if is_free(list(spans.values())):
        _pack(buffers, typical(list(spans.values())), math.inf)
        size = _stack(spans)
        if capacity == math.inf or size <= capacity:
            return [size]
    return _pack(buffers, pinned(list(spans.values())), capacity)


def _pack(buffers: Sequence[Buffer], spans: Sequence[int], capacity: float) -> list[int]:
    arenas: list[_Arena] = []
    living: list[tuple[int, int, int, int]] = []  # a heap of (last task, arena, start, end)
    for buffer, nbytes in sorted(zip(buffers, spans, strict=True), key=lambda pair: (pair[0].first, -pair[1])):
        while living and living[0][0] < buffer.first:
            _, index, start, end = heapq.heappop(living)
            arenas[index].give_back(start, end)
        index, offset = -1, None
        while offset is None:
            index += 1
            if index == len(arenas):
                arenas.append(_Arena())
            offset = arenas[index].take(nbytes, capacity)
        buffer.index, buffer.offset = index, offset
        heapq.heappush(living, (buffer.last, index, offset, offset + nbytes))
    return [arena.size for arena in arenas]


def _stack(spans: Mapping[Buffer, int]) -> int:
    """Keep the order in which the buffers were packed, and let each rest on those below it, whatever their sizes."""
    below: dict[Buffer, list[Buffer]] = {buffer: [] for buffer in spans}
    living: list[Buffer] = []
    for buffer in sorted(spans, key=lambda buffer: buffer.first):
        living = [other for other in living if other.last >= buffer.first]
        for other in living:
            lower, upper = (other, buffer) if other.offset < buffer.offset else (buffer, other)
            below[upper].append(lower)
        living.append(buffer)
    ends: dict[Buffer, int] = {}
    for buffer in sorted(spans, key=lambda buffer: buffer.offset):
        buffer.offset = largest(0, *(ends[lower] for lower in below[buffer]))
        ends[buffer] = buffer.offset + spans[buffer]
    return largest(*ends.values())

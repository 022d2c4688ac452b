"""Putting the elements of a line in order, inside a routine.

An *entry* is an element's rank and its position as one integer, or as two for 64-bit elements. No two are equal,
so any way of sorting them keeps ties in order, and the smallest is the best.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from dualnet.ir.expr import I32, I64
from dualnet_cpu.codegen.emitter import Emitter
from dualnet_cpu.codegen.vectors import Vec

Entry = Sequence[Vec]
_BY_INSERTION = 12
_MIXER = 0x2545F4914F6CDD1D  # any odd number with well-mixed bits
_LOW_WORD = 0xFFFFFFFF


def entry_words(dtype: np.dtype) -> int:
    return 2 if dtype.itemsize == 8 else 1


def entry_of(value: Vec, position: Vec, largest: bool) -> Entry:
    """Both zeros rank alike, and NaN above everything."""
    e, signed = value.e, I64 if value.dtype.itemsize == 8 else I32
    if value.dtype.kind == "f":
        bits, highest = value.view(signed), np.iinfo(signed).max
        rank = e.select(value.ne(value), highest, e.select(bits < 0, -(bits & highest), bits))
    elif value.dtype.kind == "u":
        rank = value.cast(signed) ^ np.iinfo(signed).min
    else:
        rank = value.cast(signed)
    rank = ~rank if largest else rank
    return [rank, position] if signed == I64 else [rank.cast(I64) << 32 | position]


def position_of(entry: Entry) -> Vec:
    return entry[1] if len(entry) == 2 else entry[0] & _LOW_WORD


def precedes(a: Entry, b: Entry) -> Vec:
    return a[0] < b[0] if len(a) == 1 else (a[0] < b[0]) | (a[0].eq(b[0]) & (a[1] < b[1]))


def true_lanes(e: Emitter, mask: Vec) -> Iterator[Vec]:
    """Loop over the numbers of the lanes that hold, of 8 to 64."""
    left = e.variable(mask.view(np.dtype(f"u{mask.lanes // 8}")).cast(I64))
    for _ in e.while_(lambda: left.value.ne(0)):
        bits = left.value
        left.value = bits & (bits - 1)
        yield (~bits & (bits - 1)).apply("ctpop")


class Entries:
    """An array of entries in scratch space."""

    def __init__(self, e: Emitter, address: Vec, words: int) -> None:
        self._e, self._address, self._words = e, address + 8 * words, words  # `insert` may read before the first

    @staticmethod
    def nbytes(count: int, words: int) -> int:
        return (count + 1) * 8 * words

    def __getitem__(self, index: Vec | int) -> Entry:
        return [self._e.load(self._address + (index * self._words + word) * 8) for word in range(self._words)]

    def __setitem__(self, index: Vec | int, entry: Entry) -> None:
        for word, value in enumerate(entry):
            self._e.store(self._address + (index * self._words + word) * 8, value)

    def insert(self, entry: Entry, first: Vec | int, gap: Vec) -> None:
        """Into the sorted entries from `first` to `gap`, which is overwritten."""
        place = self._e.variable(gap)
        for _ in self._e.while_(lambda: (place.value > first) & precedes(entry, self[place.value - 1])):
            self[place.value] = self[place.value - 1]
            place.value -= 1
        self[place.value] = entry

    def keep_best(self, count: Vec, wanted: Vec) -> None:
        """Bring the `wanted` best to the front in linear time, with the worst of them last."""
        e = self._e
        first, stop = e.variable(0), e.variable(count)
        for _ in e.while_(lambda: stop.value - first.value > 1):
            pivot = self._partition(first.value, stop.value)
            first.value = e.select(pivot < wanted, pivot + 1, first.value)
            stop.value = e.select(pivot >= wanted - 1, pivot, stop.value)

    def best_first(self, count: Vec, stack: Vec, go_on: Callable[[Vec], Vec]) -> Iterator[tuple[Vec, Entry]]:
        """Loop over each place and its entry while `go_on(place)`. This quicksort does no more than those need.

        The stack holds the places of pivots, and needs a word more than there are entries.
        """
        e = self._e
        place, settled, top = e.variable(0), e.variable(0), e.variable(stack)
        e.store(stack, count)
        for _ in e.while_(lambda: (place.value < count) & go_on(place.value)):
            first = place.value
            with e.when(first.eq(settled.value)):
                for _ in e.while_(lambda: e.load(top.value) - place.value > _BY_INSERTION):
                    e.store(top.value + 8, self._partition(first, e.load(top.value)))
                    top.value += 8
                settled.value = e.load(top.value) + 1
                top.value -= 8
                for index in e.range(first + 1, settled.value - 1):
                    self.insert(self[index], first, index)
            yield first, self[first]
            place.value = first + 1

    def _partition(self, first: Vec, stop: Vec) -> Vec:
        """Split around a pivot that a hash picks, and return its place. Nothing branches on the data."""
        e = self._e
        chosen = first + (((self[first][-1] + stop) * _MIXER >> 32 & _LOW_WORD) * (stop - first) >> 32)
        pivot = self[chosen]
        self[chosen] = self[stop - 1]
        split = e.variable(first)
        for index in e.range(first, stop - 1):
            entry = self[index]
            self[index] = self[split.value]
            self[split.value] = entry
            split.value += precedes(entry, pivot).cast(I64)
        self[stop - 1] = self[split.value]
        self[split.value] = pivot
        return split.value

"""Sorts lines, for whichever kernel needs their elements in order.

A *key* is an element's rank and its position. No two are equal, so ties stay in order however the work is shared out.
Tiles are sorted in local memory, and then merged. Each run keeps only as many keys as are wanted in the end.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from dualnet.backend.lines import counts
from dualnet.backend.strides import View
from dualnet.errors import UnsupportedError
from dualnet.ir.expr import compute_dtype
from dualnet.ir.sizes import deferred, smallest
from dualnet.ops.movement import out_of_range
from dualnet.support.integers import ceil_div
from dualnet_opencl.codegen.launch import MAX_ELEMENTS, Launch
from dualnet_opencl.codegen.tensors import temporary
from dualnet_opencl.device.target import Target

_TILE, _WAYS = 1024, 8
_U64 = np.dtype("uint64")


class Keys(NamedTuple):
    """The first `length` keys of each line, in order. Lines are numbered `outer * inner count + inner`."""

    view: View
    length: int
    wide: bool
    """A key is two words, for elements of 64 bits."""

    def give_to(self, launch: Launch, name: str = "keys", writes: bool = False) -> None:
        """For `keys.cl`."""
        launch.pointer(name, self.view, writes)
        launch.sizes(**{f"{name}_length": self.length})


def _room(runs: int, length: int, wide: bool) -> Keys:
    if runs * length * (1 + wide) > MAX_ELEMENTS:
        raise UnsupportedError("there are too many elements to sort with 32-bit indices")
    return Keys(temporary((runs * length * (1 + wide),), _U64), length, wide)


@deferred
def _span(length: int, tile: int) -> tuple[int, int]:
    """The power of two that a run fills, and its exponent."""
    bits = min(max(length - 1, 1), tile - 1).bit_length()
    return 1 << bits, bits


def sort_lines(
    target: Target,
    x: View,
    groups: Sequence[Iterable[int]],
    wanted: int,
    by: Literal["SMALLEST", "LARGEST", "SCORE", "PLACE"],
    places: int = 0,
) -> Generator[Launch, None, Keys]:
    """`groups` are (outer, along, inner). A "SCORE" goes largest first, but NaN counts as -inf. A "PLACE" is an index
    into so many `places`, which is checked."""
    outer, length, inner = counts(x.shape, groups)
    dtype = compute_dtype(x.dtype)
    wide = dtype.itemsize == 8 and by != "PLACE"
    tile = min(_TILE, 1 << (target.local_bytes // 32).bit_length() - 1)
    span, span_bits = _span(length, tile)
    runs = ceil_div(length, span)
    keys = _room(outer * inner * runs, smallest(span, wanted), wide)

    launch = Launch("sort_tiles", target, stable_alignment=False)
    launch.computes_in(dtype)
    launch.define(WIDE=wide, TILE=tile, FLOATS=dtype.kind == "f", SIGNED=dtype.kind == "i", **{f"BY_{by}": 1})
    launch.read("input", x, groups)
    keys.give_to(launch, writes=True)
    launch.sizes(length=length, span_bits=span_bits, all_runs=outer * inner * runs, places=places)
    launch.divisors(runs=runs, inner=inner)
    if by == "PLACE":
        launch.may_fail(deferred(out_of_range)(places))
    group = min(tile // 4, 1 << target.max_group.bit_length() - 1)
    yield launch.over_groups(ceil_div(outer * inner * runs, tile // span), group)

    while runs > 1:
        ways = smallest(runs, _WAYS)
        merges = ceil_div(runs, ways)
        merged = _room(outer * inner * merges, smallest(ways * keys.length, wanted), wide)
        launch = Launch("merge_runs", target)
        launch.define(WIDE=wide)
        keys.give_to(launch)
        merged.give_to(launch, "merged", writes=True)
        launch.sizes(runs=runs)
        launch.divisors(length=keys.length, ways=ways, merges=merges)
        yield launch.over(outer * inner * merges * ways * keys.length)
        keys, runs = merged, merges
    return keys

"""Finds the pixels of a square patch that may reach over an image's edge, as Winograd's transforms read them."""

from __future__ import annotations

from typing import NamedTuple

from dualnet_cpu.codegen.emitter import Emitter
from dualnet_cpu.codegen.vectors import Vec, Word


class PatchAxis(NamedTuple):
    """Along one axis: where the patch starts, which may be before the image, and the image's size and stride."""

    first: Vec
    size: Word
    stride: Word


def list_pixels(
    e: Emitter, table: Vec, side: int, image: Vec, down: PatchAxis, across: PatchAxis, outside: Word
) -> None:
    """Writes each pixel's address into the table, row by row, and `outside` for those that the image lacks."""
    for row in e.range(0, side):
        y = down.first + row
        line = image + y * down.stride
        for column in range(side):
            x = across.first + column
            inside = (y >= 0) & (y < down.size) & (x >= 0) & (x < across.size)
            e.store(table + 8 * (row * side + column), e.select(inside, line + x * across.stride, outside))

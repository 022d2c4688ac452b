"""Counts the bits that differ, with the CPU's own instruction where it has one."""

from __future__ import annotations

from itertools import product

import numpy as np

from dualnet.ir.expr import I32
from dualnet.ops.binary import U32
from dualnet_cpu.codegen.emitter import U8, Emitter
from dualnet_cpu.codegen.native import routine
from dualnet_cpu.host.target import Target
from dualnet_cpu.kernels.binary.blocks import begin, deliver

_BYTE_RUN = 31
"""So many counts of eight bits add up within a byte."""


def tile_of(target: Target) -> tuple[int, int]:
    """Pixels and features, whose sums take half the registers."""
    width = max(32, target.vector_bytes)
    return target.registers // 2 * target.lanes(U32) // width, width


def arrange(panel: np.ndarray) -> np.ndarray:
    """Filters (features, bytes) as (words, features, 4)."""
    return panel.reshape(len(panel), -1, 4).transpose(1, 0, 2)


@routine
def count_bits(e: Emitter, rows: int, width: int, planes: int) -> None:
    """Each lane is a feature, and meets one word of a pixel at a time."""
    block, p = begin(e)
    lanes, words = e.target.lanes(U32), p.filter_bytes >> 2
    grid = list(product(range(rows), range(width // lanes)))
    panel = p.filters + (block.group * p.padded_features + block.feature) * p.filter_bytes
    # Only AVX-512 counts whole words. Elsewhere counts are bytes, and are widened once a run.
    by_words = e.target.counts_bits and e.target.is_x86
    run, zero = (1 << 40, e.constant(0, U32, lanes)) if by_words else (_BYTE_RUN, e.constant(0, U8, 4 * lanes))
    for pixel in e.range(0, block.pixels, rows):
        top = block.scratch + p.rows_at + pixel * p.row_stride
        totals = {cell: e.variable(e.constant(0, U32, lanes)) for cell in grid}
        for first in e.range(0, words, run):
            counts = {cell: e.variable(zero) for cell in grid}
            for word in e.range(first, e.min(first + run, words)):
                bits = [e.load(top + row * p.row_stride + 4 * word, U32) for row in range(rows)]
                for vector in range(width // lanes):
                    weights = e.load(panel + 4 * (word * width + vector * lanes), U32, lanes)
                    for row in range(rows):
                        counts[row, vector].value += (weights ^ bits[row]).view(zero.dtype).apply("ctpop")
            for cell in grid:
                count = counts[cell].value.view(U32)
                if not by_words:
                    halves = (count & 0x00FF00FF) + (count >> 8 & 0x00FF00FF)
                    count = (halves & 0xFFFF) + (halves >> 16)
                totals[cell].value += count
        for row in range(rows):
            with e.when(pixel + row < block.pixels):
                scores = [-totals[row, vector].value.view(I32) for vector in range(width // lanes)]
                deliver(e, block, p, pixel + row, scores, planes, in_parts=False)

"""Counts bits by table look-up, two pixels and a vector of features with each `pshufb`.

Take four input bits `a` and four weight bits `w`. Their dot product has five values, but its remainder by 4 depends on
`a` and `w` only through their parities. So `f = (dot + 2 * odd(a) - 2 * odd(w)) / 4 + 1` is just 0, 1 or 2, and seven
of those add up within four bits. A table entry therefore holds `f` for two pixels, one in each half of a byte: their
two nibbles choose a table, and the weights' nibbles index it. The parities are put right afterwards, the weights' in
the biases and the input's by one number for each pixel. That comes to 2.4 instructions for 256 products on AVX2.
"""

from __future__ import annotations

from functools import cache
from itertools import product

import numpy as np
from llvmlite import ir

from dualnet.ir.expr import I64
from dualnet.ir.layout import WORD_BITS
from dualnet_cpu.codegen.emitter import U8, Emitter, Variable
from dualnet_cpu.codegen.halves import U16
from dualnet_cpu.codegen.native import routine
from dualnet_cpu.codegen.vectors import Vec
from dualnet_cpu.host.allocation import aligned_zeros
from dualnet_cpu.kernels.binary.blocks import begin, deliver

I8, I16 = np.dtype(np.int8), np.dtype(np.int16)
PAIRS = 2
"""The pairs of pixels in a tile."""
RUN = 7
"""So many look-ups add up within a nibble."""
MAX_PART_BYTES = 63
"""So many bytes of a row add up within a byte."""
MAX_SHORT_BYTES, SHORT_START = 25, -37
"""A byte of a row scores from -2 to 8. So many fit an int8, which is quicker to compare, if counts start this low."""
MAX_FILTER_BYTES = 4000
"""So many bytes of a row add up within an int16."""
CODE_STRIDE = 5 * 64
"""The bytes for a pair: a uint16 for each nibble of a part, room for a vector to overshoot, and the odd nibbles."""

_ODD_AT = CODE_STRIDE - 4
_INTRINSICS = {16: "llvm.x86.ssse3.{}.128", 32: "llvm.x86.avx2.{}", 64: "llvm.x86.avx512.{}.512"}


@cache
def tables() -> np.ndarray:
    """(the second pixel's nibble, the first's, the weights')."""
    a, w = np.indices((16, 16))
    ones = np.bitwise_count(np.arange(16)).astype(int)
    f = (4 - 2 * ones[a ^ w] + 2 * (ones[a] % 2) - 2 * (ones[w] % 2)) // 4 + 1
    table = aligned_zeros((16, 16, 16))
    table[...] = 16 * f[:, None] + f
    return table


def odd_nibbles_share(filters: np.ndarray) -> np.ndarray:
    folded = filters ^ filters >> 2
    return 2 * np.bitwise_count((folded ^ folded >> 1) & 0x11111111).sum((2, 3), np.int64)


def arrange(panel: np.ndarray, lanes: int, scores: np.dtype) -> np.ndarray:
    """Filters (features, bytes) as (bytes, features). For int16, a vector's even lanes are its first features."""
    return panel.reshape(-1, scores.itemsize, lanes // scores.itemsize, panel.shape[1]).transpose(3, 0, 2, 1)


@routine
def encode(e: Emitter) -> None:
    """For each pair of pixels, the offsets of its tables: for the part's low nibbles, and then for its high ones."""
    block, p = begin(e)
    lanes = min(e.target.vector_bytes // 2, 16)
    last = (block.length - 1) & -lanes
    last_mask = e.select(e.first_lanes(block.length - last, lanes), e.constant(0x1111, U16, lanes), 0)
    for pair in e.range(0, (block.pixels + 1) >> 1):
        row = block.scratch + p.rows_at + 2 * pair * p.row_stride + block.start
        codes = block.scratch + p.codes_at + pair * CODE_STRIDE
        odd, mask = e.variable(e.constant(0, U16, lanes)), e.variable(last_mask)
        for back in e.range(0, last + 1, lanes):  # backwards, so that the low nibbles' overshoot is overwritten
            at = last - back
            first, second = (e.load(row + at + i * p.row_stride, U8, lanes).cast(U16) for i in (0, 1))
            both = first | second << 8
            e.store(codes + 2 * at, (both << 4 & 0xF0) | (both & 0xF00))
            e.store(codes + 2 * (block.length + at), (both & 0xF0) | (both >> 4 & 0xF00))
            folded = both ^ both >> 2
            odd.value += (folded ^ folded >> 1) & mask.value
            mask.value = e.constant(0x1111, U16, lanes)
        total = ((odd.value & 0x0F0F) + (odd.value >> 4 & 0x0F0F)).fold(lambda a, b: a + b)
        e.store(codes + _ODD_AT, total.view(U8).cast(U16))


@routine
def look_up(e: Emitter, vectors: int, planes: int, in_parts: bool, dtype: np.dtype) -> None:
    """One part of the rows, for a panel of `vectors` times as many features as a vector has bytes."""
    block, p = begin(e)
    lanes = e.target.vector_bytes
    width, steps, zero = vectors * lanes, 2 * block.length, e.constant(0, U8, lanes)
    grid = list(product(range(PAIRS), range(vectors)))
    starts = (17 * SHORT_START, SHORT_START) if dtype == I8 else (0, 0)

    # The weights are kept as bits, and are spread to a nibble a byte only for as long as they stay in the first cache.
    nibbles = e.stack(2 * MAX_PART_BYTES * width)
    panel = p.filters + (block.group * p.padded_features + block.feature) * p.filter_bytes + block.start * width
    for at in e.range(0, block.length * width, lanes):
        weights = e.load(panel + at, U8, lanes)
        e.store(nibbles + at, weights & 15)
        e.store(nibbles + block.length * width + at, weights >> 4)

    def add_step(sums: dict[tuple[int, int], Vec], codes: Vec, step: Vec) -> None:
        weights = [e.load(nibbles + step * width + vector * lanes, U8, lanes) for vector in range(vectors)]
        for pair in range(PAIRS):
            code = e.load(codes + pair * CODE_STRIDE + 2 * step, U16).cast(I64)
            table = e.load(p.tables + code, U8, 16).shuffle(list(range(16)) * (lanes // 16))
            for vector in range(vectors):
                found = e.call(_INTRINSICS[lanes].format("pshuf.b"), zero, table, weights[vector])
                sums[pair, vector] = _pinned(sums[pair, vector] + found) if (pair, vector) in sums else found

    for pixel in e.range(0, block.pixels, 2 * PAIRS):
        codes = block.scratch + p.codes_at + (pixel >> 1) * CODE_STRIDE
        # Whole bytes wrap around, but the second pixel's own sum then tells the first's.
        whole, second = ({cell: e.variable(e.constant(n % 256, U8, lanes)) for cell in grid} for n in starts)
        full = steps - steps % RUN
        for first in e.range(0, full, RUN):
            sums: dict[tuple[int, int], Vec] = {}
            for step in range(RUN):
                add_step(sums, codes, first + step)
            _widen(sums, whole, second)
        with e.when(full < steps):
            rest = {cell: e.variable(zero) for cell in grid}
            for late in e.range(full, steps):
                sums = {cell: rest[cell].value for cell in grid}
                add_step(sums, codes, late)
                for cell in grid:
                    rest[cell].value = sums[cell]
            _widen({cell: rest[cell].value for cell in grid}, whole, second)

        for pair, half in product(range(PAIRS), range(2)):
            with e.when(pixel + 2 * pair + half < block.pixels):
                odd, scores = e.load(codes + pair * CODE_STRIDE + _ODD_AT + 2 * half, dtype), []
                for vector in range(vectors):
                    own = second[pair, vector].value
                    scores += _scores(own if half else whole[pair, vector].value - (own << 4), odd)
                deliver(e, block, p, pixel + 2 * pair + half, scores, planes, in_parts)


def _widen(
    sums: dict[tuple[int, int], Vec], whole: dict[tuple[int, int], Variable], second: dict[tuple[int, int], Variable]
) -> None:
    for cell, both in sums.items():
        whole[cell].value += both
        second[cell].value += both >> 4


def _scores(counts: Vec, odd: Vec) -> list[Vec]:
    """`2 * counts - odd` in the type of `odd`, as vectors of at most a word's features."""
    if odd.dtype == I16:
        return [_twice(counts, parity) - odd for parity in range(2)]
    scores, lanes = (counts + counts).view(I8) - odd, min(counts.lanes, WORD_BITS)
    return [scores.shuffle(range(first, first + lanes)) for first in range(0, counts.lanes, lanes)]


def _twice(counts: Vec, parity: int) -> Vec:
    """Twice the even or the odd bytes, as int16, in one instruction."""
    e, half = counts.e, counts.lanes // 2
    name = _INTRINSICS[counts.lanes].format("pmaddubs.w" if counts.lanes == 64 else "pmadd.ub.sw")
    return e.call(name, e.constant(0, I16, half), counts, e.constant([2 - 2 * parity, 2 * parity] * half, U8))


def _pinned(value: Vec) -> Vec:
    """The same value, but LLVM cannot put off computing it until every look-up is made and the registers run out."""
    kind = value.ir.type
    return value.like(value.e.builder.asm(ir.FunctionType(kind, [kind]), "", "=v,0", [value.ir], side_effect=True))

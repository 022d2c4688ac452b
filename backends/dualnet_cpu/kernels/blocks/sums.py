"""The inner loops: staged rows times panels, into float32 sums in scratch space, which lie as (panel, row, column).

Each step of terms is summed without its scale, which then costs one multiplication for the whole step.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from dualnet.backend.blocks import LARGEST_LEVEL
from dualnet.ir.expr import F32, I32
from dualnet_cpu.codegen.dots import I8, U8, dot, first_byte_type
from dualnet_cpu.codegen.emitter import Emitter
from dualnet_cpu.codegen.native import routine
from dualnet_cpu.codegen.vectors import Vec, Word
from dualnet_cpu.host.allocation import CACHE_LINE
from dualnet_cpu.host.target import Target
from dualnet_cpu.kernels.blocks.panels import VECTORS, Format
from dualnet_cpu.kernels.blocks.staging import Records, Staged
from dualnet_cpu.kernels.common.strips import STREAM_AHEAD

_EVERY_BYTE = 0x01010101
_MANTISSA_BITS, _EXPONENT_OF_ONE = 23, 127


class Panels(NamedTuple):
    address: Word
    number: Word
    nbytes: Word
    sums: Word


class _Columns(NamedTuple):
    """One vector of a panel's columns, for one step."""

    first: int
    digits: list[list[Vec]]
    scales: Vec
    zeros: Vec


def rounded_records(format: Format, target: Target) -> Records:
    zero = (1 << format.bits - 1) - _code_shift(format, target) if format.zero_type is None else None
    return Records(format.step, rounded=True, fields=8 // format.bits, zero=zero)


def _code_shift(format: Format, target: Target) -> int:
    """What is taken off each code, for a CPU that multiplies only signed bytes."""
    return 128 * (format.bits == 8 and first_byte_type(target) == I8)


def _clear_sums(e: Emitter, format: Format, staged: Staged, panels: Panels) -> None:
    for index in e.range(0, panels.number * staged.rows):  # without `opaque` the loop would become a call
        e.store(panels.sums + e.opaque(index) * (4 * format.width), e.constant(0, F32, format.width))


def _steps(
    e: Emitter, format: Format, staged: Staged, panels: Panels, record_bytes: int
) -> Iterator[tuple[Vec, Vec, Vec, Vec]]:
    """Loop over each step of each panel: the addresses of its block, codes, first record and first sums.

    The panels take turns, so each is a stream, which goes on in a panel of the next call.
    """
    records, near = e.variable(staged.address), e.min(panels.nbytes, STREAM_AHEAD)
    for offset in e.range(0, panels.nbytes, format.block_bytes):
        for step in e.range(0, format.block // format.step * format.step_bytes, format.step_bytes):
            ahead = near + e.select(offset + step + near < panels.nbytes, 0, (panels.number - 1) * panels.nbytes)
            for panel in e.range(0, panels.number):
                block = panels.address + offset + panel * panels.nbytes
                for line in range(0, format.codes_at + format.step_bytes, CACHE_LINE):
                    e.prefetch(block + step + ahead + line)
                sums = panels.sums + panel * staged.rows * (4 * format.width)
                yield block, block + format.codes_at + step, records.value, sums
            records.value += staged.rows * record_bytes


@routine
def sum_bytes(e: Emitter, format: Format, together: int) -> None:
    """For rounded rows, whose count is 1 or else a multiple of `together`.

    A step's codes are unpacked into registers once, and all the rows pass by them.
    """
    staged, panels = e.records(Staged, Panels)
    staged = staged._replace(rows=e.constant(1)) if together == 1 else staged
    records, lanes = rounded_records(format, e.target), format.lanes
    held = (VECTORS if e.target.registers > 16 else 1) * lanes

    def add_row(record: Vec, sums: Vec, columns: list[_Columns]) -> None:
        fours = [e.load(record + at, I32).splat(lanes).view(I8) for at in range(0, format.step, 4)]
        size, offset = e.load(record + records.size_at, F32), record + records.offset_at
        start = e.constant(0, I32, lanes) if records.zero is None else e.load(offset, I32).splat(lanes)
        results = []
        for column, digits, scales, zeros in columns:
            total = _dot_digits(start, digits, fours, format.bits // len(digits)).cast(F32)
            total = e.fma(zeros, e.load(offset, F32), total) if records.zero is None else total
            results.append(e.fma(total, scales * size, e.load(sums + 4 * column, F32, lanes)))
        for vector, result in zip(columns, results, strict=True):
            e.store(sums + 4 * vector.first, result)

    _clear_sums(e, format, staged, panels)
    for block, codes, first, sums in _steps(e, format, staged, panels, records.nbytes):
        for start in range(0, format.width, held):
            columns = [_unpacked(e, format, block, codes, column) for column in range(start, start + held, lanes)]
            for rows in e.range(0, staged.rows, together):
                for row in (rows + index for index in range(together)):
                    add_row(first + row * records.nbytes, sums + row * (4 * format.width), columns)


def _unpacked(e: Emitter, format: Format, block: Vec, codes: Vec, column: int) -> _Columns:
    zeros = format.zeros(e, block, column, format.lanes) - _code_shift(format, e.target)
    return _Columns(column, _digits(e, format, codes, column), format.scales(e, block, column, format.lanes), zeros)


def _digits(e: Emitter, format: Format, codes: Vec, column: int) -> list[list[Vec]]:
    """A step's codes as vectors of bytes. Where whole bytes would saturate, as their high and their low halves."""
    words = [format.words(e, codes, i, column, format.lanes) for i in range(format.step // format.word_terms)]
    byte = first_byte_type(e.target)

    def masked(bits: int, *shifts: int) -> list[Vec]:
        return [(word >> shift & _EVERY_BYTE * ((1 << bits) - 1)).view(byte) for word in words for shift in shifts]

    if format.bits < 8:
        return [masked(format.bits, *range(0, 8, format.bits))]
    if e.target.shuffles_bytes and not e.target.dots_bytes:
        return [masked(4, 4), masked(4, 0)]
    return [[(word ^ _EVERY_BYTE * _code_shift(format, e.target)).view(byte) for word in words]]


def _dot_digits(start: Vec, digits: list[list[Vec]], fours: list[Vec], bits: int) -> Vec:
    largest_pair = 2 * LARGEST_LEVEL * ((1 << bits) - 1)
    *high, low = (list(zip(weights, fours, strict=True)) for weights in digits)
    for factors in high:
        start += dot(start.e.constant(0, I32, start.lanes), *factors, largest_pair=largest_pair) << bits
    return dot(start, *low, largest_pair=largest_pair)


@routine
def sum_floats(e: Emitter, format: Format, heights: tuple[int, ...]) -> None:
    """In tiles of these heights, which end in 1. Each code becomes a float once for each tile."""
    staged, panels = e.records(Staged, Panels)
    lanes, record_bytes = format.lanes, Records(format.step).nbytes
    columns = range(0, format.width, lanes)

    def add_tile(height: int, staged: Staged, panels: Panels) -> None:
        chains = 2 if height == 1 else 1  # a lone row would wait for each of its sums in turn
        for block, codes, first, sums in _steps(e, format, staged, panels, record_bytes):
            zeros = [format.zeros(e, block, column, lanes) for column in columns]
            totals = [[e.variable(e.constant(0, F32, lanes)) for _ in columns] for _ in range(height * chains)]
            for index in e.range(0, format.step // format.word_terms):
                words = [format.words(e, codes, index, column, lanes) for column in columns]
                for term in range(format.word_terms):
                    weights = [_centred(format, word, term, zero) for word, zero in zip(words, zeros, strict=True)]
                    for row in range(height):
                        factor = e.load(first + index * (4 * format.word_terms) + (row * record_bytes + 4 * term), F32)
                        for weight, total in zip(weights, totals[row + term % chains], strict=True):
                            total.value = e.settled(e.fma(weight, factor, total.value))
            for vector, column in enumerate(columns):
                scales = format.scales(e, block, column, lanes)
                for row in range(height):
                    parts = [total[vector].value for total in totals[row : row + chains]]
                    place = sums + 4 * (row * format.width + column)
                    e.store(place, e.fma(sum(parts[1:], parts[0]), scales, e.load(place, F32, lanes)))

    _clear_sums(e, format, staged, panels)
    row = e.variable(0)
    for height in heights:
        for _ in e.while_(lambda: row.value + height <= staged.rows):  # noqa: B023
            from_row = staged._replace(address=staged.address + row.value * record_bytes)
            add_tile(height, from_row, panels._replace(sums=panels.sums + row.value * 4 * format.width))
            row.value += height


def _centred(format: Format, word: Vec, term: int, zeros: Vec) -> Vec:
    """A code less its zero point. Under the right exponent, the code's bits are the float `base + code` as they lie."""
    byte, place = divmod(term * format.bits, 8)
    power = _MANTISSA_BITS - place
    raised = (word >> 8 * byte & (1 << format.bits) - 1 << place | _EXPONENT_OF_ONE + power << _MANTISSA_BITS).view(F32)
    is_whole = format.zero_type is None or format.zero_type == U8
    return raised - (zeros + 2.0**power) if is_whole else raised - 2.0**power - zeros

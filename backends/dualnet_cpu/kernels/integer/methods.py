"""The ways to multiply bytes exactly, and which of them a CPU takes."""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np

from dualnet.ir.expr import I32
from dualnet.support.integers import ceil_div, round_up
from dualnet_cpu.codegen.dots import I8, I16, first_byte_type
from dualnet_cpu.host.target import Target

Instruction = Literal["dots", "pairs", "words", "amx"]
"""dots: four bytes a lane in one instruction, with VNNI or `sdot`. An Arm without that takes six.
pairs: four bytes a lane in three, by way of `vpmaddubsw`. Weights that could saturate it take two steps,
  and a layer with many of those takes "words" instead.
words: two int16 a lane in two, by way of `vpmaddwd`. Every CPU can do that with any weights.
amx: tiles of 16 rows, 64 bytes and 16 columns.
"""

CHUNK_COLUMNS = 64
"""The sums of so many columns are finished together: a cache line of bytes."""
AMX_ROWS, AMX_TERMS = 16, 64
_FEWEST_AMX_TERMS = 24
_GRAIN = 8


class Method(NamedTuple):
    instruction: Instruction
    factors: np.dtype
    """The type of the staged rows."""
    weights: np.dtype
    """The type of the packed weights. Those of "words" may be int8, and are then widened as they are read."""
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def terms(self) -> int:
        """How many products one step adds to each sum."""
        return 4 // self.factors.itemsize

    @property
    def step_bytes(self) -> int:
        return self.width * self.terms * self.weights.itemsize

    @property
    def grain(self) -> int:
        """Sums are filled up with zero weights to a multiple of so many terms."""
        return AMX_TERMS if self.instruction == "amx" else _GRAIN

    def steps(self, depth: int) -> int:
        return round_up(depth, self.grain) // self.terms


def method_of(target: Target, instruction: Instruction, columns: int, wide_weights: bool = False) -> Method:
    lanes, is_words = target.lanes(I32), instruction == "words"
    most = 2 if target.registers == 16 or instruction == "amx" else 4
    factors, weights = I16 if is_words else first_byte_type(target), I16 if is_words and wide_weights else I8
    return Method(instruction, factors, weights, min(most, ceil_div(columns, lanes)), lanes)


def instructions(target: Target, depth: int | None, has_amx: bool) -> list[Instruction]:
    """The best first. Weights that are known only at run time have no fixed `depth`, and no proof for "pairs"."""
    if not target.dots_bytes and not target.is_arm:
        return ["pairs", "words"] if depth and target.shuffles_bytes else ["words"]
    if not has_amx:
        return ["dots"]
    return ["amx", "dots"] if depth is None or depth >= _FEWEST_AMX_TERMS else ["dots", "amx"]

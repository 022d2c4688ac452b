"""How weights in blocks lie in memory: in the order in which a product reads them, so that each panel is a stream.

A panel serves two vectors of a product's columns. For each block it holds their scales, any zero points, and then the
codes, as vectors of the 32-bit words that the file has. Each lane is a column, so no sum ever crosses lanes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dualnet.backend.blocks import fill_panels, step_of, words_of
from dualnet.ir.constant import Constant
from dualnet.ir.expr import F32, compute_dtype
from dualnet.ir.graph import Value
from dualnet.ops.blocks import OnBlocks
from dualnet.support.integers import ceil_div
from dualnet_cpu.codegen.emitter import Emitter
from dualnet_cpu.codegen.vectors import Vec
from dualnet_cpu.kernels.common.launch import Machine
from dualnet_cpu.kernels.common.storage import load_stored, narrowest, stored_as

U32 = np.dtype("uint32")
VECTORS = 2


class Format(NamedTuple):
    """What of the panels is compiled in."""

    bits: int
    block: int
    step: int
    lanes: int
    scale_type: np.dtype
    zero_type: np.dtype | None

    @property
    def width(self) -> int:
        return VECTORS * self.lanes

    @property
    def word_terms(self) -> int:
        return 32 // self.bits

    @property
    def step_bytes(self) -> int:
        return self.step * self.bits // 8 * self.width

    @property
    def zeros_at(self) -> int:
        return self.scale_type.itemsize * self.width

    @property
    def codes_at(self) -> int:
        return self.zeros_at + (0 if self.zero_type is None else self.zero_type.itemsize * self.width)

    @property
    def block_bytes(self) -> int:
        return self.codes_at + self.block // self.step * self.step_bytes

    def scales(self, e: Emitter, block: Vec, column: Vec | int, lanes: int) -> Vec:
        return load_stored(e, block + column * self.scale_type.itemsize, self.scale_type, lanes)

    def zeros(self, e: Emitter, block: Vec, column: Vec | int, lanes: int) -> Vec:
        """As floats."""
        if self.zero_type is None:
            return e.constant(1 << self.bits - 1, F32, lanes)
        return e.load(block + self.zeros_at + column * self.zero_type.itemsize, self.zero_type, lanes).cast(F32)

    def words(self, e: Emitter, codes: Vec, index: Vec | int, column: Vec | int, lanes: int) -> Vec:
        return e.load(codes + (index * self.width + column) * 4, U32, lanes)


def packed_panels(machine: Machine, op: OnBlocks, matrix: Sequence[Value]) -> tuple[np.ndarray, Format]:
    """A record for each panel and block. Columns past the end have scales of 0."""
    codes, scales, *zeros = constants = [operand.constant for operand in matrix if operand.constant]
    lanes = machine.target.lanes(F32)

    def pack(packed: np.ndarray) -> np.ndarray:
        factors, words = scales.array(), words_of(packed).reshape(len(packed), op.blocks, -1)
        scale_type, width = narrowest(factors, machine.target), VECTORS * lanes
        fields = [("scales", scale_type, (width,)), *(("zeros", _zero_type(x), (width,)) for x in zeros)]
        record = np.dtype([*fields, ("codes", U32, (words.shape[2], width))])
        panels = machine.slabs.zeros((ceil_div(len(packed), width), op.blocks), record)
        for name, rows in zip(
            record.names or (), (stored_as(factors, scale_type), *map(Constant.array, zeros), words), strict=True
        ):
            fill_panels(panels[name], rows)
        return panels

    panels = machine.weights.get(codes, ("blocks", op.bits, op.block, *(x.key for x in constants)), pack)
    zero_type = _zero_type(zeros[0]) if zeros else None
    return panels, Format(op.bits, op.block, step_of(op), lanes, panels.dtype["scales"].base, zero_type)


def _zero_type(zeros: Constant) -> np.dtype:
    return compute_dtype(zeros.dtype)

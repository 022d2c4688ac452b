"""Lays the arguments of a plan's launches out as words, to which each run adds its own buffers' addresses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from dualnet.backend.strides import Buffer, View
from dualnet.backend.words import Words
from dualnet.ir.constant import Constant, WeightStore
from dualnet.ir.sizes import Formula, Size
from dualnet_cpu.host.allocation import aligned_zeros

ABSOLUTE, WORDS, ARENA, FIRST_TENSOR = range(4)
"""The slots of a run's base addresses: 0, the words themselves, the arena, then each input and each output."""

_COPY_BELOW = 1 << 20  # small constants are read in inner loops, so they get aligned copies


class Linker:
    def __init__(self, weights: WeightStore, inputs: int) -> None:
        self._weights, self._inputs = weights, inputs
        self._words: list[int] = []
        self._slots: list[int] = []
        self._records: dict[int, tuple[int, Sequence[Any]]] = {}
        self._held: dict[int, np.ndarray] = {}
        """The arrays that the words point to."""

    def add(self, record: Sequence[Any]) -> int:
        """Append a record, and return its offset in bytes."""
        resolved = [(ABSOLUTE, field) if type(field) is int else self.resolve(field) for field in record]
        offset = 8 * len(self._words)
        self._slots += [slot for slot, _ in resolved]
        self._words += [word for _, word in resolved]
        return offset

    def finish(self) -> tuple[Words, np.ndarray]:
        """The words and their slots. From here on the linker only holds arrays, and resolves tensors."""
        linked = Words(self._words), np.array(self._slots, np.int64)
        self._words, self._slots, self._records = [], [], {}
        return linked

    def resolve(self, field: Any) -> tuple[int, int]:
        """A slot, and what to add to its base."""
        if isinstance(field, View):
            slot, offset = self.resolve(field.buffer)
            return slot, offset + field.offset * field.dtype.itemsize
        if isinstance(field, Buffer):
            if field.constant is not None:
                return self.resolve(self._dense(field.constant))
            if field.role == "arena":
                return ARENA, field.offset
            return FIRST_TENSOR + field.index + self._inputs * (field.role == "output"), 0
        if isinstance(field, Size) or (isinstance(field, Formula) and isinstance(field.hint, np.ndarray)):
            return ABSOLUTE, cast(int, field)
        if isinstance(field, Formula):
            return self.resolve(field.pin())
        if isinstance(field, np.ndarray):
            self._held[id(field)] = field
            return ABSOLUTE, field.ctypes.data
        if isinstance(field, np.generic):
            return ABSOLUTE, int.from_bytes(field.tobytes(), "little", signed=True)
        if isinstance(field, tuple | list):
            if id(field) not in self._records:
                self._records[id(field)] = self.add(field), field
            return WORDS, self._records[id(field)][0]
        return ABSOLUTE, int(field or 0)

    def _dense(self, constant: Constant) -> np.ndarray:
        def pack(array: np.ndarray) -> np.ndarray:
            if array.nbytes >= _COPY_BELOW and array.flags.c_contiguous and array.dtype == constant.dtype:
                return array
            dense = aligned_zeros(constant.shape, constant.dtype)
            dense[...] = array
            return dense

        return self._weights.get(constant, "dense", pack)

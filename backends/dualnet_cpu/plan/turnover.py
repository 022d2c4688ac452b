"""The arrays of a loop's body, and how their addresses change from turn to turn."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dualnet.backend import Repetition
from dualnet.ir.graph import Shape
from dualnet_cpu.plan.linker import FIRST_TENSOR
from dualnet_cpu.threads.turns import Turns


class Turnover:
    """A carried value takes turns in two arrays: one is read while the other is written."""

    def __init__(
        self, inputs: Sequence[np.ndarray], types: Sequence[tuple[Shape, np.dtype]], repetition: Repetition, lead: int
    ) -> None:
        self._repetition, first_output = repetition, FIRST_TENSOR + len(inputs)
        self._moves = np.zeros((first_output + len(types), 2), np.int64)
        self.first_inputs = list(inputs)
        self.outputs = [
            np.empty((repetition.turns,) * (i in repetition.piled) + shape, dtype)
            for i, (shape, dtype) in enumerate(types)
        ]
        for index in repetition.scanned:
            assert len(inputs[index]) == repetition.turns
            self.first_inputs[index] = inputs[index][0, ...]
            self._moves[FIRST_TENSOR + index, 0] = self.first_inputs[index].nbytes
        for index in repetition.piled:
            self._moves[first_output + index, 0] = self.outputs[index].nbytes // repetition.turns
        for output, index in repetition.carried.items():
            self.first_inputs[index] = inputs[index].copy()
            self._moves[first_output + output, 1] = FIRST_TENSOR + index
        condition = 0 if repetition.condition is None else first_output + repetition.condition
        self._record = np.array(Turns(lead, repetition.turns, self._moves.ctypes.data, len(self._moves), condition, 0))
        self.address = self._record.ctypes.data

    def results(self) -> tuple[list[Any], int]:
        done = int(self._record[Turns._fields.index("done")])
        for output, index in self._repetition.carried.items() if done % 2 == 0 else ():
            self.outputs[output] = self.first_inputs[index]
        return self.outputs, done

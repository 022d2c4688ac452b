"""Runs that follow each other on a device while the host goes on, so that the device never waits for Python."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from dualnet.ir.tensor import AnyArray

if TYPE_CHECKING:
    from dualnet.backend import Executable


class Relay(ABC):
    """For one thread at a time, with up to two unfinished runs. The first output of each must be one int64."""

    @abstractmethod
    def start(self, executable: Executable, inputs: Sequence[AnyArray]) -> list[AnyArray] | None:
        """The outputs, which until `finish` only a later `start` may read. None if the executable should `run`."""

    @abstractmethod
    def finish(self) -> int | None:
        """Wait for the oldest run, and return its first output. None if `run` would have raised an error."""

    @abstractmethod
    def close(self) -> None:
        """Wait for the runs that are left."""

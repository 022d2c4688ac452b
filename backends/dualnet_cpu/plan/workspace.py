"""The memory that one run borrows: the arena, each thread's scratch space, and the team's counters."""

from __future__ import annotations

import ctypes
import weakref
from typing import NamedTuple

import numpy as np

from dualnet.support.integers import round_up
from dualnet_cpu.host.allocation import aligned_zeros
from dualnet_cpu.plan.linker import ARENA, WORDS
from dualnet_cpu.threads.loops import CLAIMS, LINE, Desk
from dualnet_cpu.threads.team import TEAM

_PAGE = 4096
_KEPT = 16


class Needs(NamedTuple):
    arena_bytes: int = 0
    scratch_bytes: int = 0
    words: int = 0
    bases: int = 0


class Workspace:
    """It serves any plan of its network whose needs it covers."""

    def __init__(self, needs: Needs, threads: int) -> None:
        self.needs = needs
        scratch_bytes = round_up(needs.scratch_bytes + LINE, _PAGE)  # with room for the clock
        self.arena = aligned_zeros(needs.arena_bytes)
        self.scratch = aligned_zeros((threads, scratch_bytes))
        self._words = aligned_zeros(needs.words, np.int64)
        self._counters = aligned_zeros(CLAIMS + threads * LINE)
        self.bases = (ctypes.c_int64 * needs.bases)()
        self.bases[WORDS], self.bases[ARENA] = self._words.ctypes.data, self.arena.ctypes.data
        self._desk = aligned_zeros(len(Desk._fields), np.int64)
        self._desk[:] = Desk(
            pool=TEAM.address,
            bases=ctypes.addressof(self.bases),
            words=self._words.ctypes.data,
            scratch=self.scratch.ctypes.data,
            scratch_bytes=scratch_bytes,
            times=0,
            counters=self._counters.ctypes.data,
        )
        self.address = self._desk.ctypes.data

    def note_times_in(self, times: np.ndarray | None) -> None:
        self._desk[Desk._fields.index("times")] = 0 if times is None else times.ctypes.data


class Workspaces:
    """A network's idle workspaces. Each has grown to suit the largest plan that it has met."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._idle: list[Workspace] = []
        self._open = True
        self.owner = object()
        """Stands for the network in its dealings with the team."""
        self._leave_team = weakref.finalize(self, TEAM.release, self.owner)

    def borrow(self, needs: Needs) -> Workspace:
        try:
            workspace = self._idle.pop()
        except IndexError:
            return Workspace(needs, self._threads)
        if workspace.needs is needs or (grown := Needs(*map(max, needs, workspace.needs))) == workspace.needs:
            return workspace
        del workspace  # free it first
        return Workspace(grown, self._threads)

    def give_back(self, workspace: Workspace) -> None:
        if self._open and len(self._idle) < _KEPT:
            self._idle.append(workspace)

    def close(self) -> None:
        self._open = False
        self._idle.clear()
        self._leave_team()

"""The native loop that runs a leg again and again, as the body of a model's loop."""

from __future__ import annotations

from typing import NamedTuple

from dualnet_cpu.codegen.native import outer_loop
from dualnet_cpu.codegen.primitives import call, copy, load, read, store
from dualnet_cpu.threads.loops import (
    CANCEL,
    CLOCK_BYTES,
    FINISHED,
    MIRRORED,
    PAUSED,
    SLICE_NANOSECONDS,
    START,
    Desk,
    Pool,
    now,
)

BETWEEN_TURNS = -2
"""Like `PAUSED`, but the caller goes on with `START`."""


class Turns(NamedTuple):
    lead: int
    total: int
    moves: int
    """For each slot of the run's bases, the bytes by which it moves after a turn, and a slot to trade with, or 0."""
    slots: int
    condition: int
    """The slot of a boolean that ends the loop, or 0."""
    done: int


@outer_loop
def lead_turns(desk_address: int, leg_address: int, turns_address: int, request: int) -> int:
    desk, turns = read(Desk, desk_address), read(Turns, turns_address)
    pool, timespec = read(Pool, desk.pool), desk.scratch + desk.scratch_bytes - CLOCK_BYTES
    deadline = now(pool, timespec) + SLICE_NANOSECONDS
    for done in range(turns.done + 1, turns.total + 1):
        # Every other turn takes its jobs backward, and so starts on the weights that are still in the cache.
        store(desk.counters + MIRRORED, done & 1)
        status = call(turns.lead, desk_address, leg_address, request)
        if status != PAUSED:
            store(desk.counters + MIRRORED, 0)
        if status or request == CANCEL:
            return status
        store(turns_address + 8 * (len(turns) - 1), done)
        if turns.condition:
            copy(timespec, load(desk.bases + 8 * turns.condition), 1)  # a whole word could cross the end of a page
        if done == turns.total or (turns.condition and not load(timespec) & 0xFF):
            break
        for slot in range(turns.slots):
            own, partner = desk.bases + 8 * slot, load(turns.moves + 16 * slot + 8)
            base = load(own)
            store(own, load(desk.bases + 8 * partner) if partner else base + load(turns.moves + 16 * slot))
            if partner:
                store(desk.bases + 8 * partner, base)
        request = START
        if now(pool, timespec) > deadline:
            return BETWEEN_TURNS
    return FINISHED

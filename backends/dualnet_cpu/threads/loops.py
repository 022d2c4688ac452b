"""The native loops in which a run's own thread, the lead, and the helpers it recruits work through a plan.

Each seat owns a share of every step's jobs, so the same core meets the same rows of an image layer after layer.
It takes its own from the front and then others' from the back, so a late or absent helper costs only its share.

Arm reorders plain loads and stores, so each one that another thread reads is published by an atomic that follows it:

| plain writes | published by |
| --- | --- |
| the desk, its words and counters, and a mailbox's `SEAT` | the lead's `POSTED`, which the helper takes |
| a job's results | its addition to `DONE`, which all wait for before the next step |
| a helper's scratch space and its notes of times | its return to `IDLE`, which the lead waits for |
"""

from __future__ import annotations

from typing import NamedTuple

from dualnet_cpu.codegen.native import outer_loop
from dualnet_cpu.codegen.primitives import (
    atomic_add,
    atomic_load,
    call,
    exchange,
    inlined,
    load,
    pause,
    read,
    replace_if,
    store,
)

LINE = 128  # words that different threads write lie this far apart, since CPUs fetch cache lines in pairs
CLOCK_BYTES = 16  # the end of each seat's scratch space holds a timespec


class Step(NamedTuple):
    loop: int
    arguments: int
    jobs: int
    end: int
    """How many of the plan's jobs are done when this step is."""


class Leg(NamedTuple):
    """Consecutive steps of a plan, and what `linker` made of their arguments."""

    template: int
    slots: int
    word_count: int
    steps: int
    """The byte offset of the plan's first `Step` among the words."""
    first: int
    stop: int
    seats: int
    last_shared: int
    """The last step that has more than one job. Helpers leave there, and are free by the time that the lead is."""


class Desk(NamedTuple):
    """The memory of one run."""

    pool: int
    bases: int
    words: int
    scratch: int
    scratch_bytes: int
    times: int
    """Where to note when each step ends, or 0."""
    counters: int


class Pool(NamedTuple):
    """What the process shares: the helpers' mailboxes, and the addresses of functions."""

    size: int
    mailboxes: int
    work: int
    clock_id: int
    ticks_per_second: int
    clock: int
    """See `system.Waiting`."""
    yield_core: int
    acquire_lock: int
    release_lock: int


# The counters of a desk. A claim word for each seat follows them.
DONE, FAILED, LEG, MIRRORED, CLAIMS = 0, LINE, LINE + 8, LINE + 16, 2 * LINE
# A mailbox. Its state is the address of the desk that it is called to, plus one of the tags below.
STATE, SEAT, ASLEEP, LOCK, CLOCK = 0, 8, 16, 24, 32
IDLE, RESERVED, POSTED, WORKING, DISMISSED = range(5)
# What `lead` is asked to do, and what it answers unless a step fails: then it is that step's number plus 1.
START, RESUME, CANCEL = range(3)
FINISHED, PAUSED = 0, -1

SLICE_NANOSECONDS = 100_000_000  # Python hears Ctrl-C this often
_IDLE_NANOSECONDS = 1_000_000  # a helper stays awake this long for the next run
_SPINS_BEFORE_YIELD = 1024
_COUNT_BITS = 20
_COUNT_MASK = (1 << _COUNT_BITS) - 1


@inlined
def now(pool: Pool, timespec: int) -> int:
    """In nanoseconds."""
    if pool.ticks_per_second:
        call(pool.clock, timespec)
        seconds, ticks = divmod(load(timespec), pool.ticks_per_second)
        return seconds * 1_000_000_000 + ticks * 1_000_000_000 // pool.ticks_per_second
    call(pool.clock, pool.clock_id, timespec)
    return load(timespec) * 1_000_000_000 + load(timespec + 8)


@inlined
def _relax(pool: Pool, spins: int) -> int:
    """A long wait may mean that the thread we wait for needs our core."""
    pause()
    if spins >= _SPINS_BEFORE_YIELD and spins % 16 == 0:
        call(pool.yield_core)
    return spins + 1


@inlined
def _claim(word: int, step: int, count: int, from_front: bool) -> int:
    """One of a seat's `count` jobs, or -1. The word holds a step, and how many jobs went from either end."""
    while True:
        seen = atomic_load(word)
        state = max(seen, step << 2 * _COUNT_BITS)
        front, back = state >> _COUNT_BITS & _COUNT_MASK, state & _COUNT_MASK
        if state >> 2 * _COUNT_BITS > step or front + back >= count:
            return -1
        if replace_if(word, seen, state + (1 << _COUNT_BITS if from_front else 1)):
            return front if from_front else count - 1 - back


@outer_loop
def work(desk_address: int, seat: int, deadline: int) -> int:
    desk = read(Desk, desk_address)
    pool, leg = read(Pool, desk.pool), read(Leg, load(desk.counters + LEG))
    done, failed, seats = desk.counters + DONE, desk.counters + FAILED, leg.seats
    scratch, mirrored = desk.scratch + seat * desk.scratch_bytes, load(desk.counters + MIRRORED)
    timespec = scratch + desk.scratch_bytes - CLOCK_BYTES
    for number in range(leg.first, leg.stop):
        step = read(Step, desk.words + leg.steps + 32 * number)
        store(scratch, 0)
        for turn in range(seats):
            if turn and (step.jobs == 1 or atomic_load(done) >= step.end):  # a lone job stays in the lead's cache
                break
            owner = (seat + turn) % seats
            first = (step.jobs * owner + seats - 1) // seats
            count = (step.jobs * (owner + 1) + seats - 1) // seats - first
            finished, late = 0, False
            while count and not late and not atomic_load(failed):
                job = _claim(desk.counters + CLAIMS + owner * LINE, number, count, turn == 0)
                if job < 0:
                    break
                if call(step.loop, step.arguments, first + (count - 1 - job if mirrored else job), scratch):
                    replace_if(failed, 0, number + 1)
                finished += 1
                late = deadline != 0 and now(pool, timespec) > deadline
            if finished and atomic_add(done, finished) + finished == step.end and desk.times:
                store(desk.times + 8 * number + 8, now(pool, timespec))
            if late:
                return PAUSED
        if seat and number >= leg.last_shared:
            break
        spins = 0
        while atomic_load(done) < step.end and not atomic_load(failed):
            spins = _relax(pool, spins)
        if atomic_load(failed):
            return FINISHED
    return FINISHED


@inlined
def _prepare(desk: Desk, leg_address: int) -> None:
    leg = read(Leg, leg_address)
    for at in range(0, 8 * leg.word_count, 8):
        word = load(leg.template + at) + load(desk.bases + 8 * load(leg.slots + at))
        if load(desk.words + at) != word:  # unwritten lines stay in the helpers' caches
            store(desk.words + at, word)
    first = read(Step, desk.words + leg.steps + 32 * leg.first)
    store(desk.counters + DONE, first.end - first.jobs)
    store(desk.counters + FAILED, 0)
    store(desk.counters + LEG, leg_address)
    for seat in range(leg.seats):
        store(desk.counters + CLAIMS + seat * LINE, 0)


@outer_loop
def lead(desk_address: int, leg_address: int, request: int) -> int:
    """Run a leg with whichever helpers are free. After `PAUSED`, the caller must resume or cancel."""
    desk = read(Desk, desk_address)
    pool, seats = read(Pool, desk.pool), read(Leg, leg_address).seats
    if request == START:
        _prepare(desk, leg_address)
    if request == CANCEL:
        exchange(desk.counters + FAILED, -1)
    elif request == START:
        seat = 1
        for mailbox in range(pool.mailboxes, pool.mailboxes + pool.size * LINE, LINE):
            if seat < seats and replace_if(mailbox + STATE, IDLE, desk_address + RESERVED):
                store(mailbox + SEAT, seat)
                exchange(mailbox + STATE, desk_address + POSTED)
                if exchange(mailbox + ASLEEP, 0):
                    call(pool.release_lock, load(mailbox + LOCK))
                seat += 1
    if request != CANCEL:
        start = now(pool, desk.scratch + desk.scratch_bytes - CLOCK_BYTES)
        if desk.times and request == START:
            store(desk.times + 8 * read(Leg, leg_address).first, start)
        if call(pool.work, desk_address, 0, start + SLICE_NANOSECONDS) == PAUSED:
            return PAUSED
    for mailbox in range(pool.mailboxes, pool.mailboxes + (pool.size if seats > 1 else 0) * LINE, LINE):
        replace_if(mailbox + STATE, desk_address + POSTED, IDLE)  # it never arrived
        spins = 0
        while atomic_load(mailbox + STATE) == desk_address + WORKING:
            spins = _relax(pool, spins)
    return max(atomic_load(desk.counters + FAILED), FINISHED)


@outer_loop
def serve(pool_address: int, mailbox: int) -> int:
    """A helper's life: work where it is called, spin a little, then sleep on its lock."""
    pool = read(Pool, pool_address)
    spins, idle_since = 0, now(pool, mailbox + CLOCK)
    while True:
        state = atomic_load(mailbox + STATE)
        if state == DISMISSED:
            return 0
        if state & 7 == POSTED and replace_if(mailbox + STATE, state, state - POSTED + WORKING):
            call(pool.work, state - POSTED, load(mailbox + SEAT), 0)
            exchange(mailbox + STATE, IDLE)
            spins, idle_since = 0, now(pool, mailbox + CLOCK)
        spins = _relax(pool, spins)
        if spins % 16 == 0 and now(pool, mailbox + CLOCK) - idle_since > _IDLE_NANOSECONDS:
            exchange(mailbox + ASLEEP, 1)
            # Whoever clears the flag releases the lock, so a call that comes just now is not lost.
            if atomic_load(mailbox + STATE) == IDLE or not exchange(mailbox + ASLEEP, 0):
                call(pool.acquire_lock, load(mailbox + LOCK), 1)
            spins, idle_since = 0, now(pool, mailbox + CLOCK)


@outer_loop
def dismiss(pool_address: int, mailbox: int) -> int:
    """Tell a helper to end. Returns 0 if it is busy."""
    if not replace_if(mailbox + STATE, IDLE, DISMISSED):
        return 0
    if exchange(mailbox + ASLEEP, 0):
        call(read(Pool, pool_address).release_lock, load(mailbox + LOCK))
    return 1

"""On a device, greedy steps start before the last has ended. The tokens are those that transformers wrote."""

import itertools
import math

import numpy as np
import pytest

import dualnet as dn
from decoders import llama
from decoders.llama import PROMPTS, recorded
from dualnet.backend.rooms import room_of
from dualnet.errors import BackendError, InputError
from dualnet.generation import cache
from dualnet_opencl.plan import executable
from dualnet_opencl.plan.relay import ClRelay
from dualnet_opencl.plan.workspace import MAX_WORKSPACES

LONG, SHORT = PROMPTS["long"], PROMPTS["short"]
pytestmark = pytest.mark.usefixtures("opencl_device")


@pytest.fixture(scope="module")
def writer(folder_of):
    with dn.Generator(folder_of("genai"), backend="opencl") as opened:
        yield opened


@pytest.fixture(autouse=True)
def started(monkeypatch):
    """The tokens that each early start was fed. However busy this machine is, every step counts as quick."""
    fed, start = [], ClRelay.start

    def watched(relay, step, inputs):
        outputs = start(relay, step, inputs)
        fed.extend([inputs[0]] * (outputs is not None))
        return outputs

    monkeypatch.setattr(executable, "_QUICK_SECONDS", math.inf)
    monkeypatch.setattr(ClRelay, "start", watched)
    return fed


def test_nearly_all_steps_start_early_and_grow_one_cache(writer, started):
    assert writer.generate(LONG, 40) == recorded("long")
    assert [token.download().item() for token in started[-37:]] == recorded("long")[2:39]
    assert room_of(writer._idle[0].rows)


def test_a_step_past_the_end_leaves_no_trace(writer):
    want = recorded("long")
    last = next(index for index in range(5, 40) if want[index] not in want[:index])
    assert writer.generate(LONG, 40, stop=want[last]) == want[: last + 1]
    room = room_of(writer._idle[0].rows)
    assert writer._idle[0].tokens == LONG + want[:last]
    assert writer.generate(LONG + want[: last + 1], 5) == want[last + 1 : last + 6]
    assert room_of(writer._idle[0].rows) is room


def test_a_stream_that_is_left_can_be_continued_with_other_tokens(writer, folder_of):
    assert list(itertools.islice(writer.stream(LONG), 6)) == recorded("long")[:6]
    prompt = [*LONG, *recorded("long")[:5], 7]
    assert writer.generate(prompt, 8) == dn.Generator(folder_of("genai"), backend="cpu").generate(prompt, 8)


def test_streams_in_turns_and_a_cache_that_moves(writer, monkeypatch):
    monkeypatch.setattr(cache, "_ROOM_STEP", 1)
    monkeypatch.setattr(cache, "_MOST_SPARE", 0)
    in_turns = zip(writer.stream(LONG, 40), writer.stream(SHORT, 40), strict=True)
    assert list(in_turns) == list(zip(recorded("long"), recorded("short"), strict=True))


@pytest.mark.parametrize("style", ["genai", "standard"])
def test_an_error_comes_at_its_own_token(style, started):
    """A bare file tells its context only by its tables. There the one's plan ends, and the other's kernel fails."""
    prompt, written = np.arange(llama.CONTEXT - 6), []
    want = dn.Generator(llama.model(style), backend="cpu").generate(prompt, 7)
    with dn.Generator(llama.model(style), backend="opencl", crosscheck="off") as opened:
        with pytest.raises(InputError, match="161 tokens may be more than the model's context holds"):
            for token in opened.stream(prompt, 20):
                written.append(token)
        assert written == want and len(started) >= (5 if style == "genai" else 7)
        assert opened.generate(prompt, 7) == want


def test_an_ordinary_run_takes_over_from_a_start_that_fails(writer, monkeypatch):
    calls, enqueue = itertools.count(), executable.ClExecutable.enqueue

    def failing(*arguments):
        outputs = enqueue(*arguments)
        if next(calls) == 4:
            raise BackendError("out of resources")
        return outputs

    monkeypatch.setattr(executable.ClExecutable, "enqueue", failing)
    assert writer.generate(LONG, 12) == recorded("long")[:12] and next(calls) > 5


def test_streams_that_wait_hold_only_a_few_workspaces(writer, started):
    streams = [writer.stream(SHORT, 40) for _ in range(MAX_WORKSPACES + 3)]
    assert [list(itertools.islice(stream, 6)) for stream in streams] == [recorded("short")[:6]] * len(streams)
    assert len(writer.network._engine.backend._relays) == MAX_WORKSPACES
    for stream in streams:
        stream.close()
    started.clear()
    assert writer.generate(SHORT, 10) == recorded("short")[:10] and len(started) >= 7


def test_closing_ends_a_stream(folder_of):
    opened = dn.Generator(folder_of("genai"), backend="opencl", crosscheck="off")
    stream = opened.stream(LONG)
    assert list(itertools.islice(stream, 5)) == recorded("long")[:5]
    opened.close()
    with pytest.raises(InputError, match="closed"):
        next(stream)

import os
import signal
from collections import Counter

import pytest

from fuzzing import mutate
from fuzzing.targets import TARGETS


@pytest.mark.parametrize("kind", ["onnx", "reproducer", "tuning"])
def test_the_files_are_sound_before_they_are_damaged(kind):
    target = TARGETS[kind]
    assert target.seeds
    for seed in target.seeds:
        target.read(target.sound(seed), seed, ["reference"])


def test_damaged_files_run_or_raise_our_error():
    results = list(mutate.outcomes(range(800), native=False))
    assert [(name, detail) for _, name, _, outcome, detail in results if outcome == "failed"] == []
    tally = Counter((kind, outcome) for kind, _, _, outcome, _ in results)
    assert all(tally[kind, "ran"] and tally[kind, "refused"] for kind in mutate.KINDS), tally


def dying_child(numbers, seed, kinds, native, pipe):
    for number in numbers:
        pipe.send(("onnx", str(number), b""))
        if number in (1, 2):
            os.kill(os.getpid(), signal.SIGKILL if number == 1 else signal.SIGPROF)
        pipe.send(("ran", ""))


def test_a_crash_and_a_hang_are_reported_and_the_run_goes_on():
    results = [(name, outcome, detail) for _, name, _, outcome, detail in mutate.outcomes(range(4), child=dying_child)]
    assert results == [
        ("0", "ran", ""),
        ("1", "failed", "it crashed with status -9"),
        ("2", "failed", "it hung"),
        ("3", "ran", ""),
    ]

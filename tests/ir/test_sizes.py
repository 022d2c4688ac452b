"""Free sizes against Python's own integers: wherever the guards hold, a program gives the same numbers."""

import itertools
import math
import operator
import random

import numpy as np
import pytest

from dualnet.backend.strides import Buffer
from dualnet.ir import sizes
from dualnet.ir.sizes import Binding, Scope, evaluator, range_test
from dualnet.memory import assign_offsets

STEPS = [
    operator.add,
    operator.sub,
    lambda a, b: a * b % 1000,
    lambda a, b: a * b if abs(a) < 99 else a,
    lambda a, b: a // b if b else a,
    lambda a, b: a % b if b else a,
    lambda a, b: (a + 1) // 2,
    lambda a, b: -(-a // 3) * 3,
    lambda a, b: (2 * a - 5) // -4,
    lambda a, b: a + 1 if a == b else a,
    lambda a, b: a // 2 if a % 2 == 0 else b,
    lambda a, b: a if 2 * (a // 2) == b else b,
    lambda a, b: b if a * b == 2 * b * b else a,
    lambda a, b: int(a > b) + b,
    lambda a, b: math.floor(a * 0.7 + b / 3),
    lambda a, b: np.int64(3) * a - np.int32(1),
    lambda a, b: len(range(a % 2)) + b,
    lambda a, b: sizes.deferred(divmod)(a, 5)[1],
    min,
    sizes.smallest,
    sizes.largest,
]


def compute(seed, *numbers):
    rng, numbers = random.Random(seed), [*numbers, 2, 3]
    for _ in range(8):
        numbers.append(sizes.whole(rng.choice(STEPS)(rng.choice(numbers), rng.choice(numbers))))
    return numbers


def test_programs_agree_with_plain_numbers_wherever_their_guards_hold():
    served = 0
    for seed in range(400):
        scope, hints = Scope(), random.Random(seed).choices([2, 3, 4, 4, 8, 9], k=3)
        results = compute(seed, *map(scope.free_size, hints))
        holds, evaluate = range_test(scope), evaluator(results + scope.normal(results))
        assert holds(*hints)
        for request in itertools.product([2, 3, 4, 8, 9], repeat=3):
            if holds(*request):
                served += 1
                assert evaluate(Binding(request)) == compute(seed, *request) * 2, (seed, request)
                assert Binding(request).resolve(results) == compute(seed, *request)
    assert served > 400 * 125 / 3


def test_equal_sizes_are_recognised_without_a_guard():
    scope = Scope()
    n, t = scope.free_size(5), scope.free_size(7)
    halve = lambda size: (size + 2 - 3) // 2 + 1  # noqa: E731
    assert halve(halve(n)) == -(-n // 4)
    assert (n * t * 12 + n * 12) // (t + 1) == 12 * n
    assert n * t > 1
    assert np.int64(1) < np.int32(2) * n
    assert 2 * n != 2 * t + 1
    assert not sizes.same(n, t)
    assert not scope.guards


def test_an_equality_is_learnt():
    scope = Scope()
    past, new, total = map(scope.free_size, (5, 2, 7))
    half = total // 2
    assert past + new == total
    assert sizes.same(half, (past + new) // 2)
    assert len(scope.guards) == 1


@pytest.mark.parametrize("use", [int, float, hash, range, np.arange, np.array, np.sqrt, lambda n: np.ones(2) * n])
def test_what_cannot_be_followed_pins(use):
    scope = Scope()
    assert np.array_equal(use(n := scope.free_size(5)), use(5))
    assert not sizes.is_free(n + 1) or not range_test(scope)(6)
    assert [range_test(scope)(size) for size in (4, 5, 6)] == [False, True, False]


def test_a_built_plan_cannot_be_narrowed():
    scope = Scope()
    n = scope.free_size(5)
    scope.close()
    with pytest.raises(AssertionError, match="after its plan"):
        int(n)


@pytest.mark.parametrize("seed", range(5))
def test_buffers_of_free_sizes_never_overlap(seed):
    rng, scope = random.Random(seed), Scope()
    n, t = scope.free_size(5), scope.free_size(7)
    buffers = []
    for first in range(40):
        nbytes = rng.randint(1, 99) * rng.choice([1, n, t, n * t, t * t])
        buffers.append(Buffer("arena", nbytes, first=first, last=first + rng.randint(0, 6)))
    (total,) = assign_offsets(buffers, 64)
    assert not scope.guards
    for request in [(2, 2), (900, 3), (3, 900)]:
        size, *spans = Binding(request).resolve([total, *((x.offset, x.offset + x.nbytes) for x in buffers)])
        assert all(start % 64 == 0 and end <= size for start, end in spans)
        for (a, one), (b, other) in itertools.combinations(zip(buffers, spans, strict=True), 2):
            assert a.last < b.first or one[1] <= other[0] or other[1] <= one[0]


def test_bounds_on_one_sum_merge_into_the_tightest():
    scope = Scope()
    n, t = scope.free_size(4), scope.free_size(5)

    def answers(n, t):
        return [n * t <= 90, n * t >= 8, n * t <= 40, n * t != 24, n * t <= 60, n * t >= 12, n * t != 30, n - t < 3]

    planned, holds = answers(n, t), range_test(scope)
    for request in itertools.product(range(2, 12), repeat=2):
        assert holds(*request) == (answers(*request) == planned), request

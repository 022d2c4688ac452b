import itertools

import numpy as np
import pytest

from dualnet.backend.strides import Buffer, dense_strides, reshape_strides
from dualnet.memory import assign_offsets


@pytest.mark.parametrize("capacity", [np.inf, 3000])
def test_living_buffers_never_overlap(capacity):
    rng = np.random.default_rng(0)
    buffers = [
        Buffer("arena", int(rng.integers(1, 1000)), first=first, last=first + int(rng.integers(0, 12)))
        for first in rng.integers(0, 100, 300).tolist()
    ]
    sizes = assign_offsets(buffers, 64, capacity)
    assert max(sizes) <= capacity
    assert all(x.offset % 64 == 0 and x.offset + x.nbytes <= sizes[x.index] for x in buffers)
    for a, b in itertools.combinations(buffers, 2):
        if a.index == b.index and a.first <= b.last and b.first <= a.last:
            assert a.offset + a.nbytes <= b.offset or b.offset + b.nbytes <= a.offset


def test_a_chain_needs_room_for_two():
    assert assign_offsets([Buffer("arena", 640, first=i, last=i + 1) for i in range(50)], 64) == [1280]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("target", [(24,), (6, 4), (2, 12), (2, 1, 3, 2, 2), (4, 6)])
def test_a_reshape_is_a_view_exactly_where_numpy_makes_one(order, target):
    array = np.arange(24, dtype=np.int8).reshape([(2, 3, 4)[axis] for axis in order]).transpose(np.argsort(order))
    strides, reshaped = reshape_strides((2, 3, 4), dense_strides((2, 3, 4), order), target), array.reshape(target)
    assert (strides is not None) == np.shares_memory(array, reshaped)
    if strides is not None:
        np.testing.assert_array_equal(np.lib.stride_tricks.as_strided(array, target, strides), reshaped)

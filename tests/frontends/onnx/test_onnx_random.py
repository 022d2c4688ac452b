"""Random ops."""

import numpy as np
import pytest

from dualnet.frontends.ops.random import threefry
from dualnet.ir.expr import trace
from frontends.onnx.build import declare, floats, graph, load, model, node, run, single
from graphs import assert_close

COUNT = 40_000
MARGIN = 4.5 / np.sqrt(COUNT)
"""Of a mean of `COUNT` draws, in standard deviations of one draw."""


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [
        ((0, 0), (0, 0), [0x6B200159, 0x99BA4EFE]),
        ((0xFFFFFFFF,) * 2, (0xFFFFFFFF,) * 2, [0x1CB996FC, 0xBB002BE7]),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), [0xC4923A9C, 0x483DF7A0]),
    ],
)
def test_the_generator_gives_the_published_answers(key, counter, expected):
    words = [np.array(word, np.uint32) for word in (*key, *counter)]
    halves = (trace(lambda *w, i=i: threefry(w[:2], w[2:])[i], [words[0].dtype] * 4) for i in (0, 1))
    assert [int(half.evaluate(words)) for half in halves] == expected


def test_distributions():
    (uniform,) = run(*single("RandomUniform", shape=[COUNT], low=2.0, high=5.0))
    (normal,) = run(*single("RandomNormalLike", np.zeros(COUNT, np.int8), mean=1.0, scale=3.0, dtype=1))
    (coins,) = run(*single("Bernoulli", np.full(COUNT, 0.2, np.float32)))
    (classes,) = run(*single("Multinomial", floats([0, -np.inf, np.log(3)]), sample_size=COUNT))
    kept, mask = run(*single("Dropout", np.ones(COUNT, np.float32), np.float32(0.75), np.array(True), outputs=2))
    assert 2 <= uniform.min() <= uniform.max() <= 5
    events = [
        (uniform < 2.3, 0.1),
        (uniform < 4.1, 0.7),
        (normal < 1, 0.5),
        (normal < 4, 0.8413),
        (normal < -5, 0.0228),
    ]
    for happened, chance in [*events, (coins, 0.2), (classes == 2, 0.75), (classes == 1, 0), (mask, 0.25)]:
        assert abs(happened.mean() - chance) <= MARGIN * np.sqrt(chance * (1 - chance))
    np.testing.assert_array_equal(kept, mask * 4)


def two_nodes(**attributes):
    return model([node("RandomNormal", "", name, shape=[5, 7], **attributes) for name in "ab"], {}, "a,b")


def draws(proto, backend="reference", **options):
    with load(proto, backend, **options) as net:
        return np.array([list(net.run().values()) for _ in range(2)])


def test_every_backend_draws_the_same_numbers(native_backend):
    assert_close(draws(two_nodes(), native_backend, strict=True), draws(two_nodes()))


def test_numbers_differ_by_seed_node_and_run():
    everything = [draws(two_nodes()), draws(two_nodes(), seed=1), draws(two_nodes(seed=0.5))]
    assert np.unique(everything).size == np.size(everything)
    np.testing.assert_array_equal(draws(two_nodes(seed=0.5), seed=9), everything[2])


def test_each_turn_of_a_loop_draws_anew():
    body = graph([node("RandomUniform", "", "u", shape=[3])], {"i": None, "c": None}, [declare("c"), declare("u")])
    numbers = draws(model([node("Loop", "n", body=body)], {}, "y", {"n": np.array(4)}))
    assert np.unique(numbers).size == 2 * 4 * 3

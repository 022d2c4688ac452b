"""What exporters spell out around attention becomes one step, and what only resembles it keeps its meaning."""

import pytest

from dualnet.ops.reduction import Softmax
from graphs import assert_close, compute, network, random

HEADS, GROUPS, NEW, PAST, DEPTH = 4, 2, 3, 5, 8


def layer(turned=DEPTH, cap=0, merged=False, recast=False, lone=False, tiled=False, swapped=False, own_angles=False):
    def rotated(b, x, cos, sin):
        part = b.narrow(x, 3, 0, turned)
        lower, upper = (b.narrow(part, 3, start, turned // 2) for start in (0, turned // 2))
        other = b.concat([b.map("neg", lower), upper] if swapped else [b.map("neg", upper), lower], 3)
        part = b.map("add", b.map("mul", part, cos), b.map("mul", sin, other))
        return b.concat([part, b.narrow(x, 3, turned, DEPTH - turned)], 3)

    def repeated(b, x):
        if lone:
            return b.broadcast(x, (2, HEADS, *x.shape[2:]))
        spread = b.broadcast(b.unsqueeze(x, 1 if tiled else 2), (2, GROUPS, HEADS // GROUPS, *x.shape[2:]))
        return b.reshape(spread, (2, HEADS, *x.shape[2:]))

    def function(b, q, k, v, past_k, past_v, cos, sin):
        q, k = rotated(b, q, cos, sin), rotated(b, k, *((sin, cos) if own_angles else (cos, sin)))
        present = b.concat([past_k, k], 2), b.concat([past_v, v], 2)
        k, v = (repeated(b, x) for x in present)
        k = b.transpose(b.reshape(k, (-1, PAST + NEW, DEPTH)), (0, 2, 1)) if merged else b.transpose(k, (0, 1, 3, 2))
        scores = b.map("mul", b.matmul(q, b.reshape(k, (2, HEADS, DEPTH, -1))), 0.3)
        scores = b.map("mul", b.map("tanh", b.map("div", scores, cap)), cap) if cap else scores
        weights = b.cast(b.add(Softmax(3), b.widen(scores)), v.dtype)
        return b.matmul(weights, v), *present

    groups = 1 if lone else GROUPS
    shapes = [(2, HEADS, NEW, DEPTH), *[(2, groups, NEW, DEPTH)] * 2, *[(2, groups, PAST, DEPTH)] * 2]
    shapes += [(2, 1, NEW, turned)] * 2
    return function, [random(shape, "e" if recast else "f", seed) for seed, shape in enumerate(shapes)]


def steps_of(**spelling):
    function, arrays = layer(**spelling)
    net, feeds = network(function, *arrays, outputs=3, backend="cpu", strict=True)
    plain = compute(function, *arrays, outputs=3, backend="reference", optimize=False)
    for got, want in zip(net.run(feeds).values(), plain, strict=True):
        assert_close(got, want, 2e-3 if spelling.get("recast") else 3e-6)
    return [step.op for step in net.explain(feeds).steps]


@pytest.mark.parametrize(
    "spelling", [{}, {"turned": 4}, {"cap": 2.0}, {"merged": True}, {"recast": True}, {"lone": True}], ids=str
)
def test_it_is_one_step(spelling):
    assert steps_of(**spelling) == ["Attention"]


@pytest.mark.parametrize("difference", ["tiled", "swapped", "own_angles"])
def test_a_near_miss_is_left_outside(difference):
    steps = steps_of(**{difference: True})
    assert steps.count("Attention") == 1 < len(steps)

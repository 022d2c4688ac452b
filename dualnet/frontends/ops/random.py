"""Random numbers from a counter-based generator, so that every backend draws the same ones in any order.

The generator is Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011). Its key is the seed and the run's
number, and its counter is the element's index and the node's stream. It needs only 32-bit sums, shifts and XOR, so it
is an ordinary elementwise expression.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from dualnet.errors import ModelError, UnsupportedError
from dualnet.frontends.ops.indexing import iota
from dualnet.ir.expr import F32, Term, call
from dualnet.ir.graph import Shape, Value
from dualnet.ops.builder import Builder
from dualnet.ops.reduction import ArgReduce

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA


def threefry(key: tuple[Term, Term], counter: tuple[Term, Term | int]) -> tuple[Term, Term]:
    keys = (*key, key[0] ^ key[1] ^ _KEY_PARITY)
    x, y = keys[0] + counter[0], keys[1] + counter[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = (y << bits | y >> 32 - bits) ^ x
        x, y = x + keys[group % 3], y + keys[(group + 1) % 3] + group
    return x, y


def draw(b: Builder, state: Value, shape: Shape, stream: int, transform: Callable[[Term, Term], Term]) -> Value:
    """`transform(u, v)` of two uniform float32 numbers for each element. They lie strictly between 0 and 1.

    `state` is the program's `RANDOM_STATE`.
    """
    if any(size < 0 for size in shape):
        raise ModelError(f"the shape {list(shape)} has a negative size")
    b.limits.check_tensor(shape, F32)
    if math.prod(shape) > 1 << 32:
        raise UnsupportedError("one node cannot draw more than 2**32 numbers")
    rows, columns = math.prod(shape[:-1]), math.prod(shape[-1:])  # so that no table is as large as the tensor
    firsts = b.map("mul", b.reshape(iota(b, rows), (*shape[:-1], 1)[: len(shape)]), columns)
    counters = b.cast(b.map("add", firsts, b.reshape(iota(b, columns), shape[-1:])), np.uint32)

    def generate(counter: Term, seed: Term, run: Term, number: Term) -> Term:
        return transform(*(((bits >> 9).cast(F32) + 0.5) * 2**-23 for bits in threefry((seed, run), (counter, number))))

    seed, run = (b.squeeze(b.narrow(state, 0, index, 1), 0) for index in (0, 1))
    return b.map(generate, counters, seed, run, stream)


def normal(u: Term, v: Term) -> Term:
    """The Box-Muller transform."""
    return call("sqrt", call("log", u) * -2) * call("cos", v * math.tau)


def multinomial(b: Builder, state: Value, logits: Value, count: int, stream: int) -> Value:
    """`count` int64 classes for each row of logits, as the largest of each logit plus Gumbel noise."""
    if logits.rank != 2:
        raise ModelError(f"the logits need two axes, but are {logits}")
    noise = draw(b, state, (logits.shape[0], count, logits.shape[1]), stream, lambda u, _: call("log", -call("log", u)))
    return b.squeeze(b.add(ArgReduce(2, "max"), b.map("sub", b.unsqueeze(b.cast(logits, F32), 1), noise)), 2)

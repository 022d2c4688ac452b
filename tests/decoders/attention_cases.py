"""Attention nodes that between them have every feature, and what each must give, worked out one query at a time."""

from dataclasses import dataclass

import numpy as np

from dualnet.ops.attention import Attention, Operands
from graphs import assert_close, network, random


@dataclass
class Case:
    op: Attention
    x: Operands

    def build(self, b, *inputs):
        return tuple(b.add_many(self.op, *inputs))

    def network(self, build=None, **options):
        return network(build or self.build, *self.x.given(), outputs=3 if self.op.cache else 1, **options)

    def check(self, build=None, **options):
        net, feeds = self.network(build, **options)
        with net:
            for got, want in zip(net.run(feeds).values(), expected(self.op, self.x), strict=True):
                assert_close(got, want.astype(got.dtype), 2e-3 if got.dtype == np.float16 else 3e-6)
            return net.explain(feeds)


def case(m, *, new=None, past=0, heads=(6, 2), sizes=(16, 16), angles=None, spans=None, mask=None, dtype="f", **fields):
    """`angles` are how many members and pairs have one. What is not valid holds NaN."""
    new, (depth, width), groups = new or m, sizes, heads[1]
    op = Attention(depth**-0.5, spanned=bool(spans), zero_unseeing_rows=True, **fields)
    shapes = [(2, heads[0], m, depth), (2, groups, depth, new), (2, groups, new, width)]
    shapes += [(2, groups, past, size) if past else None for size in sizes]
    shapes += [angles and (2, angles[0], m, angles[1])] * 2 + [None, mask]
    x = Operands(*(shape and random(shape, dtype, seed) for seed, shape in enumerate(shapes)))
    if mask:
        x.mask[random(mask, seed=9) > 0.8] = -np.inf
    for sequence, (first, length) in enumerate(spans or ()):
        if past:
            x.past_keys[sequence, :, first:] = x.past_values[sequence, :, first:] = np.nan
        elif not op.cache:
            x.keys[sequence, :, :, length:] = x.values[sequence, :, length:] = np.nan
    return Case(op, x._replace(spans=np.array(spans) if spans else None))


GROWING = {"cache": "growing", "ahead": 0, "pairing": "halves"}
CASES = {
    "token": case(1, past=130, angles=(1, 8), **GROWING),
    "token_halves": case(1, past=70, heads=(7, 1), sizes=(64, 64), angles=(1, 32), dtype="e", **GROWING),
    "token_long": case(1, past=600, heads=(2, 1), sizes=(8, 76), cache="growing", behind=300, mask=(2, 1, 1, 601)),
    "few_padded": case(
        3,
        past=80,
        sizes=(22, 10),
        angles=(2, 9),
        spans=[(63, 66), (5, 7)],
        cache="fixed",
        pairing="neighbours",
        cap=2.0,
    ),
    "few_blind": case(2, new=67, heads=(2, 2), spans=[(-1, 1), (65, 67)], ahead=0, mask=(2, 1)),
    "prompt": case(53, angles=(2, 8), cache="new", ahead=0, pairing="halves"),
    "prompt_halves": case(70, past=9, heads=(4, 2), sizes=(64, 64), angles=(1, 32), dtype="e", behind=20, **GROWING),
    "piece": case(50, past=75, sizes=(12, 20), angles=(1, 5), behind=9, cap=1.5, mask=(50, 125), **GROWING),
    "piece_padded": case(7, past=33, spans=[(33, 40), (0, 3)], cache="growing", ahead=0),
    "piece_halves": case(
        130,
        past=140,
        heads=(2, 1),
        sizes=(72, 72),
        spans=[(140, 270), (3, 90)],
        dtype="e",
        cache="growing",
        cap=3.0,
        ahead=0,
    ),
    "many_blind": case(100, new=60, heads=(2, 1), spans=[(-70, 30), (0, 0)], behind=5, ahead=2),
}


def turned(row, x, sequence, position, pairing):
    result = row.copy()
    for pair in range(x.cos.shape[3] if pairing else 0):
        i, j = (pair, pair + x.cos.shape[3]) if pairing == "halves" else (2 * pair, 2 * pair + 1)
        cos, sin = (table[sequence, :, position, pair] for table in (x.cos, x.sin))
        result[i], result[j] = row[i] * cos[0] - row[j] * sin[0], row[j] * cos[-1] + row[i] * sin[-1]
    return result


def expected(op, x):
    x = Operands(*(array if array is None or array.dtype.kind != "f" else array.astype(float) for array in x))
    (batch, heads, m, depth), (_, groups, new, width) = x.queries.shape, x.values.shape
    past = 0 if x.past_keys is None else x.past_keys.shape[2]
    n = past if op.cache == "fixed" else past + new
    y, keys, values = (
        np.zeros((batch, *shape)) for shape in ((heads, m, width), (groups, n, depth), (groups, n, width))
    )
    for s in range(batch):
        first, length = x.spans[s] if op.spanned else (n - m, n)
        place = first if op.spanned and op.cache else past
        if past:
            keys[s, :, :place], values[s, :, :place] = x.past_keys[s, :, :place], x.past_values[s, :, :place]
        for g, i in np.ndindex(groups, new):
            keys[s, g, place + i] = turned(x.keys[s, g, :, i], x, s, i, op.pairing)
            values[s, g, place + i] = x.values[s, g, i]
        for h, i in np.ndindex(heads, m):
            seen = np.arange(max(first + i - op.behind, 0), min(first + i + op.ahead + 1, length))
            scores = keys[s, h * groups // heads, seen] @ turned(x.queries[s, h, i], x, s, i, op.pairing) * op.scale
            scores = op.cap * np.tanh(scores / op.cap) if op.cap else scores
            powers = np.exp(
                scores if x.mask is None else scores + np.broadcast_to(x.mask, (*y.shape[:3], n))[s, h, i, seen]
            )
            y[s, h, i] = powers @ values[s, h * groups // heads, seen] / (powers.sum() or 1)
    return [y, keys, values] if op.cache else [y]

"""Random numbers, from the generator that every backend shares. They are not LiteRT's numbers."""

from __future__ import annotations

import zlib

from dualnet.frontends.ops import random
from dualnet.frontends.tflite.attributes import LONG, builtin
from dualnet.frontends.tflite.registry import Node, lowers, sizes
from dualnet.ir.graph import Value
from dualnet.ops.builder import Builder

_SEEDS = builtin(114, seed=LONG, second_seed=LONG)


def _stream(node: Node) -> int:
    """As in TensorFlow, nodes with the same seeds draw the same numbers, and those without draw their own."""
    seeds = (node["seed"], node["second_seed"])
    return zlib.crc32(repr(seeds if any(seeds) else node.name).encode())


@lowers("RANDOM_UNIFORM RANDOM_STANDARD_NORMAL", _SEEDS, "random")
def draw(b: Builder, node: Node, state: Value, shape: Value) -> Value:
    transform = (lambda u, _: u) if node.kind == "RANDOM_UNIFORM" else random.normal
    return random.draw(b, state, tuple(sizes(b, shape, "the shape")), _stream(node), transform)


@lowers("MULTINOMIAL", _SEEDS, "random")
def multinomial(b: Builder, node: Node, state: Value, logits: Value, count: Value) -> Value:
    drawn = random.multinomial(b, state, logits, sizes(b, count, "the number of samples", 1)[0], _stream(node))
    return b.cast(drawn, node.dtype())

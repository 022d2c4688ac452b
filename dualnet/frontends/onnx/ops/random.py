"""Random ops. A node's `seed` takes the place of the network's; either way, each run draws new numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from dualnet.frontends.onnx.ops.common import read_number, scalar
from dualnet.frontends.onnx.registry import Ints, op
from dualnet.frontends.ops.random import draw, multinomial, normal
from dualnet.ir.expr import F32, I32, Term, where
from dualnet.ir.graph import Value
from dualnet.ops.builder import Builder

Seed = float | None
Transform = Callable[[Term, Term], Term]


def _seeded(b: Builder, state: Value, seed: Seed) -> Value:
    if seed is None:
        return state
    bits = seed % (1 << 32) if isinstance(seed, int) else np.float32(seed).view(np.uint32)
    return b.concat([b.constant([bits], np.uint32), b.narrow(state, 0, 1, 1)], 0)


def _uniform(*, high: float = 1.0, low: float = 0.0) -> Transform:
    return lambda u, _: u * (high - low) + low


def _normal(*, mean: float = 0.0, scale: float = 1.0) -> Transform:
    return lambda u, v: normal(u, v) * scale + mean


def _register_distribution(name: str, distribution: Callable[..., Transform]) -> None:
    @op(name, forwards_to=[distribution])
    def of_shape(
        b: Builder, state: Value, *, shape: Ints, dtype: np.dtype = F32, seed: Seed = None, stream: int, **law: Any
    ) -> Value:
        return b.cast(draw(b, _seeded(b, state, seed), shape, stream, distribution(**law)), dtype)

    @op(f"{name}Like", forwards_to=[distribution])
    def like(
        b: Builder, state: Value, x: Value, *, dtype: np.dtype | None = None, seed: Seed = None, stream: int, **law: Any
    ) -> Value:
        dtype = x.dtype if dtype is None else dtype
        return of_shape(b, state, shape=x.shape, dtype=dtype, seed=seed, stream=stream, **law)


_register_distribution("RandomUniform", _uniform)
_register_distribution("RandomNormal", _normal)


@op("Bernoulli")
def bernoulli(
    b: Builder, state: Value, chance: Value, *, dtype: np.dtype | None = None, seed: Seed = None, stream: int
) -> Value:
    noise = draw(b, _seeded(b, state, seed), chance.shape, stream, _uniform())
    return b.cast(b.map("lt", noise, b.cast(chance, F32)), chance.dtype if dtype is None else dtype)


@op("Multinomial")
def sample_classes(
    b: Builder,
    state: Value,
    logits: Value,
    *,
    dtype: np.dtype = I32,
    sample_size: int = 1,
    seed: Seed = None,
    stream: int,
) -> Value:
    return b.cast(multinomial(b, _seeded(b, state, seed), logits, sample_size, stream), dtype)


@op("Dropout", since=7)
def dropout_for_inference(b: Builder, x: Value, *, ratio: float = 0.5, version: int) -> tuple[Value, Value]:
    """Before opset 12 the op has no training mode, so nothing is dropped whatever the ratio."""
    return x, b.broadcast(b.constant(1, x.dtype if version < 10 else bool), x.shape)


@op("Dropout", since=12)
def dropout(
    b: Builder,
    state: Value,
    x: Value,
    ratio: Value | None = None,
    training: Value | None = None,
    *,
    seed: int | None = None,
    stream: int,
    version: int,
) -> tuple[Value, Value]:
    if training is None or not read_number(b, training):
        return dropout_for_inference(b, x, version=version)
    share = b.constant(0.5, F32) if ratio is None else b.cast(scalar(b, ratio), F32)
    kept = b.map("le", share, draw(b, _seeded(b, state, seed), x.shape, stream, _uniform()))
    return b.cast(b.map(lambda k, v, p: where(k, v / (1 - p).cast(v.dtype), 0), kept, x, share), x.dtype), kept

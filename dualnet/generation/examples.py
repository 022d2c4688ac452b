"""Feeds for a decoder's own inputs, so that explaining or checking it needs none made by hand."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dualnet.generation.roles import LOGITS, TOKENS, Roles, Slot
from dualnet.limits import Limits
from dualnet.network import Network
from dualnet.ops.builder import Builder

Feeds = dict[str, np.ndarray]
_LENGTH, _TOKENS = 12, 100  # any context is that long, and any vocabulary that large


def example_feeds(
    network: Network, roles: Roles, prompt: Sequence[int] | None, others: Mapping[str, Any]
) -> tuple[Feeds, Feeds]:
    """Those of a prompt, which is made up if None, and those of the token after it, with the cache that it leaves."""
    if prompt is None:
        prompt = np.random.default_rng(0).integers(roles.vocabulary or _TOKENS, size=_LENGTH).tolist()

    def feeds(tokens: Sequence[int], held: int, pasts: Feeds) -> Feeds:
        b = Builder(Limits())
        derived = {name: b.read(roles.derive(b, name, held, len(tokens))).copy() for name in roles.derived}
        return {TOKENS: np.array([tokens], roles.inputs[TOKENS].dtype), **derived, **pasts, **others}

    def first_feeds(slots: Iterable[Slot]) -> Feeds:
        return feeds(tokens, 0, {slot.past: np.zeros(slot.shape(0), roles.dtype) for slot in slots})

    tokens = prompt[: roles.most_new(0)]
    results = network.run(first_feeds(roles.slots))
    likeliest = results[LOGITS].reshape(-1, results[LOGITS].shape[-1])[-1].argmax()
    second = feeds([int(likeliest)], len(tokens), {slot.past: results[slot.present] for slot in roles.slots})
    return first_feeds(slot.like(results[slot.present].shape) for slot in roles.slots), second

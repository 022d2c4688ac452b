"""What a file holds, as each frontend tells it without judging whether it can run."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple


class Declared(NamedTuple):
    name: str
    type: str
    shape: tuple[int | str | None, ...] | None


class Weight(NamedTuple):
    type: str
    values: int
    nbytes: int


@dataclass(frozen=True)
class Summary:
    facts: dict[str, str]
    """The format, and what else describes the whole file."""
    inputs: list[Declared]
    outputs: list[Declared]
    ops: Counter[str]
    """Those of subgraphs and functions count once each."""
    weights: list[Weight]

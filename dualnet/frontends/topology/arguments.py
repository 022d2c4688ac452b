"""Checks the parameters of primitives, and brings each into one form."""

from __future__ import annotations

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np

from dualnet.errors import ModelError

_LARGEST = (1 << 31) - 1


def _items(value: Any) -> list[Any]:
    """The items of a sequence, or a lone value as a list of one."""
    if isinstance(value, np.ndarray):
        return value.ravel().tolist()
    return list(value) if isinstance(value, Collection) and not isinstance(value, str) else [value]


def wholes(name: str, value: Any, least: int, count: int | None = None) -> tuple[int, ...]:
    items = _items(value)
    if count not in (None, len(items)):
        raise ModelError(f"{name} needs {count} {'number' if count == 1 else 'numbers'}, but is {value!r}")
    if not all(isinstance(item, Integral) and least <= int(item) <= _LARGEST for item in items):
        raise ModelError(f"{name} takes 32-bit whole numbers of {least} or more, not {value!r}")
    return tuple(map(int, items))


def whole(name: str, value: Any, least: int) -> int:
    return wholes(name, value, least, 1)[0]


def pair(name: str, value: Any, least: int) -> tuple[int, ...]:
    """`(y, x)`, from two numbers or one."""
    return wholes(name, (value, value) if isinstance(value, Real) else value, least, 2)


def reals(name: str, value: Any, positive: bool = False) -> tuple[float, ...]:
    items = _items(value)
    if not all(isinstance(item, Real) and not math.isnan(item) for item in items):
        raise ModelError(f"{name} takes numbers, not {value!r}")
    if positive and not all(0 < item < math.inf for item in items):
        raise ModelError(f"{name} must be positive and finite, not {value!r}")
    return tuple(map(float, items))


def real(name: str, value: Any, positive: bool = False) -> float:
    if len(items := reals(name, value, positive)) != 1:
        raise ModelError(f"{name} needs one number, but is {value!r}")
    return items[0]


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise ModelError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ModelError(f"unknown {name} {value!r}; choose from {', '.join(choices)}")
    return value


def axis_index(value: Any, rank: int) -> int:
    """An axis that is named by its letter, or by its number as in NumPy."""
    index = int(value) if isinstance(value, Integral) else "bfyx".index(choice("axis", value, tuple("bfyx")))
    if not -rank <= index < rank:
        raise ModelError(f"a tensor of {rank} axes has no axis {value!r}")
    return index % rank

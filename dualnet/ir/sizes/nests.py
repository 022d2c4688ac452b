"""Looks into the tuples, lists, frozen dataclasses and partial functions in which sizes lie.

A large dataclass that never has any can say `holds_sizes = False`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any


def _tuple(*items: Any) -> tuple[Any, ...]:
    return items


def _list(*items: Any) -> list[Any]:
    return list(items)


def opened(nest: Any) -> tuple[Callable[..., Any], Sequence[Any]] | None:
    """For a container, what makes one like it, and the items to make it from."""
    kind: Any = type(nest)
    open_up = _opener(kind)
    return open_up and open_up(nest)


@cache
def _opener(kind: Any) -> Any:
    if issubclass(kind, tuple | list):
        make = {tuple: _tuple, list: _list}.get(kind, kind)
        return lambda nest: (make, nest)
    if kind is partial:
        return lambda nest: (partial(partial, **nest.keywords) if nest.keywords else partial, (nest.func, *nest.args))
    if (
        hasattr(kind, "__dataclass_params__")
        and kind.__dataclass_params__.frozen
        and getattr(kind, "holds_sizes", True)
    ):
        names = [field.name for field in dataclasses.fields(kind) if field.init]
        return lambda nest: (kind, [getattr(nest, name) for name in names])
    return None


def leaves(nest: Any, kind: type) -> Iterator[Any]:
    if isinstance(nest, kind):
        yield nest
    elif parts := opened(nest):
        for item in parts[1]:
            if type(item) is not int:
                yield from leaves(item, kind)


def replaced(nest: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """The nest with each leaf of that kind replaced. What has not changed is not copied."""
    if isinstance(nest, kind):
        return replace(nest)
    if (parts := opened(nest)) is None:
        return nest
    make, items = parts
    new = [item if type(item) is int else replaced(item, kind, replace) for item in items]
    return nest if all(a is b for a, b in zip(new, items, strict=True)) else make(*new)

"""Looks into the tuples, lists, frozen dataclasses and partial functions in which sizes lie."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

_Opener = Callable[[Any], tuple[Callable[..., Any], Sequence[Any]]]


def _tuple(*items: Any) -> tuple[Any, ...]:
    return items


def _list(*items: Any) -> list[Any]:
    return list(items)


@cache
def opener(kind: Any) -> _Opener | None:
    """For a container's type, what gives an instance's maker and the items to make it from."""
    if issubclass(kind, tuple | list):
        make = {tuple: _tuple, list: _list}.get(kind, kind)
        return lambda nest: (make, nest)
    if kind is partial:
        return lambda nest: (partial(partial, **nest.keywords) if nest.keywords else partial, (nest.func, *nest.args))
    if dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen:  # type: ignore[union-attr]
        names = [field.name for field in dataclasses.fields(kind) if field.init]
        return lambda nest: (kind, [getattr(nest, name) for name in names])
    return None


def leaves(nest: Any, kind: type) -> Iterator[Any]:
    if isinstance(nest, kind):
        yield nest
    elif open_up := opener(type(nest)):
        for item in open_up(nest)[1]:
            if type(item) is not int:
                yield from leaves(item, kind)


def replaced(nest: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """The nest with each leaf of that kind replaced. What has not changed is not copied."""
    if isinstance(nest, kind):
        return replace(nest)
    if (open_up := opener(type(nest))) is None:
        return nest
    make, items = open_up(nest)
    new = [item if type(item) is int else replaced(item, kind, replace) for item in items]
    return nest if all(a is b for a, b in zip(new, items, strict=True)) else make(*new)

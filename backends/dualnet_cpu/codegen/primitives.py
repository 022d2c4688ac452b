"""What an outer loop may call beside plain integer arithmetic. `numba_bridge` gives each its machine code.

Every word and result is an int64. In Python they only raise, since outer loops never run uncompiled.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
INLINED: list[Callable[..., Any]] = []


def inlined(function: Function) -> Function:
    """Marks a plain function that outer loops call."""
    INLINED.append(function)
    return function


def _compiled_only() -> NoReturn:
    raise RuntimeError("this function exists only inside a compiled outer loop")


def read(record: type, address: int) -> Any:
    """The named tuple of words at an address."""
    _compiled_only()


def call(function: int, *arguments: int | tuple[int, ...]) -> int:
    """Call a routine, an outer loop or a C function by its address. A named tuple is passed word by word."""
    _compiled_only()


def load(address: int) -> int:
    _compiled_only()


def load_int32(address: int) -> int:
    _compiled_only()


def store(address: int, word: int) -> int:
    _compiled_only()


def copy(target: int, source: int, nbytes: int) -> int:
    _compiled_only()


def clear(target: int, nbytes: int) -> int:
    _compiled_only()


def atomic_load(address: int) -> int:
    """Like all atomics here, it is sequentially consistent."""
    _compiled_only()


def atomic_add(address: int, amount: int) -> int:
    _compiled_only()


def exchange(address: int, word: int) -> int:
    """Store atomically, and return what was there."""
    _compiled_only()


def replace_if(address: int, expected: int, word: int) -> int:
    """Compare and swap. Returns 1 if it stored."""
    _compiled_only()


def pause() -> int:
    """Tell the core that this is a spin loop."""
    _compiled_only()

"""Reads FlatBuffers and FlexBuffers that nobody vouches for. The `flatbuffers` package follows offsets unchecked."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from dualnet.errors import ModelError
from dualnet.support.locks import importing

_MAX_FLEX_DEPTH = 16


class Buffer:
    """Tables may share their parts, so a small file can describe a huge tree. A budget keeps the work linear."""

    def __init__(self, content: bytes) -> None:
        self.content = content
        self._budget = 8 * len(content)

    def root(self) -> Table:
        return Table(self, self.follow(0))

    def follow(self, at: int) -> int:
        return at + self.scalar("I", at)

    def scalar(self, code: str, at: int) -> Any:
        self._require(at, struct.calcsize(code))
        return struct.unpack_from("<" + code, self.content, at)[0]

    def array(self, code: str, at: int, count: int) -> np.ndarray:
        dtype = np.dtype("<" + code)
        self._require(at, count * dtype.itemsize)
        return np.frombuffer(self.content, dtype, count, at)

    def spend(self, items: int) -> None:
        self._budget -= items
        if self._budget < 0:
            raise ModelError("the TFLite file is damaged: it describes far more than it can hold")

    def _require(self, at: int, size: int) -> None:
        if at < 0 or at + size > len(self.content):
            raise ModelError(
                f"the TFLite file is truncated or damaged: it has {len(self.content):,} bytes, "
                f"but refers to {size:,} at position {at:,}"
            )


class Table:
    """A field is named by its slot, which is its position in the schema, and typed by a `struct` code."""

    def __init__(self, buffer: Buffer, at: int) -> None:
        self._buffer, self._at = buffer, at
        directory = at - buffer.scalar("i", at)
        slots = max(buffer.scalar("H", directory) // 2 - 2, 0)
        buffer.spend(1 + slots)
        offsets = buffer.array("H", directory + 4, slots).tolist()
        self._fields = {slot: at + offset for slot, offset in enumerate(offsets) if offset}

    @property
    def slots(self) -> list[int]:
        """The fields that are written out. The others have their defaults."""
        return list(self._fields)

    def scalar(self, slot: int, code: str, default: Any = 0) -> Any:
        return self._buffer.scalar(code, self._fields[slot]) if slot in self._fields else default

    def array(self, slot: int, code: str) -> np.ndarray:
        """A view of the file, which is empty if the field is absent."""
        return self._buffer.array(code, *self._vector(slot))

    def numbers(self, slot: int, code: str = "i") -> tuple[Any, ...]:
        array = self.array(slot, code)
        self._buffer.spend(len(array))
        return tuple(array.tolist())

    def text(self, slot: int) -> str:
        array = self.array(slot, "B")
        self._buffer.spend(len(array) // 16)
        return array.tobytes().decode(errors="backslashreplace")

    def table(self, slot: int) -> Table | None:
        return Table(self._buffer, self._buffer.follow(self._fields[slot])) if slot in self._fields else None

    def tables(self, slot: int) -> list[Table]:
        start, offsets = self._vector(slot)[0], self.numbers(slot, "I")
        return [Table(self._buffer, start + 4 * index + offset) for index, offset in enumerate(offsets)]

    def _vector(self, slot: int) -> tuple[int, int]:
        if slot not in self._fields:
            return 0, 0
        at = self._buffer.follow(self._fields[slot])
        return at + 4, self._buffer.scalar("I", at)


def read_flex_map(content: bytes) -> dict[str, Any] | None:
    """A FlexBuffers map as plain Python values, or None if the content is anything else."""
    with importing:
        from flatbuffers import flexbuffers

    budget = iter(range(len(content)))

    def convert(item: Any, depth: int) -> Any:
        if next(budget, None) is None or depth > _MAX_FLEX_DEPTH:
            raise ValueError("the values refer to each other")
        if item.IsMap:
            entries = item.AsMap
            return {entries.Keys[i].AsKey: convert(entries[i], depth + 1) for i in range(len(entries))}
        for kind in ("Vector", "TypedVector", "FixedTypedVector"):
            if getattr(item, "Is" + kind):
                items = getattr(item, "As" + kind)
                return [convert(items[i], depth + 1) for i in range(len(items))]
        return item.Value

    try:
        root = flexbuffers.GetRoot(content)
        return convert(root, 0) if root.IsMap else None
    except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError, struct.error):
        return None

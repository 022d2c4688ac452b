"""Decodes protobuf's wire format into dataclasses, leaving bulk data where it lies.

The protobuf library copies every weight into its messages, and importing it with `onnx` costs more than reading a
typical model does.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from dataclasses import field, fields
from enum import Enum
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dualnet.errors import ModelError
from dualnet.frontends.source import Source

Message = TypeVar("Message")
_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_MAX_VARINT_BYTES = 10


class Malformed(ModelError):
    """The bytes are not the message that they should be."""


class Span(NamedTuple):
    source: Source
    start: int
    stop: int


class Kind(Enum):
    INT = "int"
    FLOAT = "float"
    TEXT = "text"
    SPAN = "span"
    """The field's bytes as they lie. The spans of a repeated number, packed or not, join up to its packed form."""


def one(number: int, kind: Kind | Callable[[], type], default: Any = None) -> Any:
    """A field of a message. `kind` may be a function that returns another message's class."""
    return field(default=default, metadata={"wire": (number, kind, False)})


def many(number: int, kind: Kind | Callable[[], type]) -> Any:
    return field(default_factory=list, metadata={"wire": (number, kind, True)})


@cache
def _schema(message: type) -> dict[int, tuple[str, Kind | type, bool]]:
    entries: list[Any] = [(entry.name, *entry.metadata["wire"]) for entry in fields(message) if entry.metadata]
    return {n: (name, kind if isinstance(kind, Kind) else kind(), repeated) for name, n, kind, repeated in entries}


def decode(message: type[Message], source: Source, max_depth: int) -> Message:
    """Raises `Malformed`, or `RecursionError` if messages nest deeper than `max_depth`."""
    return _Decoder(source).message(message, 0, source.size, max_depth)


def decode_part(message: type[Message], span: Span, max_depth: int) -> Message:
    return _Decoder(span.source).message(message, span.start, span.stop, max_depth)


class _Decoder:
    def __init__(self, source: Source) -> None:
        self._source, self._base, self._window = source, 0, b""

    def _bytes(self, start: int, stop: int) -> bytes:
        if start < self._base or stop > self._base + len(self._window):
            self._base, self._window = self._source.around(start, stop)
        return self._window[start - self._base : stop - self._base]

    def _varint(self, at: int, stop: int) -> tuple[int, int]:
        place, window = at - self._base, self._window
        if at < stop and 0 <= place < len(window) and window[place] < 0x80:
            return window[place], at + 1
        number = 0
        for index, byte in enumerate(self._bytes(at, min(stop, at + _MAX_VARINT_BYTES))):
            number |= (byte & 0x7F) << (7 * index)
            if byte < 0x80:
                return number % (1 << 64), at + index + 1
        raise Malformed(f"the number at byte {at:,} has no end")

    def message(self, message: type, at: int, stop: int, depth_left: int) -> Any:
        if depth_left < 0:
            raise RecursionError
        result, schema = message(), _schema(message)
        while at < stop:
            tag, start = self._varint(at, stop)
            encoding = tag & 7
            if tag < 8 or not (encoding in (_VARINT, _DELIMITED) or encoding in _FIXED_SIZES):
                raise Malformed(f"byte {at:,} starts no field")
            if encoding == _VARINT:
                at = self._varint(start, stop)[1]
            else:
                size, start = self._varint(start, stop) if encoding == _DELIMITED else (_FIXED_SIZES[encoding], start)
                at = start + size
            if at > stop:
                place = "the file, which seems to be truncated" if stop == self._source.size else "its message"
                raise Malformed(f"the field at byte {start:,} runs {at - stop:,} bytes past the end of {place}")
            if entry := schema.get(tag >> 3):
                name, kind, repeated = entry
                values = self._values(kind, encoding, start, at, depth_left)
                if repeated:
                    getattr(result, name).extend(values)
                elif values:
                    setattr(result, name, values[-1])
        return result

    def _values(self, kind: Kind | type, encoding: int, start: int, stop: int, depth_left: int) -> list[Any]:
        if encoding == _DELIMITED:
            if kind is Kind.TEXT:
                return [self._bytes(start, stop).decode(errors="backslashreplace")]
            if not isinstance(kind, Kind):
                return [self.message(kind, start, stop, depth_left - 1)]
        if kind is Kind.SPAN:
            return [Span(self._source, start, stop)]
        if kind is Kind.INT and encoding in (_VARINT, _DELIMITED):
            numbers = []
            while start < stop:
                number, start = self._varint(start, stop)
                numbers.append(number - (number >> 63 << 64))
            return numbers
        if kind is Kind.FLOAT and encoding != _VARINT and (stop - start) % 4 == 0:
            return list(struct.unpack(f"<{(stop - start) // 4}f", self._bytes(start, stop)))
        raise Malformed(f"the field at byte {start:,} has the wrong type")


def unpack_varints(packed: np.ndarray) -> np.ndarray:
    """The uint64 numbers in an array of bytes."""
    bounds = np.concatenate([[0], np.flatnonzero(packed < 0x80) + 1])
    starts, lengths = bounds[:-1], np.diff(bounds)
    if bounds[-1] != packed.size or lengths.max(initial=0) > _MAX_VARINT_BYTES:
        raise ModelError("a number in it has no end")
    numbers = np.zeros(starts.size, np.uint64)
    for index in range(lengths.max(initial=0)):
        longer = lengths > index
        numbers[longer] |= (packed[starts[longer] + index] & 0x7F).astype(np.uint64) << np.uint64(7 * index)
    return numbers

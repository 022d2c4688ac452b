"""Where a model's bytes lie: in memory, or in a large file from which each tensor is read when it is needed."""

from __future__ import annotations

import mmap
import os
import stat
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from dualnet.errors import InputError, ModelError

Content = bytes | mmap.mmap
_READ_WHOLE = 16 << 20
"""A file of up to so many bytes is read at once."""
_WINDOW = 8 << 20


class Source:
    """Bytes in memory."""

    def __init__(self, content: bytes, path: Path | None = None) -> None:
        self._content, self.size, self.path = content, len(content), path

    def __str__(self) -> str:
        return "the model" if self.path is None else repr(str(self.path))

    @contextmanager
    def content(self) -> Iterator[Content]:
        """All the bytes, to be indexed and sliced inside the block."""
        yield self._content

    def read(self, start: int, stop: int) -> np.ndarray:
        """A range of the bytes. It may be read-only and unaligned."""
        return np.frombuffer(self._content, np.uint8, stop - start, start)

    def whole(self) -> bytes:
        with self.content() as content:
            return content[:]


class _LargeFile(Source):
    """Stays open, so that the file may be renamed, replaced or deleted, and keeps none of its content in memory.

    Reads go through short-lived mappings, which unlike a file position are safe among threads and forked processes.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._opened = self._version()
        self.size = self._opened[0]

    def _version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def _map(self, start: int, stop: int) -> mmap.mmap:
        if self._version() != self._opened:
            raise ModelError(f"{self} was overwritten after it was loaded. Load it again")
        return mmap.mmap(self._descriptor, stop - start, access=mmap.ACCESS_READ, offset=start)

    @contextmanager
    def content(self) -> Iterator[Content]:
        with self._map(0, self.size) as mapping:
            yield mapping

    def read(self, start: int, stop: int) -> np.ndarray:
        result = np.empty(stop - start, np.uint8)
        for base in range(start - start % mmap.ALLOCATIONGRANULARITY, stop, _WINDOW) if result.size else ():
            first, last = max(base, start), min(base + _WINDOW, stop)
            with self._map(base, last) as mapping:
                result[first - start : last - start] = np.frombuffer(mapping, np.uint8, offset=first - base)
        return result


def is_tflite(source: Source) -> bool:
    return source.read(0, min(source.size, 8)).tobytes()[4:] == b"TFL3"


def open_source(path: Path) -> Source:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise OSError(0, "it is a folder" if stat.S_ISDIR(status.st_mode) else "it is not a regular file")
        return _LargeFile(path) if status.st_size > _READ_WHOLE else Source(path.read_bytes(), path)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {str(path)!r}: {getattr(error, 'strerror', error)}") from None

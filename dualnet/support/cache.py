"""The disk cache for compiled code and passed cross-checks.

An entry is its payload behind a checksum, moved into place atomically. Any failure to read or write is a miss, so a
damaged, read-only or full cache costs time and nothing else.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import tempfile
from pathlib import Path

import platformdirs

from dualnet.errors import InputError

DEFAULT_LIMIT_MB = 1024
_FORMAT = "v1"
_CHECKSUM_BYTES = 32
_ENTRY_NAME = re.compile(r"[0-9a-f]{40}(\..*\.part)?")
_unpruned_bytes: dict[Path, int] = {}


def directory() -> Path:
    return Path(os.environ.get("DUALNET_CACHE_DIR") or platformdirs.user_cache_dir("dualnet"))


def limit() -> int:
    """The most bytes that the cache may hold."""
    text = os.environ.get("DUALNET_CACHE_MB", str(DEFAULT_LIMIT_MB))
    if not text.isdecimal():
        raise InputError(f"DUALNET_CACHE_MB must be a whole number of megabytes, not {text!r}")
    return int(text) << 20


def digest(*parts: object) -> str:
    """A key for everything that shaped an entry. Each part needs a stable `repr`."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


def load(kind: str, key: str) -> bytes | None:
    path = directory() / _FORMAT / kind / key
    try:
        content = path.read_bytes()
    except OSError:
        return None
    payload = content[_CHECKSUM_BYTES:]
    if content[:_CHECKSUM_BYTES] != _checksum(key, payload):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # pruning drops the least recently used
    return payload


def store(kind: str, key: str, payload: bytes) -> None:
    folder = directory() / _FORMAT / kind
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        handle, partial = tempfile.mkstemp(".part", f"{key}.", folder)
        try:
            with open(handle, "wb") as file:
                file.write(_checksum(key, payload) + payload)
            os.chmod(partial, 0o644)  # a cache warmed as root in an image is read by another user
            os.replace(partial, folder / key)
        finally:
            Path(partial).unlink(missing_ok=True)
        _prune_now_and_then(len(payload))


def entries() -> list[tuple[Path, os.stat_result]]:
    """Our own files only: the folder may be one that the user shares with other things."""
    found = []
    for path in (directory() / _FORMAT).glob("*/*"):
        with contextlib.suppress(OSError):
            if _ENTRY_NAME.fullmatch(path.name):
                found.append((path, path.stat()))
    return found


def prune(keep_bytes: int) -> None:
    """Remove the least recently used entries until the rest fit."""
    total = 0
    for path, status in sorted(entries(), key=lambda entry: -entry[1].st_mtime):
        total += max(status.st_size, 1)
        if total > keep_bytes:
            with contextlib.suppress(OSError):
                path.unlink()


def _prune_now_and_then(written: int) -> None:
    """Listing the cache is slow, so do it at a process's first write and then after each tenth of the limit."""
    root, allowed = directory(), limit()
    _unpruned_bytes[root] = _unpruned_bytes.get(root, allowed) + written
    if _unpruned_bytes[root] > allowed // 10:
        _unpruned_bytes[root] = 0
        prune(allowed - allowed // 10)


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()

"""What depends on the operating system."""

from __future__ import annotations

import contextlib
import io
import os
import stat
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

_seeking = threading.Lock()


def read_into(file: io.FileIO, target: memoryview, offset: int) -> int:
    """Read as much as there is at an offset. Threads and forked processes may share the file."""
    done = 0
    while done < len(target):
        if hasattr(os, "preadv"):
            count = os.preadv(file.fileno(), [target[done:]], offset + done)
        else:
            with _seeking:
                file.seek(offset + done)
                count = file.readinto(target[done:]) or 0
        if not count:
            break
        done += count
    return done


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` only if the block succeeds. Links and modes are kept."""
    target = path.resolve()
    if target.exists() and not target.is_file():  # such as /dev/stdout
        yield path
        return
    with tempfile.TemporaryDirectory(prefix=".dualnet", dir=target.parent) as folder:
        yield (draft := Path(folder, path.name))
        with contextlib.suppress(FileNotFoundError):
            draft.chmod(stat.S_IMODE(target.stat().st_mode))
        draft.replace(target)

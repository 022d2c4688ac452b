"""A commit's packages, built and ready to import.

dualnet is pure Python, so a build is a copy with its bytecode. Every commit then runs on the same dependencies.
"""

from __future__ import annotations

import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
_INHERITED_PATH = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
"""Where a machine without a network may keep the dependencies."""
_SOURCES = ("dualnet", "backends")


class BuildError(Exception):
    """There is nothing to measure."""


@dataclass(frozen=True)
class Tree:
    folder: Path
    commit: str
    seconds: int
    """When it was committed, since 1970."""

    @classmethod
    def of(cls, revision: str, root: Path = ROOT) -> Tree:
        label = _run(["git", "log", "-1", "--format=%H %ct", revision, "--"], root, f"cannot find {revision!r}")
        commit, seconds = label.decode().split()
        archive = _run(["git", "archive", commit, *_SOURCES], root, f"cannot export {revision!r}")
        tree = cls(_emptied(root / ".asv" / "trees" / commit[:8]), commit, int(seconds))
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(tree.folder, filter="data")
        return tree._built()

    @classmethod
    def working(cls, label: str = "", root: Path = ROOT) -> Tree:
        """The files as they are. The label says which commit they are, for a machine without the history."""
        if label and not re.fullmatch(r"[0-9a-f]{40}@\d+", label):
            raise BuildError(f"{label!r} is no label; `git log -1 --format=%H@%ct` prints one")
        commit, _, seconds = label.partition("@")
        tree = cls(_emptied(root / ".asv" / "trees" / "unsaved_"), commit, int(seconds or 0))
        for name in _SOURCES:
            shutil.copytree(root / name, tree.folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        return tree._built()

    def __str__(self) -> str:
        return self.commit[:8] or "the working tree"

    @property
    def variables(self) -> dict[str, str]:
        """What makes Python and asv import it, and lets the suite check that they did."""
        path = os.pathsep.join([str(self.folder), str(self.folder / "backends"), *_INHERITED_PATH])
        return {"PYTHONPATH": path, "ASV_PYTHONPATH": path, "DUALNET_BENCH_TREE": str(self.folder)}

    def _built(self) -> Tree:
        for arguments in (["-m", "compileall", "-q", "."], ["-c", "import dualnet, dualnet_cpu, dualnet_opencl"]):
            _run([sys.executable, *arguments], self.folder, f"{self} fails to build", **self.variables)
        return self


def _emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def _run(command: list[str], folder: Path, failure: str, **variables: str) -> bytes:
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True)
    if done.returncode:
        raise BuildError(f"{failure}:\n{(done.stdout + done.stderr).decode(errors='replace').strip()}")
    return done.stdout

"""Builds asv's site from the history."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

from benchmarking.trees import ROOT, BuildError


def publish(results: Path) -> int:
    if not (results / "benchmarks.json").exists():
        raise BuildError("there are no results to show; `make bench` records some")
    if status := subprocess.call([sys.executable, "-m", "asv", "publish", "--no-pull"], cwd=ROOT):
        return status
    print("The site is in .asv/html. To see it: python -m http.server --bind 127.0.0.1 --directory .asv/html")
    return 0

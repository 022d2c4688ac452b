"""`python -m dualnet.conformance BACKEND...` runs every case, and exits with 1 if any fails."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from dualnet.conformance import CASES, check
from dualnet.conformance.table import markdown_table
from dualnet.options import PRECISIONS, STORAGES


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m dualnet.conformance", description="Compare backends with the reference."
    )
    parser.add_argument("backends", nargs="+", metavar="BACKEND")
    parser.add_argument("--device", type=lambda text: int(text) if text.isdecimal() else text)
    parser.add_argument("--precision", choices=PRECISIONS, default="f32")
    parser.add_argument("--storage", choices=STORAGES, default="buffer")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the cases whose names contain this")
    parser.add_argument("--strict", action="store_true", help="fail a case that leaves its backend")
    given = parser.parse_args(arguments)
    options = {name: getattr(given, name) for name in ("device", "precision", "storage", "strict")}
    if not (cases := [case for case in CASES if given.only in case.name]):
        parser.error(f"no case has {given.only!r} in its name")

    outcomes = {backend: [check(case, backend=backend, **options) for case in cases] for backend in given.backends}
    print(markdown_table(outcomes), end="")
    for backend, column in outcomes.items():
        for outcome in column:
            for note in [f"FAILED: {outcome.problem}"] if outcome.problem else outcome.moved:
                print(f"{backend} {outcome.case.name}: {note}", file=sys.stderr)
    return int(any(outcome.problem for column in outcomes.values() for outcome in column))


if __name__ == "__main__":
    sys.exit(main())

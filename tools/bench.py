"""Records, compares and shows dualnet's speed. docs/benchmarks.md is the manual."""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarking import comparison, history, site
from benchmarking.trees import BuildError, Tree
from benchmarking.workers import Pair

BUILD_FAILED = 2


def _record(arguments: argparse.Namespace) -> int:
    trees = [Tree.working(arguments.label)] if arguments.label else [Tree.of(name) for name in arguments.commits]
    failures = [history.record(tree, arguments.results, arguments.only) for tree in trees]
    return comparison.BENCHMARK_FAILED if any(failures) else 0


def _smoke(arguments: argparse.Namespace) -> int:
    with tempfile.TemporaryDirectory() as folder:
        failed = history.record(Tree.working(), Path(folder), arguments.only, quick=True)
    return comparison.BENCHMARK_FAILED if failed else 0


def _compare(arguments: argparse.Namespace) -> int:
    base, head = Tree.of(arguments.base), Tree.of(arguments.head) if arguments.head else Tree.working()
    print(f"Comparing {head} with {base}. A ratio above 1 is slower.")
    with Pair(base, head) as pair:
        verdicts = comparison.compare(pair.cases(arguments.only), pair, arguments.factor, print)
    print(comparison.summary(verdicts))
    return comparison.exit_status(verdicts)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    record = commands.add_parser("record", help="measure commits and add them to the history")
    record.add_argument("commits", nargs="*", default=["HEAD"])
    record.add_argument("--label", metavar="HASH@SECONDS", help="without git: record the working tree as this commit")
    record.add_argument("--results", type=Path, default=history.RESULTS, help="the folder to write to")
    compare = commands.add_parser("compare", help="fail if a change made a benchmark slower")
    compare.add_argument("base")
    compare.add_argument("head", nargs="?", help="by default the working tree")
    compare.add_argument("--factor", type=float, default=comparison.FACTOR, help="the least ratio that is a regression")
    smoke = commands.add_parser(
        "smoke", help="run one case of every benchmark, or all that --only names, and judge no times"
    )
    for command, action in ((record, _record), (compare, _compare), (smoke, _smoke)):
        command.add_argument(
            "--only", default="", metavar="REGEX", help="the benchmarks to run, by name and parameters"
        )
        command.set_defaults(action=action)
    commands.add_parser("site", help="build the site from the history").set_defaults(
        action=lambda _: site.publish(history.RESULTS)
    )
    return parser


def main() -> int:
    arguments = _parser().parse_args()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    try:
        return arguments.action(arguments)
    except BuildError as error:
        print(f"Nothing was judged: {error}", file=sys.stderr)
        return BUILD_FAILED


if __name__ == "__main__":
    sys.exit(main())

"""Compares random graphs across the backends, for a time or a number of graphs. Exits with 1 if any fails."""

import argparse
import itertools
import math
import secrets
import sys
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))  # as under pytest

from dualnet.options import PRECISIONS, STORAGES
from random_graphs import random_graph
from random_graphs.backward import OUTPUT_LAYOUTS, PICK_LISTS, grown_graph
from random_graphs.changing import check_changing_graph
from random_graphs.extremes import misplaced
from random_graphs.judging import BACKENDS, first_failure, report
from random_graphs.quantised import check_quantised_graph


def fails(check, what, seed, backend):
    try:
        check(seed, backend)
    except AssertionError as error:
        print(f"--seed {seed} --count 1, {what} on {backend}:", error, sep="\n", end="\n\n", flush=True)
        return True
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=math.inf)
    parser.add_argument("--count", type=int)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**9), help="the first seed; others follow it")
    parser.add_argument("--backends", nargs="+", default=BACKENDS)
    parser.add_argument("--precision", choices=PRECISIONS, default="f32")
    parser.add_argument("--storage", choices=STORAGES, default="buffer", help="for the opencl backend")
    parser.add_argument("--grown", action="store_true", help="the fixed graphs of three layers, numbered from --seed")
    given = parser.parse_args()
    if given.count is None and given.seconds == math.inf:
        parser.error("give --seconds or --count")
    grown = list(itertools.product(OUTPUT_LAYOUTS, PICK_LISTS, (False, True)))
    flags = f"--precision {given.precision} --storage {given.storage}{' --grown' * given.grown}"

    print(f"starting at seed {given.seed}", flush=True)
    deadline, layers, graphs, failures = time.monotonic() + given.seconds, Counter(), 0, 0
    for seed in itertools.islice(itertools.count(given.seed), given.count):
        if time.monotonic() > deadline:
            break
        recipe = grown_graph(*grown[seed % len(grown)]) if given.grown else random_graph(seed, given.precision)
        if failure := first_failure(recipe, given.backends, given.storage):
            failures += 1
            print(report(f"--seed {seed} --count 1 {flags}", recipe, failure), end="\n\n", flush=True)
        elif given.precision == "f32" and not given.grown and (problems := misplaced(recipe, seed, given.backends)):
            failures += 1
            print(f"--seed {seed} --count 1, with marks:", *problems, recipe, sep="\n", end="\n\n", flush=True)
        if given.precision == "f32" and not given.grown:
            for backend in (backend for backend in given.backends if backend != "reference"):
                failures += fails(check_changing_graph, "with changing shapes", seed, backend)
                failures += fails(check_quantised_graph, "quantised", seed, backend)
        graphs += 1
        layers.update(layer.kind for layer in recipe.layers if not layer.tensor)
        if graphs % 100 == 0:
            print(f"{graphs} graphs, {failures} failed", flush=True)
    print(", ".join(f"{count} {kind}" for kind, count in layers.most_common()))
    print(f"{graphs} graphs on {', '.join(given.backends)}: {failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())

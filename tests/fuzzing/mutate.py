"""Damages small files of our own and reads them. Each must run or raise a DualnetError, within caps on time and memory.

File number N of a seed is always the same, so `--first N --count 1` reads it again.
"""

import argparse
import contextlib
import faulthandler
import itertools
import multiprocessing
import os
import random
import resource
import signal
import sys
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
os.environ["OPENBLAS_NUM_THREADS"] = "1"

KINDS = {"onnx": 9, "tflite": 9, "reproducer": 3, "tuning": 1}
_CPU_SECONDS, _WALL_SECONDS, _MEMORY_BYTES = 30, 600, 3 << 30
_OPENCL_SHARE = 0.02
"""Each new graph costs an OpenCL compile, so few go there."""


def read_files(numbers, seed, kinds, native, pipe):
    """The child's side. It announces each file before reading it, so that the parent can name the one that kills it."""
    import dualnet as dn
    from fuzzing.targets import TARGETS, damage

    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    warnings.simplefilter("ignore")
    for number in numbers:
        rng = random.Random(f"{seed} {number}")
        (kind,) = rng.choices(kinds, [KINDS[kind] for kind in kinds])
        target = TARGETS[kind]
        sound = rng.choice(target.seeds)
        content = damage(target, sound, rng)
        backends = ["reference", "opencl" if rng.random() < _OPENCL_SHARE else "cpu"] if native else ["reference"]
        pipe.send((kind, f"{number}{target.suffix}", content))
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
        try:
            target.read(content, sound, backends)
            outcome = "ran", ""
        except dn.DualnetError:
            outcome = "refused", ""
        except Exception:
            outcome = "failed", traceback.format_exc(-4)
        signal.setitimer(signal.ITIMER_PROF, 0)
        pipe.send(outcome)


def outcomes(numbers, seed=0, kinds=tuple(KINDS), native=True, child=read_files):
    """For each file: its kind, name and content, whether it "ran", was "refused" or "failed", and how it failed."""
    context = multiprocessing.get_context("spawn")
    while numbers:
        ours, theirs = context.Pipe(duplex=False)
        process = context.Process(target=child, args=(numbers, seed, list(kinds), native, theirs))
        process.start()
        theirs.close()
        try:
            while numbers:
                file = ours.recv()  # an end here is the fuzzer's own fault, and raises
                numbers = numbers[1:]
                try:
                    outcome = ours.recv() if ours.poll(_WALL_SECONDS) else None
                except EOFError:
                    process.join()
                    outcome = None
                yield *file, *(outcome or ("failed", _describe_end(process.exitcode)))
                if outcome is None:
                    break
        finally:
            process.kill()
            process.join()


def _describe_end(status):
    return "it hung" if status in (None, -signal.SIGPROF) else f"it crashed with status {status}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    amount = parser.add_mutually_exclusive_group(required=True)
    amount.add_argument("--seconds", type=float)
    amount.add_argument("--count", type=int)
    parser.add_argument("--seed", type=int, help="by default 0 with --count, and a new one with --seconds")
    parser.add_argument("--first", type=int, default=0, help="the number of the first file")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--reference-only", action="store_true", help="run no model on real kernels")
    parser.add_argument("--keep", type=Path, default=Path(".fuzz"), help="the folder for files that fail")
    arguments = parser.parse_args()
    seed = arguments.seed if arguments.seed is not None else 0 if arguments.count else random.randrange(1 << 32)
    deadline = time.monotonic() + (arguments.seconds or float("inf"))
    numbers = range(arguments.first, arguments.first + (arguments.count or 1 << 31))
    stream = outcomes(numbers, seed, arguments.kinds, not arguments.reference_only)
    tally = Counter()
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(stream):  # Ctrl-C still gives the counts
        for kind, name, content, outcome, detail in itertools.takewhile(lambda _: time.monotonic() < deadline, stream):
            tally[kind, outcome] += 1
            if outcome == "failed":
                arguments.keep.mkdir(parents=True, exist_ok=True)
                (path := arguments.keep / f"{seed}-{name}").write_bytes(content)
                print(f"{path}: {detail}", flush=True)
    for kind in arguments.kinds:
        print(f"{kind}:", ", ".join(f"{tally[kind, outcome]} {outcome}" for outcome in ("ran", "refused", "failed")))
    failures = sum(tally[kind, "failed"] for kind in KINDS)
    print(f"{failures} of {tally.total()} files failed, with seed {seed}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())

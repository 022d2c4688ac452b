"""Runs every ONNX node case, or a model file, through a series of shapes on one network. Exits with 1 if any fails.

series.py nodes --share 0/4
series.py model bert.onnx ids=n,t:30000 mask=n,t:2 --sizes n=0,1,2,3 t=1,2,31,32,33
"""

import argparse
import copy
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))  # as under pytest

import numpy as np
import onnx

from dualnet.options import PRECISIONS
from frontends.onnx import node_cases
from random_graphs.changing import check_series

NODE_TOLERANCE = 4e-3
"""Some cases are in half precision."""


def case_series(case):
    """The case with all its sizes free."""
    proto, feeds = copy.deepcopy(case.model), node_cases.feeds_of(case, case.data_sets[0][0])
    for info in (*proto.graph.input, *proto.graph.output):
        for dimension in info.type.tensor_type.shape.dim:
            dimension.Clear()
    del proto.graph.value_info[:]
    return proto, series_around(feeds)


def series_around(feeds):
    """Each size in turn changes, in all the axes that have it."""
    arrays = {name: x for name, x in feeds.items() if isinstance(x, np.ndarray)}
    series = [feeds]
    for old in sorted({size for x in arrays.values() for size in x.shape if size > 1})[:3]:
        for new in (old + 1, 2, 1, 0, 2 * old):
            shapes = {name: [new if size == old else size for size in x.shape] for name, x in arrays.items()}
            series.append(feeds | {name: np.resize(x, shapes[name]) for name, x in arrays.items()})
    return [*series, feeds]


def suitable_cases():
    """The cases that pass, by op."""
    listed, cases = node_cases.listed(), {}
    for case in node_cases.all_cases():
        kinds = {node.op_type for node in case.model.graph.node}
        if case.name not in listed and not kinds & node_cases.RANDOM_OPS:
            cases.setdefault(case.model.graph.node[0].op_type if len(kinds) == 1 else "several", []).append(case)
    return cases


def model_series(proto, inputs, sizes, count, seed):
    """`inputs` are as in "ids=n,t:30000", whose values lie below 30000, and `sizes` as in "t=1,31,32".

    Each choice of a size comes once before any comes again.
    """
    rng, drawn = np.random.default_rng(seed), {}
    for name, _, choices in (size.partition("=") for size in sizes):
        drawn[name] = np.concatenate([rng.permutation(choices.split(",")) for _ in range(count)])
    types = {x.name: onnx.helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type) for x in proto.graph.input}
    for turn in range(count):
        feeds = {}
        for name, _, text in (each.partition("=") for each in inputs):
            axes, _, bound = text.partition(":")
            shape = [int(drawn[axis][turn] if axis in drawn else axis) for axis in axes.split(",")]
            feeds[name] = rng.uniform(0, float(bound or 1), shape).astype(types[name])
        yield feeds


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="opencl")
    parser.add_argument("--precision", choices=PRECISIONS, default="f32")
    kinds = parser.add_subparsers(required=True, dest="kind")
    nodes = kinds.add_parser("nodes")
    nodes.add_argument("--share", default="0/1", help="which of how many processes this is")
    nodes.add_argument("--only", default="", help="a part of the cases' names")
    nodes.set_defaults(tolerance=NODE_TOLERANCE)
    model = kinds.add_parser("model")
    model.add_argument("file")
    model.add_argument("inputs", nargs="+")
    model.add_argument("--sizes", nargs="+", required=True)
    model.add_argument("--count", type=int, default=20)
    model.add_argument("--seed", type=int, default=0)
    model.add_argument("--tolerance", type=float, default=2e-4)
    given = parser.parse_args(arguments)

    if given.kind == "nodes":
        first, step = map(int, given.share.split("/"))
        cases = [case for cases in suitable_cases().values() for case in cases if given.only in case.name]
        work = ((case.name, *case_series(case)) for case in cases[first::step])
    else:
        proto = onnx.load(given.file)
        work = [(given.file, proto, model_series(proto, given.inputs, given.sizes, given.count, given.seed))]
    done = results = failures = 0
    for done, (name, proto, series) in enumerate(work, 1):
        try:
            results += check_series(proto, series, given.backend, given.tolerance, precision=given.precision)
        except Exception as error:
            failures += 1
            print(
                f"{name} failed with {type(error).__name__}:",
                error,
                *getattr(error, "__notes__", ()),
                sep="\n",
                end="\n\n",
                flush=True,
            )
        if done % 100 == 0:
            print(f"{done} series, {failures} failed", flush=True)
    print(f"{done} series on {given.backend}: {results} results agree, {failures} series failed")
    return int(failures > 0 or not results)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""The node cases that the onnx package generates. Run this file to rewrite the list of those that do not pass."""

import functools
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import dualnet as dn
from dualnet.errors import UnsupportedError

LIST = Path(__file__).with_name("node_cases.txt")
RANDOM_OPS = {"Bernoulli", "Dropout", "RandomUniformLike"}


@functools.cache
def all_cases():
    with warnings.catch_warnings(action="ignore"):  # the cases overflow and divide by zero on purpose
        return sorted(collect_testcases(None), key=lambda case: case.name)


def as_data(item):
    return onnx.numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else item


def feeds_of(case, inputs):
    return {info.name: as_data(item) for info, item in zip(case.model.graph.input, inputs, strict=True)}


def matches(got, want, case):
    if want is None or isinstance(want, list):
        pairs = zip(got or (), want or (), strict=False)
        return type(got) is type(want) and len(got or ()) == len(want or ()) and all(matches(*p, case) for p in pairs)
    want = np.asarray(as_data(want))
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    return np.allclose(got, want, case.rtol, case.atol, True) if want.dtype.kind == "f" else np.array_equal(got, want)


def outcome(case, backend):
    """None for a pass. An error that is not dualnet's is raised."""
    try:
        with dn.load(case.model, backend=backend, crosscheck="off") as net:
            runs = [(list(net.run(feeds_of(case, inputs)).values()), list(want)) for inputs, want in case.data_sets]
    except UnsupportedError as refusal:
        needs = {line.strip().partition(", in ")[0].partition(" of ")[0] for line in str(refusal).splitlines()[1:]}
        return "refused: " + ", ".join(sorted(needs))
    except dn.DualnetError as error:
        return f"wrong: {error}"
    if all(matches(got, want, case) for got, want in runs):
        return None
    is_random = any(node.op_type in RANDOM_OPS for node in case.model.graph.node)
    return "random: expects NumPy's random stream" if is_random else "wrong: beyond the case's tolerance"


def exceptions(backend):
    return {case.name: verdict for case in all_cases() if (verdict := outcome(case, backend))}


def listed():
    return dict(line.split(" ", 1) for line in LIST.read_text().splitlines() if not line.startswith("#"))


if __name__ == "__main__":
    found, total = exceptions("cpu"), len(all_cases())
    header = (
        f"# {total - len(found)} of the {total} node cases of onnx {onnx.__version__} pass on the CPU. These do not.\n"
    )
    LIST.write_text(header + "".join(f"{name} {verdict}\n" for name, verdict in found.items()))

"""Runs the kernels for `test_oclgrind.py`, inside the simulator: `oclgrind python under_oclgrind.py WHAT`.

WHAT may also be `any_series` or `any_series_as_a_gpu`, followed by the arguments of `planning/series.py`.
"""

import sys

import pytest

from decoders.attention_cases import case as attention_case
from dualnet import conformance
from dualnet.options import STORAGES
from dualnet_opencl import OpenCL
from dualnet_opencl.codegen import sources
from dualnet_opencl.plan import executable
from graphs import random
from opencl.cases import CASES, Case, as_a_gpu, check, conv, dense, offered, window
from passes.merged_steps import gated_row, inverted_residual, norm_before_a_layer, shifted_windows, squeeze_and_excite
from planning.series import main as run_series
from random_graphs.changing import changing_graph, check_series

FAULTS = {  # the result of "broadcast" has 210 elements
    "write": ("broadcast", "finish(row, column);", "finish(row, column); if (!row && !column) output[210] = 0;"),
    "race": ("sum_rows", "shared[item] = value;", "shared[item / 2] = value;"),
}


def own_buffers(buffers, alignment, capacity):
    """In an arena, a kernel could overrun a tensor unseen."""
    for index, buffer in enumerate(buffers):
        buffer.index = index
    return [buffer.nbytes for buffer in buffers]


def defaults(patch):
    for case in CASES.values():
        check(case)


def other_families(patch):
    """One case of each primitive that has kernels of its own."""
    for prefix in ("proposal/few", "roi_pooling/scaled", "binary_convolution"):
        case = next(case for case in conformance.CASES if case.name.startswith(prefix))
        assert conformance.check(case, backend="opencl").problem is None


def core_ops(patch):
    for case in conformance.CASES:
        if case.lower and "ties" not in case.name and "prime" not in case.name:  # those repeat the same slow kernels
            assert conformance.check(case, backend="opencl").problem is None, case


def variants(patch):
    as_a_gpu(patch)
    small = conv((1, 16, 3, 2), 17, window(3, pad=1), residual=True)
    for case in (small, CASES["depthwise_strided"], CASES["attention_masked"], CASES["max_pool"], dense((1, 9), 5)):
        kinds = {"split" if "split" in name else name: name for name in offered(case)}
        for kernel in [k for k in kinds.values() if "winograd" not in k or "32x32" in k]:
            check(case, kernel)
    check(CASES["conv_stem"])


def merged_steps(patch):
    as_a_gpu(patch, max_group=64)
    for function, (x,), _ in (
        norm_before_a_layer(5),
        shifted_windows(9),
        squeeze_and_excite((3, 6, 3, 3), 3),
        squeeze_and_excite((2, 270, 7, 7), 3),
        inverted_residual((2, 5, 6, 5), 18, (3, 3), 2, 1),
        gated_row(272, 11, norm="layer"),
        gated_row(48, 11, 4, "uint8"),
    ):
        check(Case(function, [x]))


def storages(patch):
    for storage in STORAGES:
        for name in ("dense_one_row", "depthwise_strided", "broadcast"):
            check(CASES[name], storage=storage, precision="f16" if name != "broadcast" else "f32")
    check(CASES["conv_odd_everything"], storage="image_buffer", precision="f16")


def series(patch):
    """One plan at several sizes, which are small but on both sides of a vector's edge."""
    as_a_gpu(patch)
    for seed in range(200, 210):
        proto, shapes = changing_graph(seed)
        sizes = [
            dict.fromkeys("nm", 2) | dict(zip("thw", each, strict=True)) for each in [(8, 4, 4), (5, 5, 3), (9, 3, 6)]
        ]
        check_series(
            proto,
            [{name: random([own.get(n, n) for n in shape]) for name, shape in shapes.items()} for own in sizes],
            "opencl",
        )


def node_cases(patch):
    assert not run_series(["nodes", "--only", "hardmax_axis"])


def any_series(patch):
    sys.exit(run_series(sys.argv[2:]))


def any_series_as_a_gpu(patch):
    as_a_gpu(patch)
    any_series(patch)


def decoders(patch):
    rotary = {"angles": (2, 3), "pairing": "halves", "heads": (5, 1), "sizes": (10, 6)}
    few = attention_case(2, past=70, spans=[(63, 65), (5, 7)], cache="fixed", **rotary)
    for kernel in ("attention_few", "attention_few_split"):
        few.check(backend="opencl", kernels={"node": kernel})
    attention_case(5, past=33, cache="growing", behind=9, ahead=0, **rotary).check(backend="opencl")


if __name__ == "__main__":
    (device,), what = OpenCL.devices(), sys.argv[1]
    assert "Oclgrind" in device.name, device
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(executable, "assign_offsets", own_buffers)
        patch.setattr("dualnet_opencl.driver.runtime.Runtime._spare_size", lambda self, nbytes: max(nbytes, 1))
        if what in FAULTS:
            name, right, wrong = FAULTS[what]
            patch.setattr(sources, "read", lambda file, read=sources.read: read(file).replace(right, wrong))
            check(CASES[name])
        else:
            globals()[what](patch)

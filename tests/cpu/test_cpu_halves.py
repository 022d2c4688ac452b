"""Halves on either side of the CPU's products, and float32 weights that two bytes can hold."""

import re

import llvmlite.binding as llvm
import numpy as np
import pytest

from dualnet.ir.expr import F16, F32
from dualnet.ops.attention import Attention
from dualnet.ops.convolution import Conv
from dualnet.ops.window import Window
from dualnet_cpu.host.target import host_target, probe_target
from dualnet_cpu.kernels.common import products
from dualnet_cpu.kernels.common.sink import private_sink
from dualnet_cpu.kernels.common.storage import BF16, narrowest
from dualnet_cpu.kernels.common.strips import strip, tile_of
from graphs import assert_close, compute, network, random

pytestmark = pytest.mark.usefixtures("guard_regions")

ONE_HALF_ROUNDING = 2.0**-11 * 1.02


def upper_halves(weights):
    return (weights.view(np.int32) & -0x10000).view(F32)


def check(function, *arrays, **options):
    net, feeds = network(function, *arrays, backend="cpu", threads=3, strict=True, **options)
    with net:
        got, want = net.run(feeds)["y0"], compute(function, *(x.astype(F32) for x in arrays), backend="reference")
        assert_close(got.astype(F32), want.astype(F32), ONE_HALF_ROUNDING if got.dtype == F16 else 3e-6)
        return net.explain(feeds).steps[0].kernel


@pytest.mark.parametrize(
    ("kind", "rows"),
    [
        *(("halves", rows) for rows in (1, 5, 70)),
        ("halves as floats", 1),
        ("upper halves", 1),
        ("upper halves", 70),
        ("floats", 1),
    ],
)
def test_large_weights_are_kept_in_the_narrowest_exact_type(kind, rows, monkeypatch):
    floats = random((301, 235))
    weights, size = {
        "halves": (floats.astype(F16), 2 if host_target().converts_halves else 4),
        "halves as floats": (floats.astype(F16).astype(F32), 2 if host_target().converts_halves else 4),
        "upper halves": (upper_halves(floats.T.copy()).T, 2),
        "floats": (floats, 4),
    }[kind]
    sizes, pack = [], products.pack_panels
    monkeypatch.setattr(products, "pack_panels", lambda *given: (sizes.append(given[-1].itemsize), pack(*given))[1])
    check(lambda b, x: b.matmul(x, b.constant(weights)), random((rows, 301), weights.dtype))
    assert set(sizes) == {size}


@pytest.mark.parametrize("stranger", [1 + 2.0**-20, 2.0**-30 * 1.001, 65536 + 128])
def test_one_weight_that_needs_float32_keeps_them_all_wide(stranger):
    weights = upper_halves(random((400, 400))).clip(2.0**-8, 4)
    assert narrowest(weights, host_target()) == BF16
    weights[-1, -1] = stranger
    assert narrowest(weights, host_target()) == F32


@pytest.mark.parametrize(("left", "right"), [((3, 2, 37, 21), (3, 1, 21, 19)), ((2, 90, 70), (70, 33))])
def test_products_of_fed_halves(left, right):
    check(lambda b, x, y: b.matmul(x, y), random(left, F16), random(right, F16))


@pytest.mark.parametrize(
    ("channels", "size", "stride", "pad", "groups"),
    [(3, 3, 2, 1, 1), (3, 1, 1, 0, 1), (21, 1, 2, 0, 1), (22, 1, 1, 0, 2), (10, 1, 1, 1, 1), (22, 2, 1, 0, 2)],
)
@pytest.mark.parametrize("gaps", [0, 3])
def test_convolutions_of_halves(channels, size, stride, pad, groups, gaps):
    op = Conv(Window((size, size), (stride, stride), (1, 1), (pad, pad), (pad, pad)), groups)
    weights = random((16, channels // groups, size, size), F16)

    def layer(b, x):
        return b.add(op, b.transpose(b.narrow(x, 3, 0, channels), (0, 3, 1, 2)), b.constant(weights))

    check(layer, random((2, 13, 11, channels + gaps), F16))


def test_winograd_takes_halves():
    op, weights = Conv(Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1))), random((64, 67, 3, 3), F16)
    x = random((1, 24, 23, 67), F16)
    x[0, :5, :5] *= 1e-4  # patches at this edge are summed directly
    assert "winograd" in check(lambda b, x: b.add(op, b.transpose(x, (0, 3, 1, 2)), b.constant(weights)), x)


def test_attention_of_halves():
    shapes = (1, 2, 53, 20), (1, 2, 20, 9), (1, 2, 9, 16)
    check(lambda b, *x: b.add(Attention(0.25), *x), *(random(shape, F16) for shape in shapes))


@pytest.mark.parametrize("stored", [F32, F16, BF16], ids=str)
def test_one_row_asks_ahead_for_every_line_that_it_reads(stored):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = probe_target("x86_64-unknown-linux-gnu", "haswell")
    tile = tile_of(target, F32, 2)._replace(rows=1)
    code = strip.assembly(F32, tile, True, 0, private_sink(F32, 64).form._replace(private=False), stored, target=target)
    loop = max(re.split(r"\n\tj|\n\.LBB", code), key=lambda block: block.count("vfmadd"))
    assert loop.count("prefetch") * 64 >= loop.count("vfmadd") * 8 * stored.itemsize > 0

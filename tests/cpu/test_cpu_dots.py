"""The dot products of the vector type: exact here, and one instruction where a CPU has one."""

import ctypes

import llvmlite.binding as llvm
import numpy as np
import pytest

from dualnet.ir.expr import I32
from dualnet_cpu.codegen.dots import I8, I16, U8, dot, first_byte_type
from dualnet_cpu.codegen.native import routine
from dualnet_cpu.host.target import probe_target

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
ANY, FACTORS = 1 << 17, 3


@routine
def dots(e, first, second, lanes, largest_pair):
    totals, a, b = e.arguments(3)
    count = 4 * lanes // first.itemsize
    factors = [
        (e.load(a + 4 * lanes * i, first, count), e.load(b + 4 * lanes * i, second, count)) for i in range(FACTORS)
    ]
    e.store(totals, dot(e.load(totals, I32, lanes), *factors, largest_pair=largest_pair))


@pytest.mark.parametrize("lanes", [2, 4, 16])
@pytest.mark.parametrize(
    ("first", "second", "limit"),
    [(U8, I8, 128), (U8, I8, 64), (U8, I8, 32), (I8, I8, 128), (U8, U8, 256), (I16, I16, 1 << 15)],
)
def test_sums_are_exact_at_the_extremes(first, second, limit, lanes):
    rng, shape = np.random.default_rng(0), (FACTORS, lanes, 4 // first.itemsize)
    function = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 3)(
        dots.address(first, second, lanes, 2 * 255 * limit)
    )
    for _ in range(50):
        a = rng.choice([np.iinfo(first).min, 1, np.iinfo(first).max], shape, p=[0.2, 0.1, 0.7]).astype(first)
        b = rng.choice([max(-limit, np.iinfo(second).min), limit - 1], shape).astype(second)
        totals = rng.integers(-1000, 1000, lanes, np.int32)
        want = (totals + (a.astype(np.int64) * b).sum((0, 2))).astype(np.int32)
        function(totals.ctypes.data, a.ctypes.data, b.ctypes.data)
        np.testing.assert_array_equal(totals, want)


@pytest.mark.parametrize(
    ("triple", "cpu", "largest_pair", "counts"),
    [
        (X86, "cascadelake", ANY, {"vpdpbusd": 3}),
        (X86, "alderlake", ANY, {"vpdpbusd": 3}),
        (X86, "skylake-avx512", ANY, {"vpmaddubsw": 0, "vpmaddwd": 6}),
        (X86, "haswell", 32767, {"vpmaddubsw": 3, "vpmaddwd": 3}),
        (X86, "haswell", 10000, {"vpmaddubsw": 3, "vpmaddwd": 1}),
        (X86, "x86-64", 10000, {"pmaddubsw": 0, "pmaddwd": 6}),
        (ARM, "neoverse-n1", ANY, {"sdot": 3}),
        (ARM, "cortex-a72", ANY, {"sdot": 0, "smull": 3}),
    ],
)
def test_each_cpu_gets_its_own_instructions(triple, cpu, largest_pair, counts):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = probe_target(triple, cpu)
    code = dots.assembly(first_byte_type(target), I8, target.lanes(I32), largest_pair, target=target)
    assert {name: code.split().count(name) for name in counts} == counts

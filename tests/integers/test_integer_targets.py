"""The integer kernels' inner loops for other CPUs than this one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import pytest

from dualnet_cpu.host.target import host_target, probe_target
from dualnet_cpu.kernels.integer.amx import multiply_tiles
from dualnet_cpu.kernels.integer.methods import method_of
from dualnet_cpu.kernels.integer.sums import multiply_strip

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"


@pytest.mark.parametrize(
    ("triple", "cpu", "instruction", "mnemonic", "count", "most_others"),
    [
        (X86, "znver3", "pairs", "vpmaddubsw", 24, 75),
        (X86, "haswell", "words", "vpmaddwd", 48, 90),
        (X86, "alderlake", "dots", "vpdpbusd", 24, 25),
        (X86, "cascadelake", "dots", "vpdpbusd", 48, 30),
        (X86, "sapphirerapids", "amx", "tdpbusd", 4, 32),
        (ARM, "neoverse-n1", "dots", "sdot", 48, 32),
    ],
)
def test_inner_loops_hold_little_but_products(triple, cpu, instruction, mnemonic, count, most_others):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = probe_target(triple, cpu)
    method, multiplier = method_of(target, instruction, 64), multiply_tiles if instruction == "amx" else multiply_strip
    blocks = re.split(r"\n\.LBB|\n\tj|\n\tb\.", multiplier.assembly(method, method.vectors, target=target))
    loop = max(blocks, key=lambda block: block.count(mnemonic))
    assert loop.count(mnemonic) == count
    assert len(re.findall(r"\n\t[a-z{]", loop)) - count <= most_others


@pytest.mark.skipif(not host_target().is_x86, reason="the narrow target is an x86 CPU")
def test_a_cpu_with_only_sse2_gives_the_same_sums():
    kernels = Path(__file__).with_name("test_integer_kernels.py")
    chosen = "cpu and (first and asymmetric or 3x3 and not asymmetric and not largest or quantising or tables)"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", kernels, "-k", chosen]
    run = subprocess.run(command, env={**os.environ, "NUMBA_CPU_NAME": "x86-64"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout

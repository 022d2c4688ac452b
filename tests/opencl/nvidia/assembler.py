"""Compiles kernels for NVIDIA's cards without one: clang and libclc write the PTX, and NVIDIA's ptxas assembles it.

The driver has a compiler of its own, so its registers may differ from these by a few.
"""

import os
import re
import subprocess
from importlib import metadata
from pathlib import Path

from dualnet_opencl.device import hopper
from opencl.nvidia import clang

GENERATIONS = ("sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120")
_LIBRARY = Path("/usr/lib/clc/nvptx64--nvidiacl.bc")
_SPARE_BYTES = 16
"""So much may spill, for the few registers by which the compilers differ."""


def to_ptx(source):
    assert _LIBRARY.exists(), "these tests need libclc; `make test` installs it"
    target = [
        "-target",
        "nvptx64-nvidia-nvcl",
        "-march=sm_80",
        "-Xclang",
        "-mlink-builtin-bitcode",
        "-Xclang",
        _LIBRARY,
    ]
    return clang.run(source, "-x", "cl", "-cl-std=CL1.2", "-fasm", "-O2", "-S", *target)


def assemble(ptx, generation, launch):
    """Fails on PTX that this generation does not have, and on registers or arrays that spill into memory, and on a
    `wgmma` that would have to wait for the one before.
    """
    text = re.sub(r"\.version .*\n\.target sm_\d+", f".version 9.0\n.target {generation.rstrip('a')}", ptx).encode()
    text = hopper.activate(text) if hopper.MARK in ptx else text
    text = hopper.shield_negations(text)
    group = b".reqntid %d, 1, 1\n" % launch.group_size  # which the driver's compiler writes, and clang does not
    text = hopper.allow_registers(re.sub(rb"\.entry [^{]*", rb"\g<0>" + group, text), launch.registers)
    ptxas = metadata.distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13/bin/ptxas")
    options = [f"--gpu-name={generation}", "--verbose", "--output-file", os.devnull]
    done = subprocess.run([ptxas, *options, "-"], input=text.decode(), capture_output=True, text=True)
    report = f"{launch.name} for {generation}: {done.stderr[:3000]}"
    assert done.returncode == 0, report
    assert max(map(int, re.findall(r"(\d+) bytes (?:spill stores|stack frame)", done.stderr))) <= _SPARE_BYTES, report
    assert "Performance Loss" not in done.stderr, report

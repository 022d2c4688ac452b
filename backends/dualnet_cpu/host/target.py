"""What the CPU can do."""

from __future__ import annotations

import contextlib
import os
import platform
from dataclasses import dataclass, replace
from functools import cache

import llvmlite.binding as llvm
import numpy as np

from dualnet.errors import BackendError
from dualnet.support.system import processor

_PROBE = """
define void @probe(ptr %floats, ptr %halves, ptr %words) {
  %x = load <16 x float>, ptr %floats
  %h = load <16 x half>, ptr %halves
  %y = fpext <16 x half> %h to <16 x float>
  %z = call <16 x float> @llvm.fmuladd.v16f32(<16 x float> %x, <16 x float> %y, <16 x float> %x)
  store <16 x float> %z, ptr %floats
  %w = load <8 x i64>, ptr %words
  %c = call <8 x i64> @llvm.ctpop.v8i64(<8 x i64> %w)
  %s = call <8 x i64> @llvm.bswap.v8i64(<8 x i64> %w)
  %both = xor <8 x i64> %c, %s
  store <8 x i64> %both, ptr %words
  ret void
}
define i32 @dots(<32 x i8> %a, <32 x i8> %b, ptr %out) {
  %unsigned = zext <32 x i8> %a to <32 x i32>
  %signed = sext <32 x i8> %b to <32 x i32>
  %mixed = mul <32 x i32> %unsigned, %signed
  %first = call i32 @llvm.vector.reduce.add.v32i32(<32 x i32> %mixed)
  store i32 %first, ptr %out
  %squares = mul <32 x i32> %signed, %signed
  %second = call i32 @llvm.vector.reduce.add.v32i32(<32 x i32> %squares)
  ret i32 %second
}
declare i32 @llvm.vector.reduce.add.v32i32(<32 x i32>)
declare <16 x float> @llvm.fmuladd.v16f32(<16 x float>, <16 x float>, <16 x float>)
declare <8 x i64> @llvm.ctpop.v8i64(<8 x i64>)
declare <8 x i64> @llvm.bswap.v8i64(<8 x i64>)
"""
_SUM = "define <2 x i64> @sum(<2 x i64> %a, <2 x i64> %b) { %c = add <2 x i64> %a, %b  ret <2 x i64> %c }"


@dataclass(frozen=True)
class Target:
    """The instruction set that code is compiled for. Its `repr` is part of every cache key."""

    triple: str
    cpu: str
    features: str
    vector_bytes: int = 16
    registers: int = 16
    converts_halves: bool = False
    counts_bits: bool = False
    """It has a vector instruction for population counts."""
    shuffles_bytes: bool = False
    """It has x86's `pshufb`, a table look-up for each byte, on its widest vectors."""
    dots_bytes: bool = False
    """One instruction adds four products of bytes to each lane: x86's `vpdpbusd` or Arm's `sdot`."""
    l1_bytes: int = 32 << 10

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_xeon(self) -> bool:
        """Its cores lie far apart on a mesh, and two threads share each one's decoder."""
        return self.vector_bytes == 64 and not self.cpu.startswith("znver")

    @property
    def streamed_bytes(self) -> float:
        """Roughly how many bytes a cycle one core gets from beyond its own caches."""
        return 3 if self.is_xeon else 6

    def lanes(self, dtype: np.dtype) -> int:
        return self.vector_bytes // dtype.itemsize

    def code_generator(self) -> llvm.TargetMachine:
        target = llvm.Target.from_triple(self.triple)
        reloc = "static" if self.is_x86 else "default"  # with the large code model: sections may land far apart
        tuning = ["+fast-dpwssd"] * (self.is_x86 and self.dots_bytes)  # else LLVM takes `vpdpwssd` apart
        features = ",".join(filter(None, [self.features, *tuning]))
        return target.create_target_machine(self.cpu, features, 2, reloc, "jitdefault", jit=True)


def probe_target(triple: str, cpu: str, features: str = "") -> Target:
    """LLVM does not list the features of a named CPU, so compile a little and look at the instructions."""
    bare = Target(triple, cpu, features)
    code = bare.code_generator().emit_assembly(llvm.parse_assembly(_PROBE, llvm.create_context()))
    if bare.is_arm:
        return Target(triple, cpu, features, 16, 32, converts_halves=True, counts_bits=True, dots_bytes="sdot" in code)
    width = 64 if "%zmm" in code else 32 if "%ymm" in code else 16
    registers = 32 if width == 64 else 16
    shuffles = any("pshufb" in line and f"%{'xyz'[width // 32]}mm" in line for line in code.splitlines())
    halves, counts, dots = (name in code for name in ("vcvtph2ps", "vpopcntq", "vpdpbusd"))
    return Target(triple, cpu, features, width, registers, halves, counts, shuffles, dots)


def _has_sse2(cpu: str) -> bool:
    """Asked in 32-bit mode, where a name that LLVM does not know leaves the process alive."""
    generator = Target("i686-unknown-unknown", cpu, "").code_generator()
    return "paddq" in generator.emit_assembly(llvm.parse_assembly(_SUM, llvm.create_context()))


@cache
def host_target() -> Target:
    """This CPU, or the narrower one that `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` name."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, features = llvm.get_process_triple(), ""
    with contextlib.suppress(RuntimeError):  # some systems do not tell
        features = llvm.get_host_cpu_features().flatten()
    host = replace(
        probe_target(triple, llvm.get_host_cpu_name(), features), l1_bytes=_plausible(processor().l1_bytes, 32 << 10)
    )
    if not (name := os.environ.get("NUMBA_CPU_NAME")):
        return host
    if host.is_x86 and name != "generic" and not _has_sse2(name):
        raise BackendError(f"NUMBA_CPU_NAME={name} names no 64-bit CPU that LLVM knows; this one is {host.cpu}")
    named = probe_target(triple, name, os.environ.get("NUMBA_CPU_FEATURES", ""))
    if any(
        getattr(named, ability) > getattr(host, ability) for ability in ("vector_bytes", "counts_bits", "dots_bytes")
    ):
        raise BackendError(f"NUMBA_CPU_NAME={name} asks for instructions that this CPU ({host.cpu}) lacks")
    return named


def cpu_name() -> str:
    return processor().name or platform.machine()


def l2_bytes() -> int:
    return _plausible(processor().l2_bytes, 512 << 10)


def _plausible(cache_bytes: int, usual: int) -> int:
    return cache_bytes if cache_bytes >= usual // 2 else usual

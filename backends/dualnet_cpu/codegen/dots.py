"""Exact dot products of narrow integers: each int32 lane gains the products of the elements that lie in its bytes.

| CPU | bytes | int16 |
| --- | --- | --- |
| VNNI, with AVX2 or AVX-512 | `vpdpbusd` | `vpdpwssd` |
| other x86 | `vpmaddubsw` where it cannot saturate, else `vpmaddwd` on the even and the odd bytes | `vpmaddwd` |
| Arm | `sdot`, or widening products | widening products |
"""

from __future__ import annotations

from functools import reduce
from operator import add

import numpy as np

from dualnet.ir.expr import I32
from dualnet_cpu.codegen.vectors import Vec
from dualnet_cpu.host.target import Target

I8, U8, I16, U16 = map(np.dtype, ("int8", "uint8", "int16", "uint16"))
LARGEST_INT16 = (1 << 15) - 1
_X86_NAMES = {
    "pmaddwd": {16: "sse2.pmadd.wd", 32: "avx2.pmadd.wd", 64: "avx512.pmaddw.d.512"},
    "pmaddubsw": {16: "ssse3.pmadd.ub.sw.128", 32: "avx2.pmadd.ub.sw", 64: "avx512.pmaddubs.w.512"},
}


def first_byte_type(target: Target) -> np.dtype:
    """What the first factor should be for `dot` to be quick. The second should be int8."""
    return U8 if target.is_x86 else I8


def dot(total: Vec, *factors: tuple[Vec, Vec], largest_pair: int = 1 << 17) -> Vec:
    """`total`, plus for each `(a, b)` the sums of four products of bytes, or of two products of int16. Sums wrap.

    `largest_pair` bounds `abs(a[0] * b[0] + a[1] * b[1])` for all neighbouring bytes. Without VNNI a low bound halves
    the work, and a lower one lets several factors be added in 16 bits first, so pass them together.
    """
    target, (first, second) = total.e.target, factors[0]
    width = 4 * total.lanes
    assert total.dtype == I32 and all(x.lanes * x.dtype.itemsize == width for pair in factors for x in pair)
    if width > target.vector_bytes:
        halves = [
            dot(_half(total, i), *((_half(a, i), _half(b, i)) for a, b in factors), largest_pair=largest_pair)
            for i in (0, 1)
        ]
        return halves[0].shuffle(range(total.lanes), halves[1])
    native = (first.dtype, second.dtype) == (first_byte_type(target), I8) and width >= 16
    if native and target.is_x86 and not target.dots_bytes and target.shuffles_bytes and largest_pair <= LARGEST_INT16:
        pairs = [_x86("pmaddubsw", I16, a, b) for a, b in factors]
        together, ones = LARGEST_INT16 // max(largest_pair, 1), total.e.constant(1, I16, 2 * total.lanes)
        for start in range(0, len(pairs), together):
            total = _dot_words(total, reduce(add, pairs[start : start + together]), ones)
        return total
    for a, b in factors:
        if a.dtype == I16:
            total = _dot_words(total, a, b)
        elif native and target.dots_bytes:
            total = _dot_bytes(total, a, b)
        else:
            total = _dot_widened(total, a, b)
    return total


def _half(x: Vec, index: int) -> Vec:
    return x.shuffle(range(index * x.lanes // 2, (index + 1) * x.lanes // 2))


def _x86(instruction: str, result: np.dtype, a: Vec, b: Vec) -> Vec:
    width = a.lanes * a.dtype.itemsize
    return a.e.call(f"llvm.x86.{_X86_NAMES[instruction][width]}", a.e.constant(0, result, a.lanes // 2), a, b)


def _dot_bytes(total: Vec, a: Vec, b: Vec) -> Vec:
    if total.e.target.is_x86:
        return total.e.call(f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}", total, total, a.view(I32), b.view(I32))
    return total.e.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total, total, a, b)


def _dot_words(total: Vec, a: Vec, b: Vec) -> Vec:
    target = total.e.target
    if not target.is_x86 or total.lanes < 4:
        return total + _neighbours_added(a.cast(I32) * b.cast(I32))
    if target.dots_bytes:
        return total.e.call(f"llvm.x86.avx512.vpdpwssd.{32 * total.lanes}", total, total, a.view(I32), b.view(I32))
    return total + _x86("pmaddwd", I32, a, b)


def _dot_widened(total: Vec, a: Vec, b: Vec) -> Vec:
    if total.e.target.is_x86:
        for x, y in zip(_even_and_odd(a), _even_and_odd(b), strict=True):
            total = _dot_words(total, x, y)
        return total
    word = U16 if a.dtype == b.dtype == U8 else I16  # holds any one product
    products = a.cast(word) * b.cast(word)
    if total.e.target.is_arm and total.lanes == 4:
        name = f"llvm.aarch64.neon.{'s' if word == I16 else 'u'}addlp.v4i32.v8i16"
        low, high = (total.e.call(name, total, _half(products, index)) for index in (0, 1))
        return total + _neighbours_added(low.shuffle(range(8), high))
    return total + _neighbours_added(_neighbours_added(products.cast(I32)))


def _even_and_odd(x: Vec) -> tuple[Vec, Vec]:
    words = x.view(I16 if x.dtype == I8 else U16)
    return (words << 8 >> 8).view(I16), (words >> 8).view(I16)


def _neighbours_added(x: Vec) -> Vec:
    if x.e.target.is_arm and x.lanes == 8:  # LLVM does not find this instruction by itself
        return x.e.call("llvm.aarch64.neon.addp.v4i32", _half(x, 0), _half(x, 0), _half(x, 1))
    return x.shuffle(range(0, x.lanes, 2)) + x.shuffle(range(1, x.lanes, 2))

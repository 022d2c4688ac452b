"""Edits to a program's binary, which on NVIDIA is PTX text, most of them for Hopper and later chips.

NVIDIA's OpenCL compiler refuses Hopper's own instructions in source, but its driver accepts them in a binary. Kernels
write them behind a comment sign, and we take it away between the two. The probe tries that on each device first.
"""

import re

MARK = "//hopper "
REVISION = 1
"""Part of each cached binary's key. Raise it when an edit changes."""

_REGISTERS = 1 << 16
_GROUP_SIZE = re.compile(rb"\.reqntid (\d+).*")
_EXTREMUM = re.compile(rb"\b(?:min|max)\.[su]32\s+%r\d+, ([^,;]+), ([^,;]+);")
_NEGATION = re.compile(rb"\bneg\.s32\s+(%r\d+), [^;]+;")


def activate(ptx: bytes) -> bytes:
    return ptx.replace(b".target sm_90", b".target sm_90a", 1).replace(MARK.encode(), b"")


def allow_registers(ptx: bytes, registers: int) -> bytes:
    """Beside a fixed size of group, the assembler heeds only a count of groups that must fit on a multiprocessor."""

    def with_count(size: re.Match[bytes]) -> bytes:
        return b"%s\n.minnctapersm %d" % (size[0], max(_REGISTERS // (registers * int(size[1])), 1))

    return _GROUP_SIZE.sub(with_count, ptx) if registers else ptx


def shield_negations(ptx: bytes) -> bytes:
    """Driver 580 merges `max(max(-a, b), c)` on integers into one instruction, and loses the minus sign.

    The compiler makes that form out of plain index arithmetic too, so no way of writing a kernel is safe from it. Such
    a negation is therefore passed through an exclusive or with a zero that the driver cannot know of: all our launches
    have one dimension.
    """
    compared = {operand for pair in _EXTREMUM.findall(ptx) for operand in pair}

    def shield(negation: re.Match[bytes]) -> bytes:
        result = negation[1]
        hide = b" { .reg .b32 zero; mov.u32 zero, %%ctaid.z; xor.b32 %s, %s, zero; }" % (result, result)
        return negation[0] + hide if result in compared else negation[0]

    return _NEGATION.sub(shield, ptx)

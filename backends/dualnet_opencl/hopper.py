"""Hopper's own instructions, which NVIDIA's OpenCL compiler refuses in source but its driver accepts in a binary.

A binary is PTX text. Kernels write those instructions behind a comment sign, and we take it away between the two.
The probe tries that on each device first. Where it fails, the older tensor-core instructions serve.
"""

MARK = "//hopper "


def activate(ptx: bytes) -> bytes:
    return ptx.replace(b".target sm_90", b".target sm_90a", 1).replace(MARK.encode(), b"")

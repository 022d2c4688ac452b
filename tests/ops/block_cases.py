"""Matrices in blocks for the tests, which work their weights out from the levels and never from the packed bytes."""

from dataclasses import dataclass

import numpy as np

from dualnet.ops.blocks import BlockGather, BlockMatMul
from dualnet_opencl.codegen import sources
from dualnet_opencl.device.target import Target
from graphs import random


def packed(levels, bits):
    """Along the last axis, first level lowest."""
    fields = 8 // bits
    levels = np.pad(levels, [(0, 0)] * (levels.ndim - 1) + [(0, -levels.shape[-1] % fields)])
    return (levels.reshape(*levels.shape[:-1], -1, fields) * (1 << bits) ** np.arange(fields)).sum(-1).astype(np.uint8)


@dataclass(frozen=True)
class Matrix:
    bits: int = 4
    block: int = 32
    depth: int = 96
    columns: int = 37
    zeros: str = ""
    """The type of the zero points, if it has any."""
    scales: str = "float32"

    def __str__(self):
        return f"{self.bits}bit-{self.block}-{self.depth}x{self.columns}-{self.zeros or 'symmetric'}-{self.scales}"

    def parts(self):
        """The levels, the scales and the zero points. The first columns have only the highest and the lowest level."""
        rng, shape = np.random.default_rng(self.depth), (self.columns, -(-self.depth // self.block))
        levels = rng.integers(0, 1 << self.bits, (self.columns, shape[1] * self.block))
        levels[0], levels[1] = (1 << self.bits) - 1, 0
        scales = random(shape) / (1 << self.bits)
        if self.scales == "bfloat16":
            scales = (scales.view(np.int32) & -0x10000).view(np.float32)
        zeros = [rng.uniform(0, 1 << self.bits, shape).astype(self.zeros)] if self.zeros else []
        return levels, scales.astype(self.scales.replace("bfloat16", "float32")), *zeros

    def weights(self):
        levels, scales, *zeros = self.parts()
        zero = zeros[0].astype(float).repeat(self.block, 1) if zeros else 1 << self.bits - 1
        return ((levels - zero) * scales.astype(float).repeat(self.block, 1))[:, : self.depth]

    def operands(self):
        levels, *rest = self.parts()
        return packed(levels, self.bits), *rest

    def times(self, b, x, may_round=False):
        return b.add(BlockMatMul(self.bits, self.block, self.depth, may_round), x, *map(b.constant, self.operands()))

    def at(self, b, indices, lenient=False):
        op = BlockGather(self.bits, self.block, self.depth, lenient)
        return b.add(op, indices, *map(b.constant, self.operands()))


_EMULATED_HALVES = """
INLINE uint raised_zeros(uint zero) { return zero; }

INLINE uint centred_pair(uint word, int pair, uint zero) {
    uint2 levels = (uint2)(word >> 2 * pair * BITS, word >> (2 * pair + 1) * BITS) & CODE_MASK;
    uint bits;
    vstore_half2(convert_float2(levels) - (float)zero, 0, (private half *)&bits);
    return bits;
}

__attribute__((noinline)) float4 multiplied(local uint *exchange, uint4 a, uint2 b, float4 sums) {
    local uint *warp = exchange + get_local_id(0) / 32 * 32 * 6;
    int lane = get_local_id(0) % 32;
    sync_group();
    vstore4(a.s0213, lane, warp), vstore2(b, 64 + lane, warp);
    sync_group();
    for (int other = 0; other < 4; other++) {
        local const half *halves = (local const half *)warp;
        float8 rows = vload_half8(lane / 4 * 4 + other, halves);
        float4 even = vload_half4(64 + lane % 4 * 8 + other, halves);
        float4 odd = vload_half4(68 + lane % 4 * 8 + other, halves);
        sums += (float4)(dot(rows.lo, even), dot(rows.lo, odd), dot(rows.hi, even), dot(rows.hi, odd));
    }
    return sums;
}

#define multiply_matrices(a, b, sums) multiplied(exchange, a, b, sums)
"""


def emulate_tensor_cores(monkeypatch):
    """Lets the tensor-core kernels run on any device, with the matrix instruction acted out in local memory."""
    read = sources.read

    def emulated(name):
        text, start = read(name), f"KERNEL({name}) {{"
        if name not in ("blocks_row", "blocks_mma"):
            return text
        text = text.replace(read("blocks_halves"), _EMULATED_HALVES)
        text = text.replace("multiply_words(Weights", "multiply_in(local uint *exchange, Weights")
        text = text.replace("(ROW_TILES <= 2 ? 4 : 2)", "(2)")
        text = text.replace("multiply_words(", "multiply_in(exchange, ")
        return text.replace(start, f"{start} local uint exchange[6 * GROUP];")

    monkeypatch.setattr(sources, "read", emulated)
    monkeypatch.setattr(Target, "tensor_cores", True)

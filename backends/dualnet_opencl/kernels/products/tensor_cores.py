"""Convolutions and fully connected layers of halves on NVIDIA's tensor cores."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial

from dualnet.ir.expr import F16
from dualnet.ir.graph import Node
from dualnet.ops.convolution import Conv
from dualnet.ops.elementwise import unfuse
from dualnet.ops.matmul import MatMul
from dualnet.ops.window import is_planar
from dualnet.schedule import Task
from dualnet_opencl.codegen import sources
from dualnet_opencl.codegen.launch import Launch
from dualnet_opencl.device import hopper
from dualnet_opencl.device.target import Target
from dualnet_opencl.kernels.products import (
    bands,
    demands,
    extent_of,
    launch_tiles,
    multiplies_floats,
    product_of,
    staging,
    suits_tiles,
)
from dualnet_opencl.kernels.products.ranking import Tile, ranked
from dualnet_opencl.kernels.registry import Variant, family

_HOPPER_LOCAL_BYTES = 227 << 10


@dataclass(frozen=True)
class WarpTile(Tile):
    """For `product_mma.cl`. Its stages must fit into the 48 KB of local memory that OpenCL is given."""

    stages: int
    warp: tuple[int, int]

    def name(self, prefix: str, parts: int) -> str:
        return super().name(f"{prefix}_mma", parts)

    def launch(self, target: Target, codes: str = "") -> Launch:
        launch, (warp_m, warp_n) = Launch("product_mma", target, sources.read("byte_mma") if codes else ""), self.warp
        launch.define(WARP_M=warp_m, WARP_N=warp_n, SLICES=self.threads * warp_m * warp_n // (32 * self.m * self.n))
        return launch


@dataclass(frozen=True)
class HopperTile(Tile):
    """For `product_wgmma.cl`."""

    stages: int
    overlap: bool = False
    """Whether a slab starts before the last has ended, which pays where no second group fits on the multiprocessor."""

    @property
    def local_bytes(self) -> int:
        return 2 * self.stages * self.k * (self.m + self.n)

    @property
    def fills_unit(self) -> bool:
        return 2 * self.local_bytes > _HOPPER_LOCAL_BYTES

    def name(self, prefix: str, parts: int) -> str:
        return super().name(f"{prefix}_wgmma{self.stages}", parts)

    def launch(self, target: Target, codes: str = "") -> Launch:
        launch = Launch("product_wgmma", target, _multiply_slabs(self.n, codes))
        launch.define(HOPPER=f'"{hopper.MARK}"', LOCAL_BYTES=self.local_bytes, OVERLAP=self.overlap)
        if self.threads >= 256 and self.n <= 128:
            launch.registers = 128  # so that 512 threads fit on a multiprocessor
        return launch


_WARP_TILES = (
    WarpTile(128, 128, 32, 128, busy_ns=10.2, alone_ns=7.8, stages=3, warp=(64, 64)),
    WarpTile(128, 64, 32, 128, busy_ns=5.9, alone_ns=7.4, stages=4, warp=(64, 32)),
    WarpTile(64, 64, 64, 128, busy_ns=3.4, alone_ns=4.5, stages=3, warp=(32, 32)),
    WarpTile(128, 32, 32, 128, busy_ns=4.4, alone_ns=9.8, stages=3, warp=(32, 32)),
    WarpTile(32, 32, 64, 128, busy_ns=2.0, alone_ns=1.8, stages=6, warp=(16, 32)),
    WarpTile(16, 32, 128, 128, busy_ns=1.5, alone_ns=1.1, stages=4, warp=(16, 32)),
)
_HOPPER_TILES = (
    HopperTile(128, 256, 64, 256, busy_ns=11.8, alone_ns=0.4, stages=4, overlap=True),
    HopperTile(256, 128, 64, 512, busy_ns=11.9, alone_ns=0.5, stages=4, overlap=True),
    HopperTile(128, 128, 64, 256, busy_ns=7.4, alone_ns=1.6, stages=3),
    HopperTile(128, 64, 64, 256, busy_ns=4.5, alone_ns=6.0, stages=3),
    HopperTile(64, 128, 64, 128, busy_ns=3.8, alone_ns=5.2, stages=3),
    HopperTile(64, 128, 64, 128, busy_ns=4.8, alone_ns=2.0, stages=4),
    HopperTile(64, 64, 64, 128, busy_ns=2.7, alone_ns=4.6, stages=3),
    HopperTile(64, 64, 64, 128, busy_ns=3.3, alone_ns=1.3, stages=6, overlap=True),
    HopperTile(64, 32, 128, 128, busy_ns=2.4, alone_ns=1.8, stages=4),
    HopperTile(64, 64, 128, 128, busy_ns=3.9, alone_ns=0.5, stages=6, overlap=True),
    HopperTile(64, 128, 64, 128, busy_ns=5.5, alone_ns=0.5, stages=8, overlap=True),
)


def tiles_of(target: Target) -> tuple[WarpTile | HopperTile, ...]:
    return _WARP_TILES + (_HOPPER_TILES if target.warpgroups else ())


@family(Conv, fuses=True, accepts=is_planar, priority=2)
@family(MatMul, fuses=True, priority=2)
def offer(node: Node, target: Target) -> Iterator[Variant]:
    op, (x, weights), _, _ = unfuse(node)
    if not target.tensor_cores or not multiplies_floats(node) or not weights.constant or weights.dtype != F16:
        return
    if (x.dtype == F16 or staging.can_fold(node, target)) and (isinstance(op, Conv) or weights.rank == 2):
        wishes, prefix, tiles = demands(node, target), type(op).__name__.lower(), tiles_of(target)
        if band := bands.band_of(node):
            panels = [tile for tile in tiles if tile.n == bands.PANEL]
            for tile, parts in ranked(panels, band.extent(node), target):
                yield Variant(name=tile.name("conv_banded", parts), emit=partial(_emit, tile, parts, band), **wishes)
        for tile, parts in ranked(tiles, extent_of(node), target) if suits_tiles(node) else ():
            yield Variant(name=tile.name(prefix, parts), emit=partial(_emit, tile, parts, None), **wishes)


def _emit(
    tile: WarpTile | HopperTile, parts: int, band: bands.Band | None, task: Task, target: Target
) -> Iterator[Launch]:
    product = band.product(task) if band else product_of(task, target)
    launch, folds = tile.launch(target), staging.can_fold(task.node, target)
    piece = None if folds else staging.piece_in_place(product, tile.n, target)
    if not piece:
        preparation, product = staging.fold(task, target) if folds else staging.align(product, target)
        yield preparation
    launch.define(STAGES=tile.stages, FOLDED=folds, PIECE=2 * (piece or product.chunk))
    if band:
        band.describe(launch)
    launch.read("right", *product.right, 8)
    yield from launch_tiles(launch, product, (tile.m, tile.n, tile.k), tile.threads, parts, 8)


@cache
def _multiply_slabs(columns: int, codes: str) -> str:
    """One `wgmma`, which names each of its up to 128 sums. `codes` is the left type of a product of bytes."""
    count = columns // 2
    registers = ", ".join(f"%{index}" for index in range(count))
    operands = ", ".join(f"SUM_REGISTER(sums[{index}])" for index in range(count))
    types, options = (f"k32.s32.{codes}.s8", "1") if codes else ("k16.f32.f16.f16", "1, 1, 1, 0, 0")
    instruction = f"wgmma.mma_async.sync.aligned.m64n{columns}{types} {{{registers}}}, %{count}, %{count + 1}"
    return (
        f'#define MULTIPLY_SLABS(sums, a, b) asm volatile(HOPPER "{instruction}, {options};\\n" '
        f': {operands} : "l"(a), "l"(b))\n'
    )

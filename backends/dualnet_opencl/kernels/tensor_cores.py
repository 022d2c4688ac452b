"""Convolutions and fully connected layers of halves on NVIDIA's tensor cores."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

from dualnet.expr import F16
from dualnet.graph import Node
from dualnet.ops.convolution import Conv
from dualnet.ops.elementwise import unfuse
from dualnet.ops.matmul import MatMul
from dualnet.schedule import Task
from dualnet_opencl import hopper
from dualnet_opencl.kernels import staging
from dualnet_opencl.kernels.products import Extent, demands, extent_of, launch_tiles, multiplies_floats, product_of
from dualnet_opencl.kernels.tiled import PARTS, suits_tiles, variant_name
from dualnet_opencl.kernels.windows import is_planar
from dualnet_opencl.launch import Launch, ceil_div, moves_as_vectors
from dualnet_opencl.registry import Variant, family
from dualnet_opencl.target import Target


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    warp_m: int
    warp_n: int
    slices: int
    stages: int
    """As many as fit into the 48 KB of local memory that OpenCL is given."""

    @property
    def threads(self) -> int:
        return 32 * (self.m // self.warp_m) * (self.n // self.warp_n) * self.slices


class HopperTile(NamedTuple):
    m: int
    n: int
    k: int
    stages: int
    overlap: int

    @property
    def threads(self) -> int:
        return 2 * self.m


HOPPER_TILES = (
    HopperTile(128, 256, 64, 4, 1),
    HopperTile(128, 128, 64, 3, 0),
    HopperTile(128, 128, 32, 6, 1),
    HopperTile(128, 128, 32, 3, 0),
    HopperTile(256, 128, 64, 4, 1),
    HopperTile(128, 64, 64, 3, 0),
    HopperTile(64, 128, 64, 3, 0),
    HopperTile(64, 64, 64, 3, 0),
    HopperTile(64, 64, 128, 4, 0),
    HopperTile(64, 32, 128, 4, 0),
)
TILES = (
    Tile(128, 128, 32, 64, 64, 1, 3),
    Tile(128, 128, 32, 64, 32, 1, 3),
    Tile(128, 64, 32, 64, 32, 1, 4),
    Tile(64, 128, 32, 32, 64, 1, 4),
    Tile(64, 64, 64, 32, 32, 1, 3),
    Tile(64, 64, 64, 32, 32, 2, 3),
    Tile(64, 64, 32, 32, 32, 1, 3),
    Tile(128, 32, 32, 32, 32, 1, 3),
    Tile(64, 32, 64, 32, 32, 2, 4),
    Tile(32, 32, 64, 16, 32, 2, 6),
    Tile(32, 32, 128, 32, 32, 4, 3),
    Tile(16, 32, 128, 16, 32, 4, 4),
)


def _ranked(extent: Extent, target: Target) -> list[tuple[Tile, int]]:
    def cycles(choice: tuple[Tile, int]) -> float:
        tile, parts = choice
        groups = extent.batch * ceil_div(extent.rows, tile.m) * ceil_div(extent.columns, tile.n) * parts
        resident = ceil_div(groups, target.compute_units)
        depth = ceil_div(extent.depth, parts * tile.k) * tile.k
        loading = (tile.m + tile.n) * depth * 2 / 40
        return resident * (max(loading, tile.m * tile.n * depth / 900) + tile.m * tile.n / 16) + (parts > 1) * 7000

    small = extent.batch * extent.rows * extent.columns < target.compute_units << 14
    splits = [parts for parts in PARTS if parts == 1 or (small and extent.depth >= 256 * parts and parts <= 8)]
    return sorted(((tile, parts) for tile in TILES + HOPPER_TILES * target.warpgroups for parts in splits), key=cycles)


@family(Conv, fuses=True, when=is_planar, priority=1)
@family(MatMul, fuses=True, priority=1)
def offer(node: Node, target: Target) -> Iterator[Variant]:
    op, (x, weights), _, _ = unfuse(node)
    if not target.tensor_cores or not multiplies_floats(node) or not x.dtype == weights.dtype == F16:
        return
    if weights.constant and (suits_tiles(op, node) if isinstance(op, Conv) else weights.rank == 2):
        wishes, prefix = demands(node, target), f"{type(op).__name__.lower()}_mma"
        for tile, parts in _ranked(extent_of(node), target):
            name = variant_name(prefix if isinstance(tile, Tile) else f"{prefix[:-3]}wgmma{tile.stages}", tile, parts)
            yield Variant(name=name, emit=partial(_emit, tile, parts), **wishes)


def _emit(tile: Tile, parts: int, task: Task, target: Target) -> Iterator[Launch]:
    product, folds = product_of(task, target), staging.can_fold(task.node, target)
    if folds or not moves_as_vectors(*product.left, 8):
        preparation, product = staging.fold(task, target) if folds else staging.align(product, target)
        yield preparation
    if isinstance(tile, Tile):
        launch = Launch("product_mma", target)
        launch.define(WARP_M=tile.warp_m, WARP_N=tile.warp_n, SLICES=tile.slices)
    else:
        launch = Launch("product_wgmma", target, _multiply_slabs(tile.n))
        local_bytes = 2 * tile.stages * tile.k * (tile.m + tile.n)
        launch.define(HOPPER=f'"{hopper.MARK}"', LOCAL_BYTES=local_bytes, OVERLAP=tile.overlap)
    launch.define(STAGES=tile.stages, RAGGED=folds)
    if tile.threads >= 256 and tile.n <= 128:
        launch.build_options.append("-cl-nv-maxrregcount=128")  # so that two groups fit on a multiprocessor
    launch.read("right", *product.right, 8)
    yield from launch_tiles(launch, product, tile[:3], tile.threads, parts, 8)


@cache
def _multiply_slabs(columns: int) -> str:
    """One `wgmma`, which names each of its up to 128 sums."""
    count = columns // 2
    registers = ", ".join(f"%{index}" for index in range(count))
    operands = ", ".join(f'"+f"(sums[{index}])' for index in range(count))
    instruction = f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.f16.f16 {{{registers}}}, %{count}, %{count + 1}"
    return (
        f'#define MULTIPLY_SLABS(sums, a, b) asm volatile(HOPPER "{instruction}, 1, 1, 1, 0, 0;\\n" '
        f': {operands} : "l"(a), "l"(b))\n'
    )

"""Convolutions and matrix products of floats in portable tiles."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from dualnet.graph import Node
from dualnet.ops.convolution import Conv
from dualnet.ops.elementwise import unfuse
from dualnet.ops.matmul import MatMul
from dualnet.schedule import Task
from dualnet_opencl.kernels import staging
from dualnet_opencl.kernels.products import (
    Extent,
    Product,
    demands,
    extent_of,
    launch_tiles,
    multiplies_floats,
    product_of,
)
from dualnet_opencl.kernels.windows import is_planar
from dualnet_opencl.launch import Launch, ceil_div
from dualnet_opencl.registry import Variant, family
from dualnet_opencl.target import Target


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    item_m: int
    item_n: int
    speed: float
    """Its share of a GPU's peak when the GPU is full."""

    @property
    def threads(self) -> int:
        return self.m // self.item_m * (self.n // self.item_n)

    def fits(self, target: Target) -> bool:
        return self.threads <= target.max_group and 8 * self.k * (self.m + self.n + 8) <= target.local_bytes


TILES = (
    Tile(128, 128, 8, 8, 8, 0.7),
    Tile(128, 128, 16, 8, 8, 0.7),
    Tile(128, 128, 8, 16, 8, 0.7),
    Tile(128, 64, 16, 8, 8, 0.66),
    Tile(64, 128, 16, 8, 8, 0.66),
    Tile(64, 64, 16, 8, 8, 0.55),
    Tile(64, 64, 16, 4, 4, 0.45),
    Tile(64, 32, 32, 4, 4, 0.4),
    Tile(64, 64, 16, 8, 4, 0.55),
    Tile(128, 32, 16, 8, 4, 0.5),
    Tile(32, 32, 32, 4, 4, 0.35),
)
CPU_TILE = Tile(32, 64, 32, 8, 8, 1)
PARTS = (1, 2, 3, 4, 6, 8, 12, 16)


def ranked(extent: Extent, target: Target) -> list[tuple[Tile, int]]:
    """Tiles with their numbers of parts along k, by a rough estimate of their time."""

    def cycles(choice: tuple[Tile, int]) -> float:
        tile, parts = choice
        groups = extent.batch * ceil_div(extent.rows, tile.m) * ceil_div(extent.columns, tile.n) * parts
        resident = ceil_div(groups, target.compute_units)
        depth = ceil_div(extent.depth, parts * tile.k) * tile.k + 32
        crowding = min(1, 0.35 + resident * tile.threads / 600)
        return resident * tile.m * tile.n * depth / (128 * tile.speed * crowding) + (parts > 1) * (8000 + groups * 20)

    choices = [
        (tile, parts)
        for tile in TILES
        for parts in PARTS
        if tile.fits(target) and (parts == 1 or (extent.depth >= 64 * parts and _is_small(extent, target)))
    ]
    # One tile for all sizes: a CPU's compiler is slow, and its few cores are soon busy.
    first = [(CPU_TILE, 1)] if target.type == "cpu" and CPU_TILE.fits(target) else []
    return first + sorted(choices, key=cycles)


def _is_small(extent: Extent, target: Target) -> bool:
    """Whether the results alone could leave part of the device idle."""
    return extent.batch * extent.rows * extent.columns < max(target.compute_units, 16) << 16


def variant_name(prefix: str, tile: Any, parts: int) -> str:
    return f"{prefix}_{tile.m}x{tile.n}x{tile.k}_t{tile.threads}{f'_split{parts}' if parts > 1 else ''}"


@family(Conv, fuses=True, when=is_planar)
@family(MatMul, fuses=True)
def offer(node: Node, target: Target) -> Iterator[Variant]:
    op, (_, weights), _, _ = unfuse(node)
    if not multiplies_floats(node) or (isinstance(op, Conv) and not suits_tiles(op, node)):
        return
    if isinstance(op, Conv) and not weights.constant and weights.shape[1] % 4:
        return  # only packing can fill the channels up to whole vectors
    wishes, prefix = demands(node, target), type(op).__name__.lower()
    folding = [False] if not staging.can_fold(node, target) else [target.type != "cpu", target.type == "cpu"]
    for folds, (tile, parts) in itertools.product(folding, ranked(extent_of(node), target)):
        name = variant_name(prefix + "_folded" * folds, tile, parts)
        yield Variant(name=name, emit=partial(_emit, tile, parts, folds), **wishes)


def suits_tiles(op: Conv, node: Node) -> bool:
    """Narrow groups would leave most of a tile idle."""
    return op.groups == 1 or node.output.shape[1] // op.groups >= 4


def _emit(tile: Tile, parts: int, folds: bool, task: Task, target: Target) -> Iterator[Launch]:
    if folds:
        preparation, product = staging.fold(task, target)
        yield preparation
    else:
        product = product_of(task, target)
    yield from launch_product(product, tile, parts, target)


def launch_product(product: Product, tile: Tile, parts: int, target: Target) -> Iterator[Launch]:
    right, groups = product.right
    by_rows = not product.chunk and right.stride_of(groups[2]) != 1
    launch = Launch("product_tiled", target)
    launch.define(ITEM_M=tile.item_m, ITEM_N=tile.item_n, RIGHT_BY_ROWS=by_rows)
    if target.ptx and tile.threads == 256:
        launch.build_options.append("-cl-nv-maxrregcount=128")  # so that two groups fit on a multiprocessor
    launch.read("right", right, (groups[0], groups[2], groups[1]) if by_rows else groups, 4)
    return launch_tiles(launch, product, tile[:3], tile.threads, parts, 4)

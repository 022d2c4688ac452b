"""The variants of `BlockMatMul`: for single rows, in portable tiles, and on tensor cores."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from dualnet.backend.blocks import has_constant_matrix
from dualnet.backend.strides import Arrangement
from dualnet.ir.expr import F16
from dualnet.ir.graph import Node
from dualnet.ops.blocks import BlockMatMul
from dualnet.ops.elementwise import unfuse
from dualnet.schedule import Task
from dualnet.support.integers import ceil_div
from dualnet_opencl.codegen import sources
from dualnet_opencl.codegen.launch import Launch, moves_as_vectors
from dualnet_opencl.codegen.tensors import Result
from dualnet_opencl.device.target import Target
from dualnet_opencl.kernels.blocks import PANEL, describe_blocks
from dualnet_opencl.kernels.products import Extent, Operand, Product, launch_tiles, staging
from dualnet_opencl.kernels.products.rows import RowVariant, Surroundings, describe_row, row_group
from dualnet_opencl.kernels.products.tiled import PortableTile, portable_tiles
from dualnet_opencl.kernels.registry import Variant, family

_FEW_ROWS = 4


class WarpTile(NamedTuple):
    """A work-group of `blocks_mma.cl`."""

    rows: int
    columns: int
    slices: int


_LOW, _LOW_AND_DEEP = WarpTile(16, 32, 8), WarpTile(16, 32, 16)
_NARROW, _WIDE = WarpTile(32, 32, 8), WarpTile(32, 64, 4)


def _op(node: Node) -> BlockMatMul:
    op = unfuse(node)[0]
    assert isinstance(op, BlockMatMul)
    return op


def _extent(node: Node) -> Extent:
    columns = node.output.shape[-1]
    return Extent(1, node.output.size // columns, columns, _op(node).depth)


def _suits_tensor_cores(node: Node, target: Target) -> bool:
    """Four words must share their block, and zero points must be whole numbers."""
    op, (_, (x, _, _, *zeros), _, _) = _op(node), unfuse(node)
    whole = op.bits >= 4 and not (op.block * op.bits % 128 or op.depth * op.bits % 128)
    return target.tensor_cores and x.dtype == F16 and whole and all(zero.dtype.kind == "u" for zero in zeros)


@family(BlockMatMul, fuses=True)
def offer(node: Node, target: Target) -> Iterator[Variant]:
    if not has_constant_matrix(node):
        return
    extent, prefix = _extent(node), f"blocks_{_op(node).bits}bit"
    adjacent = [Arrangement(tuple((axis,) for axis in range(node.output.rank)))]
    variant = partial(Variant, reads=adjacent, writes=adjacent)
    row_variant = partial(RowVariant.of, reads=adjacent, writes=adjacent)
    if _suits_tensor_cores(node, target):
        if extent.rows == 1:
            yield row_variant(partial(_by_rows, True), name=f"{prefix}_row_mma")
        for tile in _warp_tiles(extent, target):
            name = f"{prefix}_mma_{tile.rows}x{tile.columns}_split{tile.slices}"
            yield variant(name=name, emit=partial(_on_tensor_cores, tile))
    if extent.rows <= _FEW_ROWS:
        yield row_variant(partial(_by_rows, False), name=f"{prefix}_row")
    for portable, parts in portable_tiles(extent, target):
        yield variant(name=portable.name(prefix, parts), emit=partial(_in_tiles, portable, parts))


def _warp_tiles(extent: Extent, target: Target) -> list[WarpTile]:
    """The best first. Where columns are too few to fill the device, more warps take turns along k."""
    fills = extent.columns > 16 * target.compute_units
    low, tall = ([_LOW, _LOW_AND_DEEP], [_WIDE, _NARROW]) if fills else ([_LOW_AND_DEEP, _LOW], [_NARROW, _WIDE])
    return low + tall if extent.rows <= _LOW.rows else tall + low


def _product(task: Task, chunk: int) -> Product:
    """Its right operand goes unused: the kernels have their own way to read the weights."""
    *rows, last = range(task.node.output.rank)
    groups = ((), tuple(rows), (last,))
    left = Operand(task.inputs[0], groups)
    return Product(_extent(task.node), left, left, Result.of(task), groups, chunk)


def _describe(launch: Launch, task: Task, moves_halves: bool) -> tuple[list[Launch], Product]:
    """What `blocks_row.cl` and `blocks_mma.cl` share. To move its halves as they lie, the input may need a copy."""
    product, op, preparations = _product(task, 8), _op(task.node), []
    if moves_halves and not moves_as_vectors(*product.left, 8):
        preparation, product = staging.align(product, launch.target)
        preparations.append(preparation)
    describe_blocks(launch, task.node, 4)
    launch.sizes(columns=product.extent.columns, depth=op.depth, words=ceil_div(op.depth * op.bits, 32))
    return preparations, product


def _by_rows(on_tensor_cores: bool, task: Task, target: Target, around: Surroundings) -> Iterator[Launch]:
    launch, extent = Launch("blocks_row", target), _extent(task.node)
    preparations, product = _describe(launch, task, on_tensor_cores and not around.norm)
    yield from preparations
    if around.second:
        describe_blocks(launch, around.second.node, 4, "second_")
    op, panels = _op(task.node), ceil_div(extent.columns, PANEL)
    launch.define(TENSOR_CORES=on_tensor_cores, WHOLE_WORDS=op.depth * op.bits % 32 == 0)
    describe_row(launch, product, around, 4, 4)
    launch.registers = 128
    launch.divisors(rows=extent.rows)
    staged_bytes = (2 if on_tensor_cores else 4) * op.depth if around.norm else 0
    yield launch.over_groups(panels * extent.rows, row_group(target, panels, op.row_bytes // 2, staged_bytes))


def _on_tensor_cores(tile: WarpTile, task: Task, target: Target) -> Iterator[Launch]:
    launch, extent = Launch("blocks_mma", target), _extent(task.node)
    preparations, product = _describe(launch, task, True)
    yield from preparations
    launch.read("left", *product.left, 4)
    launch.result(product.result, product.result_groups, 4)
    row_tiles = ceil_div(extent.rows, tile.rows)
    launch.define(ROW_TILES=tile.rows // 8, SLICES=tile.slices)
    launch.sizes(rows=extent.rows)
    launch.divisors(row_tiles=row_tiles)
    yield launch.over_groups(row_tiles * ceil_div(extent.columns, tile.columns), tile.columns * tile.slices)


def _in_tiles(tile: PortableTile, parts: int, task: Task, target: Target) -> Iterator[Launch]:
    launch = Launch("product_tiled", target, sources.read("blocks_weights"))
    launch.define(ITEM_M=tile.item_m, ITEM_N=tile.m * tile.n // (tile.threads * tile.item_m), RIGHT_BY_ROWS=False)
    describe_blocks(launch, task.node, 1)
    return launch_tiles(launch, _product(task, 4), (tile.m, tile.n, tile.k), tile.threads, parts, 4)

"""3x3 convolution by Winograd's F(4x4, 3x3): a quarter of the multiplications, for two more passes over memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from dualnet.backend import WINOGRAD_ROUNDING
from dualnet.ir.expr import F32
from dualnet.ir.graph import Node
from dualnet.ops.convolution import Conv
from dualnet.ops.elementwise import unfuse
from dualnet.ops.window import is_planar
from dualnet.schedule import Task
from dualnet.support.integers import ceil_div
from dualnet_opencl.codegen.launch import MAX_ELEMENTS, Launch
from dualnet_opencl.codegen.tensors import PIXELS, Result, temporary
from dualnet_opencl.device.target import Target
from dualnet_opencl.kernels.products import Extent, Operand, Product, demands, pack_columns
from dualnet_opencl.kernels.products.tiled import PortableTile, launch_product, portable_tiles
from dualnet_opencl.kernels.registry import Variant, family
from dualnet_opencl.kernels.windows import describe_window, over_pixels

_POINTS = 36
_FILTER_TRANSFORM = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
"""For the points 0, 1, -1, 2, -2 and infinity."""
_MATRICES = ((0,), (1,), (2,))
_MIN_CHANNELS = 16
_PAYING_CHANNELS = 64
_PAYING_PATCHES = 64
_PAYING_PRODUCTS = 30_000
"""Patches times channels times features, for each compute unit."""


def _extent(node: Node) -> Extent:
    batch, features, height, width = node.output.shape
    return Extent(_POINTS, batch * ceil_div(height, 4) * ceil_div(width, 4), features, node.inputs[0].shape[1])


def _offer(node: Node, target: Target, paying: bool) -> Iterator[Variant]:
    op, (x, weights), _, _ = unfuse(node)
    assert isinstance(op, Conv)
    plain = op.window.size == (3, 3) and op.window.stride == op.window.dilation == (1, 1) and op.groups == 1
    # The transformed values would lose too much as halves.
    if not plain or op.direct or not weights.constant or not x.dtype == weights.dtype == F32:
        return
    extent = _extent(node)
    narrowest, largest = min(extent[2:]), _POINTS * extent.rows * max(extent[2:])
    if (
        target.storage != "buffer"
        or narrowest < _MIN_CHANNELS
        or 4 * largest > min(target.max_buffer_bytes, MAX_ELEMENTS)
    ):
        return
    large = extent.rows >= _PAYING_PATCHES and math.prod(extent[1:]) >= _PAYING_PRODUCTS * target.compute_units
    if paying == (target.type == "gpu" and narrowest >= _PAYING_CHANNELS and large):
        for tile in (tile for tile, parts in portable_tiles(extent, target) if parts == 1):
            name = tile.name("conv_winograd", 1)
            yield Variant(name=name, rounding=WINOGRAD_ROUNDING, emit=partial(_emit, tile), **demands(node, target))


family(Conv, fuses=True, accepts=is_planar, priority=1)(partial(_offer, paying=True))
family(Conv, fuses=True, accepts=is_planar, priority=-1)(partial(_offer, paying=False))


def _transform_filters(weights: np.ndarray) -> np.ndarray:
    both_axes = np.kron(_FILTER_TRANSFORM, _FILTER_TRANSFORM)
    return (both_axes @ weights.reshape(-1, 9).T).astype(F32).reshape(_POINTS, *weights.shape[:2])


def _emit(tile: PortableTile, task: Task, target: Target) -> Iterator[Launch]:
    op, (_, weights), _, _ = unfuse(task.node)
    assert isinstance(op, Conv) and weights.constant is not None
    x, extent, (batch, features, height, width) = task.inputs[0], _extent(task.node), task.node.output.shape
    patches = (ceil_div(height, 4), ceil_div(width, 4))
    inputs, sums = (temporary((_POINTS, extent.rows, size), F32) for size in (extent.depth, features))

    before = Launch("winograd_input", target)
    before.define(LANES=1)
    before.read("input", x, PIXELS)
    before.write("output", inputs, _MATRICES)
    describe_window(before, op.window, x.shape[2:])
    yield over_pixels(before, (batch, extent.depth, *patches), 1)

    filters = pack_columns(weights.constant, "winograd", extent, 4, _transform_filters)
    product = Product(extent, Operand(inputs, _MATRICES), filters, Result(sums), _MATRICES, chunk=4)
    yield from launch_product(product, tile, 1, target)

    after = Launch("winograd_output", target)
    after.define(LANES=1)
    after.read("input", sums, _MATRICES)
    after.result(Result.of(task), PIXELS)
    after.sizes(height=height, width=width)
    yield over_pixels(after, (batch, features, *patches), 1)

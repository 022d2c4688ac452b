"""3x3 convolution by Winograd's F(4x4, 3x3): a quarter of the multiplications, for two more passes over memory.

A patch that `dualnet.backend.winograd` finds too uneven is summed directly by the last pass.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from dualnet.backend import WINOGRAD_ROUNDING
from dualnet.backend.winograd import INNER_TAPS, MOST_ENERGY_RATIO, channel_gains, corner_points
from dualnet.ir.expr import F32, I32
from dualnet.ir.graph import Node
from dualnet.ir.sizes import typical
from dualnet.ops.convolution import Conv
from dualnet.ops.elementwise import unfuse
from dualnet.ops.window import is_planar
from dualnet.schedule import Task
from dualnet.support.integers import ceil_div
from dualnet_opencl.codegen.launch import MAX_ELEMENTS, Launch
from dualnet_opencl.codegen.tensors import PIXELS, Result, packed, temporary
from dualnet_opencl.device.target import Target
from dualnet_opencl.kernels.products import Extent, Operand, Product, demands, pack_columns
from dualnet_opencl.kernels.products.tiled import PortableTile, launch_product, portable_tiles
from dualnet_opencl.kernels.registry import Variant, family
from dualnet_opencl.kernels.windows import describe_window, over_pixels

_POINTS = 36
_FILTER_TRANSFORM = np.array([[24, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
"""For the points 0, 1, -1, 2, -2 and infinity."""
_TAP_PLACES = corner_points(6) | {tap: _POINTS + index for index, tap in enumerate(INNER_TAPS)}
"""Which of the packed matrices holds each tap."""
_ADDERS = 16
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
    usual = typical(extent)
    large = usual.rows >= _PAYING_PATCHES and math.prod(usual[1:]) >= _PAYING_PRODUCTS * target.compute_units
    if paying == (target.type == "gpu" and narrowest >= _PAYING_CHANNELS and large):
        for tile in (tile for tile, parts in portable_tiles(extent, target) if parts == 1):
            name = tile.name("conv_winograd", 1)
            yield Variant(name=name, rounding=WINOGRAD_ROUNDING, emit=partial(_emit, tile), **demands(node, target))


family(Conv, fuses=True, accepts=is_planar, priority=1)(partial(_offer, paying=True))
family(Conv, fuses=True, accepts=is_planar, priority=-1)(partial(_offer, paying=False))


def _transform_filters(weights: np.ndarray) -> np.ndarray:
    both_axes, taps = np.kron(_FILTER_TRANSFORM, _FILTER_TRANSFORM), weights.reshape(-1, 9).T
    matrices = np.empty((_POINTS + len(INNER_TAPS), taps.shape[1]), F32)
    with np.errstate(all="ignore"):
        matrices[:_POINTS] = both_axes @ taps
    matrices[list(_TAP_PLACES.values())] = taps[list(_TAP_PLACES)]
    return matrices.reshape(-1, *weights.shape[:2])


def _emit(tile: PortableTile, task: Task, target: Target) -> Iterator[Launch]:
    op, (_, weights), _, _ = unfuse(task.node)
    assert isinstance(op, Conv) and weights.constant is not None
    x, extent, (batch, features, height, width) = task.inputs[0], _extent(task.node), task.node.output.shape
    patches = (ceil_div(height, 4), ceil_div(width, 4))
    inputs, sums = (temporary((_POINTS, extent.rows, size), F32) for size in (extent.depth, features))
    uneven = temporary((extent.rows,), I32)

    before = Launch("winograd_input", target)
    before.read("input", x, PIXELS)
    before.write("output", inputs, _MATRICES)
    describe_window(before, op.window, x.shape[2:])
    before.read("gains", packed(weights.constant, "gains", (extent.depth,), F32, channel_gains), [(0,)])
    before.write("uneven", uneven, [(0,)])
    team = min(target.group, max(extent.depth & -extent.depth, 2 * _ADDERS))  # divides the channels, or is a warp
    before.divisors(team=team, patches_down=patches[0], patches_across=patches[1])
    before.sizes(patches=extent.rows, channels=extent.depth, adders=min(team, _ADDERS))
    before.sizes(out_height=height, out_width=width, most_energy_ratio=MOST_ENERGY_RATIO)
    yield before.over(extent.rows * team)

    with_taps = extent._replace(batch=_POINTS + len(INNER_TAPS))
    filters = pack_columns(weights.constant, "winograd", with_taps, 4, _transform_filters)
    product = Product(extent, Operand(inputs, _MATRICES), filters, Result(sums), _MATRICES, chunk=4)
    yield from launch_product(product, tile, 1, target)

    after = Launch("winograd_output", target)
    after.define(LANES=1, TAP_PLACES=", ".join(str(_TAP_PLACES[tap]) for tap in range(9)))
    after.read("input", sums, _MATRICES)
    after.read("uneven", uneven, [(0,)])
    after.read("pixels", x, PIXELS)
    after.read("filters", *filters)
    describe_window(after, op.window, x.shape[2:])
    after.result(Result.of(task), PIXELS)
    after.sizes(rows=height, columns=width, channels=extent.depth)
    yield over_pixels(after, (batch, features, *patches), 1)

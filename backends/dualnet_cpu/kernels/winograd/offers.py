"""Where Winograd's method pays, and how its work is cut into jobs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dualnet.backend import WINOGRAD_ROUNDING
from dualnet.backend.strides import CHANNELS_LAST
from dualnet.backend.winograd import MOST_ENERGY_RATIO
from dualnet.ir.expr import F32, compute_dtype
from dualnet.ir.graph import Node, Shape
from dualnet.ir.layout import DTYPE_NAMES
from dualnet.ir.sizes import deferred, same, typical
from dualnet.ops.convolution import Conv
from dualnet.ops.elementwise import unfuse
from dualnet.schedule import Task
from dualnet.support.integers import ceil_div, round_up
from dualnet_cpu.host.allocation import CACHE_LINE, aligned_zeros
from dualnet_cpu.host.target import Target
from dualnet_cpu.kernels.common.families import family
from dualnet_cpu.kernels.common.launch import MAX_JOBS, CpuKernel, Launch, Machine, grid_offsets, job_count
from dualnet_cpu.kernels.common.sink import private_sink, sink_of
from dualnet_cpu.kernels.common.strips import Tile, ranked_tiles, strip
from dualnet_cpu.kernels.common.sweep import sweep
from dualnet_cpu.kernels.winograd.patches import Winograd, collect_patches, spread_patches, winograd_job
from dualnet_cpu.kernels.winograd.transforms import POINTS, Packing

_TRANSFORM_CYCLES = {2: 45, 4: 150}  # for one vector of one patch, in either direction


def _cycles(size: int, image: Shape, channels: int, features: int, target: Target) -> float:
    """For one image, so that the choice, and with it the packing, does not change with the batch. Size 1 is direct."""
    lanes = target.lanes(F32)
    patches, points = math.prod(ceil_div(extent, size) for extent in image), (size + 2) ** 2
    products = patches * points * (channels + 6 * (size > 1)) * features / (2 * lanes)
    transforms = patches * (channels + features) / lanes * _TRANSFORM_CYCLES.get(size, 0)
    streaming = 4 * points * channels * features / target.streamed_bytes
    return max(products, streaming) + 0.25 * min(products, streaming) + transforms


def _is_plain_3x3(op: Conv) -> bool:
    window = op.window
    return window.size == (3, 3) and window.stride == window.dilation == (1, 1) and op.groups == 1 and not op.direct


def _offer(node: Node, machine: Machine, faster_than_direct: bool) -> Iterator[CpuKernel]:
    op, (x, weights), _, _ = unfuse(node)
    (features, channels), lanes = weights.shape[:2], machine.target.lanes(F32)
    if compute_dtype(x.dtype) != F32 or weights.constant is None or channels < lanes:
        return
    cycles = partial(
        _cycles, image=typical(node.output.shape[2:]), channels=channels, features=features, target=machine.target
    )
    tiles = ranked_tiles(machine, F32, features, narrow_tail=False)
    if 4 * 36 * channels * features > machine.l2_bytes:  # a panel for each thread, or they all stream the same weights
        tiles.sort(key=lambda tile: (tile.vectors == 1, -min(ceil_div(features, tile.width), machine.threads)))
    tile = tiles[0]
    for size in sorted(POINTS, key=cycles):
        if (cycles(size) < 0.9 * cycles(1)) == faster_than_direct:
            cut = _cut(machine, size, tile, x.shape, node.output.shape)
            shared_bytes = ((size + 2) ** 2 + 1) * cut.point_stride * cut.shared
            yield CpuKernel(
                name=f"winograd{size}_{DTYPE_NAMES[x.dtype]}_{tile}",
                rounding=WINOGRAD_ROUNDING,
                reads=[CHANNELS_LAST],
                writes=[CHANNELS_LAST],
                scratch=[] if same(shared_bytes, 0) else [shared_bytes],
                launches=partial(_launches, machine, op, size, tile, cut),
            )


family(Conv, accepts=_is_plain_3x3, fuses=True, priority=2)(partial(_offer, faster_than_direct=True))
family(Conv, accepts=_is_plain_3x3, fuses=True, priority=-1)(partial(_offer, faster_than_direct=False))  # for tuning


class _Cut(NamedTuple):
    patches: int
    blocks: int
    block_patches: int
    groups: int
    shared: bool
    row_stride: int
    point_stride: int


@deferred
def _cut(machine: Machine, size: int, tile: Tile, x: Shape, output: Shape) -> _Cut:
    (batch, features, height, width), channels, points = output, x[1], (size + 2) ** 2
    patches, panels = batch * ceil_div(height, size) * ceil_div(width, size), ceil_div(features, tile.width)
    row_stride = round_up(4 * channels, CACHE_LINE)
    # A block should stay in L2, but be long enough to pay for streaming all the weights past it.
    in_cache = machine.l2_bytes // 2 // (points * (row_stride + 4 * tile.width))
    blocks = ceil_div(patches, round_up(max(in_cache, 4 * tile.rows if channels <= 128 else 8 * tile.rows), tile.rows))
    jobs = job_count(machine, patches * points * channels * features / (2 * tile.lanes), patches * panels)
    shared = machine.threads > 1 and blocks < 2 * machine.threads and panels > 1 and features > patches
    if shared:
        blocks = min(max(blocks, ceil_div(machine.threads, panels)), ceil_div(patches, tile.rows))
    elif blocks * panels < jobs:
        blocks = min(round_up(blocks, machine.threads), ceil_div(patches, tile.rows))
    blocks = min(blocks, MAX_JOBS // panels)
    block_patches, groups = ceil_div(patches, blocks), min(panels, ceil_div(jobs, blocks))
    point_stride = (patches if shared else block_patches) * row_stride | CACHE_LINE  # odd, to spread over cache sets
    return _Cut(patches, blocks, block_patches, groups, shared, row_stride, point_stride)


def _launches(machine: Machine, op: Any, size: int, tile: Tile, cut: _Cut, task: Task) -> list[Launch]:
    x, (output,), weights = task.inputs[0], task.outputs, task.node.inputs[1].constant
    assert weights is not None
    (_, features, height, width), channels, points = output.shape, x.shape[1], (size + 2) ** 2
    sink, product_sink = sink_of(task, (0, 2, 3), 1), private_sink(F32, 4 * tile.width)
    product_stride = round_up(4 * tile.width * cut.block_patches, CACHE_LINE) | CACHE_LINE
    packing = Packing(size, tile.width, features, channels)
    packed = machine.weights.get(weights, ("winograd", size, tile.width), partial(packing.pack, machine.slabs))
    spread_at = CACHE_LINE + points * product_stride
    taps_at = spread_at + (1 - cut.shared) * (points + 1) * cut.point_stride
    record = Winograd(
        spread=spread_patches.address(size, x.dtype),
        strip=strip.address(F32, tile, True, 0, product_sink.form),
        tap_strip=strip.address(x.dtype, tile, True, 0, product_sink.form),
        collect=collect_patches.address(size, tile, features % tile.width > 0, sink.form),
        sink=sink.words,
        product_sink=product_sink.words,
        x=x,
        image_stride=x.dtype.itemsize * x.strides[0],
        line_stride=x.dtype.itemsize * x.strides[2],
        pixel_stride=x.dtype.itemsize * x.strides[3],
        height=x.shape[2],
        width=x.shape[3],
        top=op.window.before[0],
        left=op.window.before[1],
        border=aligned_zeros(channels, F32),
        channels=channels,
        features=features,
        output_height=height,
        output_width=width,
        patches_down=ceil_div(height, size),
        patches_across=ceil_div(width, size),
        patches=cut.patches,
        points=points,
        weights=packed,
        panel_width=tile.width,
        row_offsets=grid_offsets((cut.block_patches,), (cut.row_stride,)),
        row_stride=cut.row_stride,
        point_stride=cut.point_stride,
        product_stride=product_stride,
        is_shared=cut.shared,
        shared=task.scratch[0] if task.scratch else None,
        blocks=cut.blocks,
        groups=cut.groups,
        spread_at=spread_at,
        gains=packing.gains(packed),
        most_energy_ratio=np.float32(MOST_ENERGY_RATIO),
        size=size,
        tap_offsets=packing.tap_offsets(),
        taps_at=taps_at,
    )
    scratch = taps_at + size * size * (9 * 4 * tile.width + 8)
    products = Launch(winograd_job, record, cut.blocks * cut.groups, scratch)
    if not task.scratch:
        return [products]
    cycles = cut.patches * channels / tile.lanes * _TRANSFORM_CYCLES[size]
    spreading = sweep(machine, record.spread, record, cut.patches, 1, cycles)
    return [spreading._replace(jobs=spreading.jobs * cut.shared), products]

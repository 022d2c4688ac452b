"""Winograd's convolution for 3x3 windows: F(4x4) takes a quarter of the products, and F(2x2) four ninths.

A job transforms a block of input patches, multiplies each of a patch's points by one panel of transformed weights, and
transforms the products back while they are in cache. Where threads share out the weights instead of the patches, a
phase of its own transforms the input once for all.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dualnet.backend import WINOGRAD_ROUNDING
from dualnet.backend.strides import CHANNELS_LAST
from dualnet.ir.expr import F32
from dualnet.ir.graph import Node, Shape
from dualnet.ops.convolution import Conv
from dualnet.ops.elementwise import unfuse
from dualnet.schedule import Task
from dualnet.support.integers import ceil_div, round_up
from dualnet_cpu.codegen.emitter import Emitter
from dualnet_cpu.codegen.native import outer_loop, routine
from dualnet_cpu.codegen.primitives import call, load, read, store
from dualnet_cpu.codegen.vectors import Vec
from dualnet_cpu.host.allocation import CACHE_LINE, Slabs, aligned_zeros
from dualnet_cpu.host.target import Target
from dualnet_cpu.kernels.common.families import family
from dualnet_cpu.kernels.common.launch import MAX_JOBS, CpuKernel, Launch, Machine, job_count
from dualnet_cpu.kernels.common.sink import Form, locate, private_sink, sink_of
from dualnet_cpu.kernels.common.strips import Factors, Panel, Place, Tile, ranked_tiles, strip
from dualnet_cpu.kernels.common.sweep import Block, block_of, sweep

# For each size of output patch, the positive interpolation points; 0, their negatives and infinity join them.
# F(4x4) rounds about half as much with these as with the usual 1 and 2.
_POINTS = {2: (1.0,), 4: (0.625, 1.5)}
_TRANSFORM_CYCLES = {2: 45, 4: 150}  # for one vector of one patch, in either direction


class _Winograd(NamedTuple):
    spread: int
    strip: int
    collect: int
    sink: Any
    product_sink: Any
    x: Any
    image_stride: int
    line_stride: int
    pixel_stride: int
    height: int
    width: int
    top: int
    left: int
    border: Any
    channels: int
    features: int
    output_height: int
    output_width: int
    patches_down: int
    patches_across: int
    patches: int
    points: int
    weights: Any
    panel_width: int
    row_offsets: Any
    row_stride: int
    point_stride: int
    product_stride: int
    shared: Any
    """The transformed input, if an earlier phase has made it."""
    blocks: int
    groups: int
    spread_at: int


def _spread(d: Sequence[Vec], size: int) -> list[Vec]:
    """The input transform along one axis."""
    fma = d[0].e.fma
    if size == 2:
        return [d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1]]
    a, b = _POINTS[4]
    ends = [fma(d[i], (a * b) ** 2, fma(d[i + 2], -(a * a + b * b), d[i + 4])) for i in (0, 1)]
    middle = []
    for point, other in ((a, b), (b, a)):
        even, odd = fma(d[2], -other * other, d[4]), fma(d[1], -other * other, d[3])
        middle += [fma(odd, point, even), fma(odd, -point, even)]
    return [ends[0], *middle, ends[1]]


def _collect(m: Sequence[Vec], size: int) -> list[Vec]:
    """The output transform along one axis."""
    if size == 2:
        return [m[0] + (m[1] + m[2]), (m[1] - m[2]) + m[3]]
    (a, b), fma = _POINTS[4], m[0].e.fma
    sums, gaps = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    return [
        m[0] + sums[0] + sums[1],
        fma(gaps[0], a, gaps[1] * b),
        fma(sums[0], a**2, sums[1] * b**2),
        fma(gaps[0], a**3, fma(gaps[1], b**3, m[5])),
    ]


def _transform_weights(slabs: Slabs, weights: np.ndarray, size: int, width: int) -> np.ndarray:
    """(features, channels, 3, 3) as (panel, point, channel, feature within the panel)."""
    points = [0.0, *(sign * point for point in _POINTS[size] for sign in (1, -1))]
    rows = [np.array([1, p, p * p]) / math.prod(p - other for other in points if other != p) for p in points]
    along_axis = np.array([*rows, [0, 0, 1]])
    transform, (features, channels) = np.kron(along_axis, along_axis), weights.shape[:2]
    packed = slabs.zeros((ceil_div(features, width), len(transform), channels, width), F32)
    for panel, first in zip(packed, range(0, features, width), strict=True):
        taps = weights[first : first + width].transpose(2, 3, 1, 0).astype(np.float64, order="C")
        panel[:, :, : taps.shape[3]] = np.einsum("pt,tcf->pcf", transform, taps.reshape(9, channels, -1), optimize=True)
    return packed


def _corner(w: _Winograd, patch: Vec, size: int) -> tuple[Vec, Vec, Vec]:
    """A patch's image, and its first line and pixel in the output."""
    line = patch // w.patches_across
    return line // w.patches_down, line % w.patches_down * size, patch % w.patches_across * size


@routine
def spread_patches(e: Emitter, size: int) -> None:
    """Swept over patches. Patch 0 would go to `shared`, or else to the address given as scratch."""
    block, side, lanes = block_of(e), size + 2, e.target.lanes(F32)
    w, table = e.read(_Winograd, block.arguments), e.stack(8 * side * side)
    origin = e.select(w.shared.ne(0), w.shared, block.scratch)
    for patch in e.range(block.first_row, block.stop_row):
        image, top, left = _corner(w, patch, size)
        for row in e.range(0, side):
            y = top + row - w.top
            start = w.x + image * w.image_stride + y * w.line_stride
            for column in range(side):
                x = left + column - w.left
                inside = (y >= 0) & (y < w.height) & (x >= 0) & (x < w.width)
                e.store(table + (row * side + column) * 8, e.select(inside, start + x * w.pixel_stride, w.border))
        for unclamped in e.range(0, w.channels, lanes):
            offset = e.min(unclamped, w.channels - lanes) * 4  # the last vector repeats a few channels
            pixels = ([e.load(table + 8 * (i * side + j)) + offset for i in range(side)] for j in range(side))
            columns = [_spread([e.load(pixel, F32, lanes) for pixel in column], size) for column in pixels]
            target = origin + patch * w.row_stride + offset
            for row_values in zip(*columns, strict=True):
                for value in _spread(row_values, size):
                    e.store(target, value)
                    target += w.point_stride


@routine
def collect_patches(e: Emitter, size: int, tile: Tile, ragged: bool, form: Form) -> None:
    arguments, products, first, stop, column = e.arguments(5)
    w, side, lanes = e.read(_Winograd, arguments), size + 2, tile.lanes
    results = e.stack(4 * size * size * tile.width)
    masks = [
        e.first_lanes(w.features - column - index * lanes, lanes) if ragged else None for index in range(tile.vectors)
    ]
    for patch in e.range(first, stop):
        for offset in e.range(0, 4 * tile.width, 4 * lanes):
            source, rows = products + (patch - first) * (4 * tile.width) + offset, []
            for _ in range(side):
                rows.append(_collect([e.load(source + w.product_stride * j, F32, lanes) for j in range(side)], size))
                source += w.product_stride * side
            for j, column_values in enumerate(zip(*rows, strict=True)):
                for i, value in enumerate(_collect(column_values, size)):
                    e.store(results + 4 * (i * size + j) * tile.width + offset, value)
        image, top, left = _corner(w, patch, size)
        for y in e.range(0, e.min(size, w.output_height - top)):
            line = locate(e, form, w.sink, (image * w.output_height + top + y) * w.output_width + left)[0].right(column)
            for x in e.range(0, e.min(size, w.output_width - left)):
                start = results + (y * size + x) * (4 * tile.width)
                line.down(x).put_row([e.load(start + 4 * lanes * i, F32, lanes) for i in range(tile.vectors)], masks)


@outer_loop
def winograd_job(arguments: int, job: int, scratch: int) -> int:
    w = read(_Winograd, arguments)
    block, group = (job % w.blocks, job // w.blocks) if w.shared else (job // w.groups, job % w.groups)
    first = w.patches * block // w.blocks
    count, spread = w.patches * (block + 1) // w.blocks - first, scratch + w.spread_at
    if w.shared:
        spread = w.shared + first * w.row_stride
    elif load(scratch) != block + 1:
        origin = spread - first * w.row_stride
        call(w.spread, Block(arguments, first, first + count, 0, 0, scratch=origin, source_shift=0, target_shift=0))
        store(scratch, block + 1)
    panels, panel_bytes = (w.features + w.panel_width - 1) // w.panel_width, 4 * w.channels * w.panel_width
    products = scratch + CACHE_LINE
    for index in range(panels * group // w.groups, panels * (group + 1) // w.groups):
        for point in range(w.points):
            a, panel = spread + point * w.point_stride, w.weights + (index * w.points + point) * panel_bytes
            left = Factors(a, next=a + w.point_stride, row_offsets=w.row_offsets, term_offsets=0, depth=w.channels)
            place = Place(w.product_sink, products + point * w.product_stride, 0, rows=count, column=0, columns=0)
            call(w.strip, left, Panel(panel, ahead=panel + panel_bytes, ahead_bytes=panel_bytes), place)
        call(w.collect, arguments, products, first, first + count, index * w.panel_width)
    return 0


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
    if x.dtype != F32 or weights.constant is None or channels < lanes:
        return
    cycles = partial(_cycles, image=node.output.shape[2:], channels=channels, features=features, target=machine.target)
    tiles = ranked_tiles(machine, F32, features, narrow_tail=False)
    if 4 * 36 * channels * features > machine.l2_bytes:  # a panel for each thread, or they all stream the same weights
        tiles.sort(key=lambda tile: (tile.vectors == 1, -min(ceil_div(features, tile.width), machine.threads)))
    tile = tiles[0]
    for size in sorted(_POINTS, key=cycles):
        if (cycles(size) < 0.9 * cycles(1)) == faster_than_direct:
            cut = _cut(machine, size, tile, x.shape, node.output.shape)
            yield CpuKernel(
                name=f"winograd{size}_f32_{tile}",
                rounding=WINOGRAD_ROUNDING,
                reads=[CHANNELS_LAST],
                writes=[CHANNELS_LAST],
                scratch=[(size + 2) ** 2 * cut.point_stride] * cut.shared,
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
    pack = partial(_transform_weights, machine.slabs, size=size, width=tile.width)
    record = _Winograd(
        spread=spread_patches.address(size),
        strip=strip.address(F32, tile, True, 0, product_sink.form),
        collect=collect_patches.address(size, tile, features % tile.width > 0, sink.form),
        sink=sink.words,
        product_sink=product_sink.words,
        x=x,
        image_stride=4 * x.strides[0],
        line_stride=4 * x.strides[2],
        pixel_stride=4 * x.strides[3],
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
        weights=machine.weights.get(weights, ("winograd", size, tile.width), pack),
        panel_width=tile.width,
        row_offsets=np.arange(cut.block_patches, dtype=np.int64) * cut.row_stride,
        row_stride=cut.row_stride,
        point_stride=cut.point_stride,
        product_stride=product_stride,
        shared=task.scratch[0] if cut.shared else None,
        blocks=cut.blocks,
        groups=cut.groups,
        spread_at=CACHE_LINE + points * product_stride,
    )
    scratch = record.spread_at + (0 if cut.shared else points * cut.point_stride)
    products = Launch(winograd_job, record, cut.blocks * cut.groups, scratch)
    if not cut.shared:
        return [products]
    cycles = cut.patches * channels / tile.lanes * _TRANSFORM_CYCLES[size]
    return [sweep(machine, record.spread, record, cut.patches, 1, cycles), products]

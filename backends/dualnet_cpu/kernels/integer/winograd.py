"""3x3 convolutions of bytes by Winograd's method, with the very same sums, for x86 CPUs without VNNI.

Those multiply int16 about as fast as bytes, so they gain all that the method saves in products.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dualnet.backend.strides import CHANNELS_LAST
from dualnet.ir.expr import I32
from dualnet.ir.graph import Node, Shape
from dualnet.ir.sizes import deferred, typical
from dualnet.ops.elementwise import unfuse
from dualnet.ops.integer import IntegerConv
from dualnet.ops.quantization import I8, is_symmetric, signed
from dualnet.schedule import Task
from dualnet.support.integers import ceil_div, round_up
from dualnet_cpu.codegen.dots import I16
from dualnet_cpu.codegen.native import outer_loop
from dualnet_cpu.codegen.primitives import call, load, read, store
from dualnet_cpu.host.allocation import CACHE_LINE
from dualnet_cpu.host.target import Target
from dualnet_cpu.kernels.common.families import family
from dualnet_cpu.kernels.common.launch import MAX_JOBS, CpuKernel, Launch, Machine, job_count
from dualnet_cpu.kernels.common.sink import sink_of
from dualnet_cpu.kernels.integer.finishing import finish_sums
from dualnet_cpu.kernels.integer.methods import CHUNK_COLUMNS, method_of
from dualnet_cpu.kernels.integer.panels import Panels, pack
from dualnet_cpu.kernels.integer.patches import Patches, collect_patches, spread_patches, sums_fit, transform_weights
from dualnet_cpu.kernels.integer.staging import image_under
from dualnet_cpu.kernels.integer.sums import SUM_STRIDE, TILE_ROWS, Strip, multiply_strip

_MOST_CHANNELS = (1 << 29) // (9 * 255 * 128)  # so that F(2x2) holds any sum
_TRANSFORM_CYCLES = {2: 30, 4: 90}  # for one vector of one patch, in either direction
_BLOCK_PATCHES = 5 * TILE_ROWS


class _Winograd(NamedTuple):
    spread: int
    strip: int
    collect: int
    finish: int
    sink: Any
    image: Any
    panels: Any
    panel_bytes: int
    matrix_bytes: int
    points: int
    patches: int
    steps: int
    columns: int
    width: int
    blocks: int
    groups: int
    factor_stride: int
    sum_stride: int
    factors_at: int
    margin_at: int


@outer_loop
def winograd_job(arguments: int, job: int, scratch: int) -> int:
    p = read(_Winograd, arguments)
    block, group, chunks = job // p.groups, job % p.groups, (p.columns + CHUNK_COLUMNS - 1) // CHUNK_COLUMNS
    first, factors, sums = p.patches * block // p.blocks, scratch + p.factors_at, scratch + CACHE_LINE
    count = p.patches * (block + 1) // p.blocks - first
    if load(scratch) != block + 1:
        call(p.spread, Patches(p.image, first, count, factors, p.factor_stride), 4 * p.steps, scratch + p.margin_at)
        store(scratch, block + 1)
    for chunk in range(chunks * group // p.groups, chunks * (group + 1) // p.groups):
        first_column = chunk * CHUNK_COLUMNS
        columns = min(CHUNK_COLUMNS, p.columns - first_column)
        for point in range(p.points):
            for column in range(0, columns, p.width):
                panel = p.panels + point * p.matrix_bytes + (first_column + column) // p.width * p.panel_bytes
                rows, results = factors + point * p.factor_stride, sums + point * p.sum_stride + 4 * column
                ahead = panel + p.matrix_bytes  # the same columns at the next point
                call(p.strip, Strip(rows, 4 * p.steps, count, 0, panel, p.steps, results, ahead, p.panel_bytes))
        call(p.collect, Patches(p.image, first, count, sums, p.sum_stride), p.finish, p.sink, first_column, columns)
    return 0


def _cycles(size: int, image: Shape, channels: int, features: int, target: Target) -> float:
    """For one image, so that a new batch size never repacks. Size 1 is the direct method."""
    lanes, points = target.lanes(I32), (size + 2) ** 2
    patches = math.prod(ceil_div(extent, size) for extent in image)
    products = patches * points * (channels + 8 * (size > 1)) * features / (4 * lanes)
    streaming = points * channels * features * min(size, 2) / target.streamed_bytes
    transforms = patches * (channels / 2 + features) / lanes * _TRANSFORM_CYCLES.get(size, 0)
    return max(products, streaming) + 0.25 * min(products, streaming) + transforms


def _is_plain_3x3(op: IntegerConv) -> bool:
    return (op.window.size, op.window.stride, op.window.dilation, op.groups) == ((3, 3), (1, 1), (1, 1), 1)


def _offer(node: Node, machine: Machine, paying: bool) -> Iterator[CpuKernel]:
    (op, (_, weights, _, zeros), _, _), target = unfuse(node), machine.target
    features, channels = weights.shape[:2]
    if not (
        target.is_x86 and weights.constant and is_symmetric(zeros) and target.lanes(I16) <= channels <= _MOST_CHANNELS
    ):
        return
    cycles = partial(_cycles, image=typical(node.output.shape[2:]), channels=channels, features=features, target=target)
    for size in sorted(_TRANSFORM_CYCLES, key=cycles):
        if paying == (not target.dots_bytes and cycles(size) < 0.75 * cycles(1)):
            launches = partial(_launches, machine, op, size)
            yield CpuKernel(
                name=f"conv_int8_patches{size}", reads=[CHANNELS_LAST], writes=[CHANNELS_LAST], launches=launches
            )


family(IntegerConv, accepts=_is_plain_3x3, fuses=True, priority=2)(partial(_offer, paying=True))
family(IntegerConv, accepts=_is_plain_3x3, fuses=True, priority=-1)(partial(_offer, paying=False))  # for tuning


@deferred
def _cut(machine: Machine, patches: int, chunks: int, cycles: float) -> tuple[int, int]:
    """Into how many blocks of patches and groups of columns."""
    blocks, jobs = ceil_div(patches, _BLOCK_PATCHES), job_count(machine, cycles, patches * chunks)
    if blocks * chunks < jobs:
        blocks = min(
            round_up(blocks, machine.threads // math.gcd(chunks, machine.threads)), ceil_div(patches, TILE_ROWS)
        )
    return min(blocks, MAX_JOBS), max(min(ceil_div(jobs, blocks), chunks, MAX_JOBS // blocks), 1)


def _launches(machine: Machine, op: Any, wanted_size: int, task: Task) -> list[Launch]:
    (x, _, x_zero, *_), (output,), weights = task.inputs, task.outputs, task.node.inputs[1].constant
    assert weights
    (batch, features, height, width), channels = output.shape, x.shape[1]
    method = method_of(machine.target, "words", CHUNK_COLUMNS, wide_weights=True)

    def packed(array: np.ndarray) -> Panels:
        codes = signed(array)
        transformed = transform_weights(wanted_size if sums_fit(wanted_size, codes) else 2, codes)
        return pack(machine.slabs, transformed, np.zeros((), I8), method)

    panels = machine.weights.get(weights, ("patches", wanted_size), packed)
    points, steps, sink = len(panels), method.steps(channels), sink_of(task, (0, 2, 3), 1)
    size = math.isqrt(points) - 2
    patches = batch * ceil_div(height, size) * ceil_div(width, size)
    cycles = patches * points * steps * features // (2 * method.lanes)
    blocks, groups = _cut(machine, patches, ceil_div(features, CHUNK_COLUMNS), cycles)
    # A cache line more for each point spreads the points over the cache's sets.
    rows = round_up(ceil_div(patches, blocks), 8)
    factor_stride, sum_stride = rows * 4 * steps + CACHE_LINE, rows * SUM_STRIDE + CACHE_LINE
    factors_at = CACHE_LINE + points * sum_stride
    margin_at = factors_at + points * factor_stride
    record = _Winograd(
        spread=spread_patches.address(size, x.dtype),
        strip=multiply_strip.address(method, method.vectors),
        collect=collect_patches.address(size),
        finish=finish_sums.address(sink.form),
        sink=sink.words,
        image=image_under(op.window, x, x_zero, output),
        panels=panels,
        panel_bytes=panels.strides[1],
        matrix_bytes=panels.strides[0],
        points=points,
        patches=patches,
        steps=steps,
        columns=features,
        width=method.width,
        blocks=blocks,
        groups=groups,
        factor_stride=factor_stride,
        sum_stride=sum_stride,
        factors_at=factors_at,
        margin_at=margin_at,
    )
    return [Launch(winograd_job, record, blocks * groups, margin_at + channels + CACHE_LINE)]

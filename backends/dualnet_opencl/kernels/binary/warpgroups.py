"""Binary convolutions on Hopper's `wgmma`: the tiles of `binary_wgmma.cl`, its weights, and each group's share."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from dualnet.backend.binary_layer import NEVER, BinaryLayer
from dualnet.ir.constant import Constant
from dualnet.ir.graph import Node
from dualnet.ir.sizes import deferred, smallest, typical
from dualnet.ops.binary import U32
from dualnet.schedule import Task
from dualnet.support.integers import ceil_div, round_up
from dualnet_opencl.codegen.launch import Launch
from dualnet_opencl.codegen.tensors import packed
from dualnet_opencl.device import hopper
from dualnet_opencl.device.target import Target
from dualnet_opencl.kernels.binary.layer import describe_layer, feature_lanes, less_own_bits

_LOCAL_BYTES = 227 << 10
"""So few that the sums of any layer whose weights fit need no more than 16 bits, as `_in_pairs` requires."""
_STEP_WORDS = 8
"""What one `wgmma` takes of a window."""
_ONES = 16
"""Columns of ones count a window's set bits. One would do, but `wgmma` has no narrower step."""
_STAGED_FEATURES = 64


class Walk(NamedTuple):
    """How a quad reads a window: in rounds, in which each member takes the next words, in loads of `piece`."""

    piece: int
    row_words: int
    """A row of the window may be padded."""
    bursts: int
    burst_rounds: int
    """So many rounds are loaded while those of the burst before are multiplied."""

    @property
    def round_words(self) -> int:
        return 4 * max(self.piece, 2)

    @property
    def words(self) -> int:
        return self.bursts * self.burst_rounds * self.round_words


class Shares(NamedTuple):
    """The batch is cut into bundles of whole images, and a bundle into parts that fit a tile."""

    bundle_images: int
    parts: int
    part_pixels: int
    bundles: int
    """How many are worked on side by side."""


@dataclass(frozen=True)
class Tile:
    pixels: int
    features: int
    burst_steps: int
    """The most products that the registers have room for, twice over."""

    @property
    def name(self) -> str:
        return f"binary_wgmma_{self.pixels}x{self.features}"

    def walk(self, layer: BinaryLayer, offset: int) -> Walk:
        """The one with the fewest idle products. Rows that start a round lie in fewer lines of the cache."""
        (rows, columns), widest = layer.conv.window.size, math.gcd(layer.tap_words, offset, 4)
        walks = []
        for piece in (4, 2) if widest == 4 else (widest,):
            depth = max(piece // 2, 1)
            for row_words in round_up(columns * layer.tap_words, depth * _STEP_WORDS), columns * layer.tap_words:
                rounds = ceil_div(rows * row_words, depth * _STEP_WORDS)
                walks += [
                    Walk(piece, row_words, ceil_div(rounds, n), n) for n in range(1, self.burst_steps // depth + 1)
                ]
        return min(walks, key=lambda walk: walk.words + walk.bursts * _STEP_WORDS // 2)

    def local_bytes(self, walk: Walk, stages: bool) -> int:
        return 4 * (walk.words * (self.features + _ONES) + stages * _STAGED_FEATURES * (self.pixels + 2))


TO_BITS = (Tile(192, 128, 6), Tile(192, 64, 3))
TO_FLOATS = (Tile(256, 64, 6),)


def tiles_for(layer: BinaryLayer) -> list[Tile]:
    """Those that hold the layer's weights, with the fewest columns in all first."""
    tiles = TO_BITS if layer.planes else TO_FLOATS

    def fits(tile: Tile) -> bool:
        walks = (tile.walk(layer, offset) for offset in (0, 1, 2))  # where the input lies is not known yet
        return all(tile.local_bytes(walk, not layer.planes) <= _LOCAL_BYTES for walk in walks)

    return sorted(filter(fits, tiles), key=lambda t: ceil_div(layer.features, t.features) * (t.features + _ONES))


def pays(tile: Tile, layer: BinaryLayer, node: Node, target: Target) -> bool:
    """Whether most units get a group, and no unit must fetch weights again and again for a tile or two."""
    batch, _, height, width = typical(node.output.shape)
    groups = ceil_div(batch * height * width, tile.pixels) * ceil_div(layer.features, tile.features)
    return 2 * groups >= target.compute_units and (batch >= 4 or groups <= target.compute_units)


def emit(tile: Tile, task: Task, target: Target) -> Iterator[Launch]:
    layer, x, output = BinaryLayer.of(task.node), task.inputs[0], task.outputs[0]
    walk, window, panels = tile.walk(layer, x.offset), layer.conv.window, ceil_div(layer.features, tile.features)
    to_bits, threads = bool(layer.planes), 2 * tile.pixels
    stages = not to_bits and feature_lanes(output) == 1

    launch = Launch("binary_wgmma", target, _multiply(tile.features + _ONES))
    launch.define(HOPPER=f'"{hopper.MARK}"', LOCAL_BYTES=tile.local_bytes(walk, stages), PANEL=tile.features)
    launch.define(PIECE=walk.piece, ROW_WORDS=walk.row_words, BURSTS=walk.bursts, ROUNDS=walk.burst_rounds)
    launch.define(TAP_WORDS=layer.tap_words, WINDOW_Y=window.size[0], WINDOW_X=window.size[1])
    biases = layer.biases(less_own_bits, layer.conv.terms(), tile.features)
    describe_layer(launch, task, layer, _in_pairs(biases) if to_bits else biases, tile.features)
    shape = (panels, walk.words * (tile.features + _ONES))
    arrange = partial(_panels, width=tile.features, rows=window.size[0], walk=walk, to_bits=to_bits)
    recipe = ("binary_wgmma", tile.features, window.size[0], walk, to_bits)
    launch.pointer("filters", packed(layer.filters(), recipe, shape, U32, arrange))

    batch, plane = output.shape[0], output.shape[2] * output.shape[3]
    share = _share_planes if stages else _share_pixels
    shares = share(batch, plane, tile.pixels, max(target.compute_units // panels, 1))
    leap = shares.bundles * shares.bundle_images
    launch.sizes(part_pixels=shares.part_pixels, bundle_pixels=shares.bundle_images * plane)
    launch.sizes(leap_pixels=leap * plane, leap_words=leap * math.prod(x.shape[1:]))
    launch.divisors(panels=panels, parts=shares.parts, run=smallest(plane, shares.part_pixels))
    yield launch.over_groups(panels * shares.parts * shares.bundles, threads)


@deferred
def _share_pixels(batch: int, plane: int, tile: int, units: int) -> Shares:
    """One bundle at a time, about as large as all the units' tiles together."""
    images = ceil_div(batch, ceil_div(batch, max(units * tile // plane, 1)))
    return Shares(images, ceil_div(images * plane, tile), tile, 1)


@deferred
def _share_planes(batch: int, plane: int, tile: int, units: int) -> Shares:
    """A part is whole planes, or a run of one that is whole sectors long."""
    images, parts = min(max(tile // plane, 1), batch), ceil_div(plane, tile)
    pixels = images * plane if parts == 1 else round_up(ceil_div(plane, parts), 8)
    return Shares(images, parts, pixels, min(max(units // parts, 1), ceil_div(batch, images)))


def _panels(filters: np.ndarray, width: int, rows: int, walk: Walk, to_bits: bool) -> np.ndarray:
    """For each panel, what its groups hold in local memory: (step, half of the step, column, member)."""
    features = filters.shape[1]
    windows = np.concatenate([filters[0], np.full_like(filters[0, :1], 0xFFFFFFFF)]).reshape(features + 1, rows, -1)
    lines = np.pad(windows, [(0, 0), (0, 0), (0, walk.row_words - windows.shape[2])]).reshape(features + 1, -1)
    lines = np.pad(lines, [(0, 0), (0, walk.words - lines.shape[1])])
    weights = np.pad(lines[:-1], [(0, -features % width), (0, 0)])
    # A member's sums are columns (block, member, side). `binary_wgmma_results.cl` says which features it wants there.
    if to_bits:
        order = np.arange(width).reshape(4, -1, 2, 8).transpose(1, 3, 0, 2)
    else:
        order = np.arange(width).reshape(-1, 4, 2, 2).transpose(0, 2, 1, 3)
    panels = weights.reshape(-1, width, walk.words)[:, order.ravel()]
    panels = np.concatenate([panels, np.broadcast_to(lines[-1], (len(panels), _ONES, walk.words))], 1)
    split = panels.reshape(len(panels), width + _ONES, -1, 4, walk.round_words // 4)
    return split.transpose(0, 2, 4, 1, 3).reshape(len(panels), -1)


def _in_pairs(biases: Constant) -> Constant:
    """Half the bias of a feature and of the eighth after it, in the halves of a word. Each is raised by 2^15."""
    shape = (*biases.shape[:-1], biases.shape[-1] // 2)

    def pair(table: np.ndarray) -> np.ndarray:
        raised = (np.where(table == NEVER, -1, table // 2).astype(np.int64) + (1 << 15)).reshape(-1, 2, 8)
        return (raised[:, 0] + (raised[:, 1] << 16)).astype(U32).reshape(shape)

    return Constant.derived("binary biases in pairs", [biases], shape, U32, pair)


@cache
def _multiply(columns: int) -> str:
    """One `wgmma`, which names each of its sums. Unless it `adds`, it overwrites them."""
    count = columns // 2
    sums, left = (", ".join(f"%{index}" for index in span) for span in (range(count), range(count, count + 4)))
    instruction = f"wgmma.mma_async.sync.aligned.m64n{columns}k256.s32.b1.b1.and.popc {{{sums}}}, {{{left}}}"
    results = ", ".join(f'"+r"(sums[{index}])' for index in range(count))
    return (
        f'#define MULTIPLY(sums, a, b, adds) asm volatile(HOPPER "{{.reg .pred p; setp.ne.u32 p, %{count + 5}, 0; '
        f'{instruction}, %{count + 4}, p;}}\\n" : {results} : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), '
        '"r"(adds))\n'
    )

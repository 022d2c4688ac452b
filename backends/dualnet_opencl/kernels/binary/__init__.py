"""Packing, pooling and convolving bits, by population counts or tensor cores. It may use `codegen` and `windows`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from dualnet.backend import Refusal
from dualnet.backend.binary_layer import PACKED, BinaryLayer, key_ranges
from dualnet.ir.graph import Node
from dualnet.ir.layout import WORD_BITS
from dualnet.ops.binary import U32, BinaryConv, BinaryConvToBits, PackBits, PoolBits, no_sign, word_count
from dualnet.ops.elementwise import unfuse
from dualnet.schedule import Task
from dualnet.support.integers import ceil_div, round_up
from dualnet_opencl.codegen.launch import Launch
from dualnet_opencl.codegen.tensors import PIXELS, packed, placement
from dualnet_opencl.device.target import Target
from dualnet_opencl.kernels.binary import warpgroups
from dualnet_opencl.kernels.binary.layer import (
    describe_layer,
    feature_lanes,
    less_own_bits,
    no_share,
    pixel_count,
    uploaded,
)
from dualnet_opencl.kernels.registry import Variant, family
from dualnet_opencl.kernels.windows import describe_window, over_pixels

_PANEL = 64
"""The features that one warp takes through the tensor cores."""
_WARPS = 4
_MAX_MMA_WINDOW = 15
"""A window's rows and columns share the bits of one word, with a row to spare."""
_SECTOR_WORDS = 8
"""A GPU's cache takes so many at once, and a store that covers only some of them is slow."""


@family(PackBits)
def offer_pack(node: Node, target: Target) -> Iterator[Variant]:
    if not all(bound.constant for bound in node.inputs[1:]):
        raise Refusal("packing bits needs constant bounds")
    if (source := node.inputs[0].node) and isinstance(unfuse(source)[0], BinaryConv):  # which writes only buffers
        target = replace(target, storage="buffer")
    variant = partial(Variant, **placement(node, target, [None], PACKED))
    if target.type == "gpu":
        yield variant(name="binary_pack_tiled", emit=partial(_pack, _SECTOR_WORDS))
    yield variant(name="binary_pack", emit=partial(_pack, 1))


def _pack(most_abreast: int, task: Task, target: Target) -> Iterator[Launch]:
    op, x, (low, high) = task.node.op, task.inputs[0], (bound.constant for bound in task.node.inputs[1:])
    assert isinstance(op, PackBits) and low and high
    batch, features, height, width = x.shape
    launch = Launch("binary_pack", target)
    lanes = feature_lanes(x)
    launch.define(PLANES=len(op.outside), FEATURES_ADJACENT=lanes > 1, WHOLE_WORDS=features % WORD_BITS == 0)
    launch.define(REFUSES_NAN=op.refuses_nan)
    if op.refuses_nan:
        launch.sizes(largest=float(op.largest))
        launch.may_fail(no_sign())
    launch.read("input", x, PIXELS, lanes)
    launch.pointer("ranges", uploaded(key_ranges(low, high)))
    launch.pointer("output", task.outputs[0], writes=True)
    outside = sum(flag << plane for plane, flag in enumerate(op.outside))
    launch.sizes(features=features, last_load=round_up(features, lanes) - lanes, outside=outside)
    launch.divisors(words=word_count(features), height=height, width=width)
    abreast = math.gcd(word_count(features), most_abreast, launch.group_size) if lanes == 1 else 1
    launch.define(ABREAST=abreast)
    if abreast == 1:
        yield launch.over(batch * word_count(features) * height * width)
        return
    launch.group_size = min(max(32 * abreast, target.group), 1 << target.max_group.bit_length() - 1)
    pixels, blocks = batch * height * width, word_count(features) // abreast
    launch.sizes(pixels=pixels)
    launch.divisors(blocks=blocks)
    yield launch.over_groups(ceil_div(pixels, launch.group_size // abreast) * blocks, launch.group_size)


@family(PoolBits)
def offer_pool(node: Node, target: Target) -> Iterator[Variant]:
    yield Variant(name="binary_pool", emit=_pool, writes=[PACKED])


def _pool(task: Task, target: Target) -> Iterator[Launch]:
    op, x = task.node.op, task.inputs[0]
    assert isinstance(op, PoolBits)
    launch = Launch("binary_pool", target)
    launch.read("input", x, PIXELS)
    launch.pointer("output", task.outputs[0], writes=True)
    describe_window(launch, op.window, x.shape[2:])
    yield over_pixels(launch, task.outputs[0].shape, 1)


@family(BinaryConv, fuses=True)
@family(BinaryConvToBits)
def offer_convolution(node: Node, target: Target) -> Iterator[Variant]:
    layer, pixels = BinaryLayer.of(node), pixel_count(node)
    variant = partial(Variant, reads=[PACKED], writes=[PACKED if layer.planes else None])
    if target.tensor_cores and layer.conv.groups == 1 and max(layer.conv.window.size) <= _MAX_MMA_WINDOW:
        wide = warpgroups.tiles_for(layer) if target.warpgroups else []
        paying = [tile for tile in wide if warpgroups.pays(tile, layer, node, target)]
        yield from (variant(name=tile.name, emit=partial(warpgroups.emit, tile)) for tile in paying)
        # A larger tile reuses its weights more, which pays once there are enough tiles to keep every unit busy.
        warps_of_one_tile = ceil_div(pixels, 16) * ceil_div(layer.features, _PANEL) // target.compute_units
        for tiles in (2, 1) if warps_of_one_tile >= 16 else (1, 2):
            yield variant(name=f"binary_mma_{16 * tiles}x{_PANEL}", emit=partial(_tensor_cores, tiles))
        yield from (variant(name=tile.name, emit=partial(warpgroups.emit, tile)) for tile in wide if tile not in paying)
    items_of_one_row = pixels * layer.conv.groups * word_count(layer.features) // target.compute_units
    for rows in (2, 1) if items_of_one_row >= 1024 else (1, 2):
        yield variant(name=f"binary_popcount_{rows}x{WORD_BITS}", emit=partial(_popcount, rows))


def _popcount(rows: int, task: Task, target: Target) -> Iterator[Launch]:
    layer = BinaryLayer.of(task.node)
    groups, blocks, filter_words = layer.conv.groups, word_count(layer.features), layer.taps * layer.tap_words

    def pack(filters: np.ndarray) -> np.ndarray:
        filled = np.pad(filters, [(0, 0), (0, -layer.features % WORD_BITS), (0, 0), (0, 0)])
        return filled.reshape(groups, blocks, WORD_BITS, filter_words).transpose(0, 1, 3, 2)

    launch = Launch("binary_popcount", target)
    launch.group_size = min(target.group, 64)
    launch.define(ROWS=rows)
    describe_layer(launch, task, layer, layer.biases(no_share, layer.conv.terms(), WORD_BITS), WORD_BITS)
    shape = (groups, blocks, filter_words, WORD_BITS)
    launch.pointer("filters", packed(layer.filters(), "binary_popcount", shape, U32, pack))
    runs = ceil_div(pixel_count(task.node), rows)
    launch.sizes(tap_words=layer.tap_words, filter_words=filter_words)
    launch.divisors(runs=runs, blocks=blocks)
    yield launch.over(runs * blocks * groups)


def _tensor_cores(tiles: int, task: Task, target: Target) -> Iterator[Launch]:
    layer, x = BinaryLayer.of(task.node), task.inputs[0]
    window, panels, filter_words = layer.conv.window, ceil_div(layer.features, _PANEL), layer.taps * layer.tap_words
    # A product takes 8 words. The widest loads feed two, so they serve only where that adds no idle product.
    piece = math.gcd(layer.tap_words, x.offset, 4 if ceil_div(filter_words, 8) % 2 == 0 else 2)
    round_words = 4 * max(piece, 2)
    rounds = ceil_div(filter_words, round_words)

    launch = Launch("binary_mma", target)
    launch.define(TILES=tiles, PIECE=piece, ROUNDS=rounds)
    launch.define(TAP_WORDS=layer.tap_words, WINDOW_Y=window.size[0], WINDOW_X=window.size[1])
    describe_layer(launch, task, layer, layer.biases(less_own_bits, layer.conv.terms(), _PANEL), _PANEL)
    to_bits, shape = bool(layer.planes), (panels, rounds * round_words * _PANEL)
    fragments = partial(_fragments, round_words=round_words, to_bits=to_bits)
    launch.pointer("filters", packed(layer.filters(), ("binary_mma", round_words, to_bits), shape, U32, fragments))
    launch.divisors(panels=panels)
    yield launch.over_groups(ceil_div(pixel_count(task.node), 16 * tiles * _WARPS) * panels, 32 * _WARPS)


def _fragments(filters: np.ndarray, round_words: int, to_bits: bool) -> np.ndarray:
    """The weights in the order in which the lanes of a warp load them, 16 bytes at a time."""
    rows = filters.reshape(filters.shape[1], -1)
    rows = np.pad(rows, [(0, -len(rows) % _PANEL), (0, -rows.shape[1] % round_words)])
    # A feature is (owner, vector, tile, column) or (vector, owner, tile, column); a word is (round, member, depth, 2).
    split = rows.reshape(len(rows) // _PANEL, 4, 4, 2, 2, -1, 4, round_words // 8, 2)
    owner, vector = (1, 2) if to_bits else (2, 1)
    return split.transpose(0, 5, 7, vector, owner, 4, 6, 3, 8).reshape(len(split), -1)

"""A pointwise convolution and the depthwise one that reads it, as in an inverted residual block, in one launch."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from dualnet.backend import Refusal
from dualnet.backend.strides import CHANNELS_LAST, View
from dualnet.ir.expr import F16, F32
from dualnet.ir.graph import Node, Op, Value
from dualnet.ir.sizes import deferred, is_free, typical
from dualnet.ops.convolution import Conv
from dualnet.ops.elementwise import Fused, unfuse
from dualnet.ops.prologues import Prefaced, is_expansion
from dualnet.ops.window import Window
from dualnet.schedule import Task
from dualnet.support.integers import ceil_div, round_up
from dualnet_opencl.codegen.launch import Launch
from dualnet_opencl.codegen.tensors import PIXELS, Result, packed
from dualnet_opencl.device.target import Target
from dualnet_opencl.kernels.prologues.loads import is_pointwise
from dualnet_opencl.kernels.registry import Variant, family
from dualnet_opencl.kernels.windows.direct import FEATURES_LAST

_FEATURES = 16
"""Of one work-group."""
_LARGE_TILE, _SMALL_TILE = 8, 4
_MOST_CHANNELS, _MOST_WINDOW, _MOST_STRIDE = 256, 5, 2
_MOST_PRODUCTS = 1 << 18
"""For each compute unit. Beyond that, plain sums should lose more against tiles than the saved launch gains."""


def pays(node: Node, prologue: Node, target: Target) -> bool:
    core, inputs, _, _ = unfuse(node)
    if not _suits(core, inputs, prologue.op, prologue.inputs, target):
        return False
    return prologue.output.size * prologue.inputs[0].shape[1] <= _MOST_PRODUCTS * target.compute_units


def _suits(core: Op, inputs: Sequence[Value], prologue: Op, own: Sequence[Value], target: Target) -> bool:
    if not isinstance(core, Conv) or not isinstance(prologue, Fused) or not is_pointwise(prologue.core, own):
        return False
    (x, weights), window = inputs, core.window
    if (
        is_free((x.shape[1], window.size, window.stride, window.dilation))
        or not 1 < core.groups == x.shape[1] == weights.shape[0]
    ):
        return False
    is_small = max(window.size) <= _MOST_WINDOW and max(window.stride) <= _MOST_STRIDE and max(window.dilation) == 1
    in_floats = target.storage == "buffer" and all(value.dtype in (F16, F32) for value in (*inputs, *own[:2]))
    channels = own[1].shape[1]
    fits = 4 * _FEATURES * (_room(channels) + _patch(window, _LARGE_TILE)) <= target.local_bytes
    return is_small and in_floats and channels <= _MOST_CHANNELS and fits


def _room(channels: int) -> int:
    return round_up(channels, 64)


def _patch(window: Window, side: int) -> int:
    """How many pixels a square of results reads."""
    return math.prod((side - 1) * stride + size for stride, size in zip(window.stride, window.size, strict=True))


@deferred
def _tiles(size: int, side: int) -> tuple[int, int]:
    """The number and the length of the fewest even tiles along an axis."""
    count = ceil_div(size, side)
    return count, ceil_div(size, count)


@family(Prefaced, fuses=True, accepts=lambda op: is_expansion(op.prologue))
def offer(node: Node, target: Target) -> Iterator[Variant]:
    op, inputs, _, _ = unfuse(node)
    assert isinstance(op, Prefaced)
    if not _suits(op.core, op.core_inputs(inputs), op.prologue, op.split(inputs)[0], target):
        raise Refusal(f"no kernel of {op.core.label} takes this layer as its prologue")
    yield Variant(name="expand_depthwise", reads=[CHANNELS_LAST, FEATURES_LAST], writes=[CHANNELS_LAST], emit=_emit)


def _emit(task: Task, target: Target) -> Iterator[Launch]:
    op, inputs, _, _ = unfuse(task.node)
    assert isinstance(op, Prefaced) and isinstance(op.core, Conv) and isinstance(op.prologue, Fused)
    (x, _, *operands), (weights,) = op.split(task.inputs[: len(inputs)])
    window, (images, features, *positions) = op.core.window, task.node.output.shape
    slices = ceil_div(features, _FEATURES)
    fills_device = (
        slices * math.prod(ceil_div(size, _LARGE_TILE) for size in typical(positions)) >= target.compute_units
    )
    side = _LARGE_TILE if fills_device else _SMALL_TILE
    (down, tile_height), (across, tile_width) = (_tiles(size, side) for size in positions)

    launch = Launch("expand_depthwise", target)
    launch.registers = 64
    launch.define(VECTORS=_FEATURES // 4, ROOM=_room(x.shape[1]), PATCH=_patch(window, side), ROUNDS=op.rounds)
    launch.define(WINDOW_Y=window.size[0], WINDOW_X=window.size[1])
    launch.read("input", x, PIXELS, 8)
    launch.read("mixers", _by_slices(inputs[op.arity]), [(0,), (1,)], 4)
    launch.read("weights", weights, FEATURES_LAST.groups, 4)
    spread = [view.broadcast((images, features, *x.shape[2:])) for view in operands]
    launch.mapping("expanded", op.prologue.epilogue, spread, PIXELS, 4)
    launch.result(Result.of(task), PIXELS, 4)
    launch.sizes(channels=round_up(x.shape[1], 8), features=features, height=x.shape[2], width=x.shape[3])
    launch.sizes(
        stride_y=window.stride[0], stride_x=window.stride[1], before_y=window.before[0], before_x=window.before[1]
    )
    launch.sizes(out_height=positions[0], out_width=positions[1], tile_height=tile_height)
    launch.divisors(tile_width=tile_width, slices=slices, down=down, across=across)
    group = target.group if target.type == "cpu" else min(256, 1 << target.max_group.bit_length() - 1)
    yield launch.over_groups(images * down * across * slices, group)


def _by_slices(weights: Value) -> View:
    """A row for each work-group's features, which holds them channel after channel, filled up with zeros."""
    assert weights.constant is not None
    features, channels = weights.shape[:2]
    slices, depth = ceil_div(features, _FEATURES), round_up(channels, 8)

    def pack(array: np.ndarray) -> np.ndarray:
        matrix = np.pad(array[:, :, 0, 0], [(0, -features % _FEATURES), (0, depth - channels)])
        return np.ascontiguousarray(matrix.reshape(slices, _FEATURES, depth).swapaxes(1, 2)).reshape(slices, -1)

    return packed(weights.constant, "slices", (slices, depth * _FEATURES), weights.dtype, pack)

"""Pooling and resampling."""

from __future__ import annotations

from collections.abc import Iterator

from dualnet.backend.strides import CHANNELS_LAST, View
from dualnet.ir.expr import F16
from dualnet.ir.graph import Node
from dualnet.ir.sizes import is_free
from dualnet.ops.elementwise import unfuse
from dualnet.ops.pooling import Pool, Resample
from dualnet.ops.window import is_planar
from dualnet.schedule import Task
from dualnet_opencl.codegen.expressions import extreme
from dualnet_opencl.codegen.launch import Launch
from dualnet_opencl.codegen.tensors import PIXELS, Result, placement
from dualnet_opencl.device.target import Target
from dualnet_opencl.kernels.registry import Variant, family
from dualnet_opencl.kernels.windows import describe_window, over_pixels

_MAX_UNROLLED_WINDOW = 3


def feature_lanes(view: View, target: Target) -> int:
    """As many features as fill 16 bytes, which is what a GPU loads best."""
    return 8 if view.dtype == F16 and view.shape[1] % 8 == 0 and target.storage == "buffer" else 4


@family(Pool, fuses=True, accepts=is_planar)
def offer_pool(node: Node, target: Target) -> Iterator[Variant]:
    yield Variant(name="pool", emit=_pool, **placement(node, target, [CHANNELS_LAST], CHANNELS_LAST))


def _pool(task: Task, target: Target) -> Iterator[Launch]:
    op, x = unfuse(task.node)[0], task.inputs[0]
    assert isinstance(op, Pool)
    lanes, (height, width) = feature_lanes(x, target), x.shape[2:]
    launch = Launch("pool", target)
    launch.computes_in(x.dtype, lanes)
    launch.define(MAXIMUM=op.mode == "max", LOWEST=extreme(x.dtype, highest=False))
    if (
        op.mode == "max"
        and target.type == "gpu"
        and not is_free(op.window.size)
        and max(op.window.size) <= _MAX_UNROLLED_WINDOW
    ):
        launch.define(WINDOW_Y=op.window.size[0], WINDOW_X=op.window.size[1])
    launch.read("input", x, PIXELS, lanes)
    launch.result(Result.of(task), PIXELS, lanes)
    describe_window(launch, op.window, (height, width))
    launch.sizes(
        counts_padding=op.mode == "average", end_y=height + op.window.after[0], end_x=width + op.window.after[1]
    )
    yield over_pixels(launch, task.outputs[0].shape, lanes)


@family(Resample, fuses=True)
def offer_resample(node: Node, target: Target) -> Iterator[Variant]:
    yield Variant(name="resample", emit=_resample, **placement(node, target, [CHANNELS_LAST], CHANNELS_LAST))


def _resample(task: Task, target: Target) -> Iterator[Launch]:
    x, *tables = task.inputs[:5]
    launch = Launch("resample", target)
    launch.computes_in(x.dtype, 4)
    launch.read("input", x, PIXELS, 4)
    for name, table in zip(("rows", "row_weights", "columns", "column_weights"), tables, strict=True):
        launch.pointer(name, table)
    launch.result(Result.of(task), PIXELS, 4)
    launch.sizes(row_taps=tables[0].shape[1], column_taps=tables[2].shape[1])
    launch.sizes(last_row=x.shape[2] - 1, last_column=x.shape[3] - 1)
    yield over_pixels(launch, task.outputs[0].shape, 4)

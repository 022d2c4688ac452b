"""Integer layers in plain OpenCL C, for any zero points."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from dualnet.backend.strides import CHANNELS_LAST, Arrangement
from dualnet.ir.expr import I32
from dualnet.ir.graph import Node
from dualnet.ops.elementwise import unfuse
from dualnet.ops.integer import IntegerConv, IntegerMatMul
from dualnet.ops.window import is_planar
from dualnet.schedule import Task
from dualnet_opencl.codegen import sources
from dualnet_opencl.codegen.launch import Launch
from dualnet_opencl.codegen.tensors import PIXELS, Result
from dualnet_opencl.device.target import Target
from dualnet_opencl.kernels.integer import integer_product, on_buffers, twin_of
from dualnet_opencl.kernels.products import demands, extent_of
from dualnet_opencl.kernels.products.tiled import PortableTile, launch_product, portable_tiles
from dualnet_opencl.kernels.registry import Variant, family
from dualnet_opencl.kernels.windows import describe_window, over_pixels
from dualnet_opencl.kernels.windows.direct import FEATURES_LAST, depthwise_runs, is_depthwise, over_runs


@family(IntegerConv, fuses=True, accepts=is_planar)
@family(IntegerMatMul, fuses=True)
def offer(node: Node, target: Target) -> Iterator[Variant]:
    op, (_, weights, *_), _, _ = unfuse(node)
    twin, is_conv = twin_of(node), isinstance(op, IntegerConv)
    reads: list[Arrangement | None] = [CHANNELS_LAST, FEATURES_LAST]
    for run in depthwise_runs(twin, target):
        yield Variant(name=f"depthwise_int8_{run}", emit=partial(_direct, run), reads=reads, writes=[CHANNELS_LAST])
    # Narrow groups would leave most of a tile idle, and only packing can fill the channels up to whole vectors.
    wide = not isinstance(op, IntegerConv) or op.groups == 1 or weights.shape[0] // op.groups >= 4
    if wide and (not is_conv or weights.constant or weights.shape[1] % 4 == 0):
        wishes = demands(twin, on_buffers(target))
        for tile, parts in portable_tiles(extent_of(twin), target):
            name = tile.name("conv_int8" if is_conv else "matmul_int8", parts)
            yield Variant(name=name, emit=partial(_tiled, tile, parts), **wishes)
    if is_conv:
        yield Variant(name="conv_int8_direct", emit=partial(_direct, 0), reads=reads, writes=[CHANNELS_LAST])


def _tiled(tile: PortableTile, parts: int, task: Task, target: Target) -> Iterator[Launch]:
    (x, weights, x_zero, zeros, *_), twin = task.inputs, twin_of(task.node)
    product = integer_product(task, twin, x, weights, Result.of(task), target)
    columns, is_conv = product.extent.columns, isinstance(unfuse(task.node)[0], IntegerConv)
    launch = Launch("product_tiled", target, sources.read("centred_tiles"))
    launch.pointer("left_zero", x_zero)
    launch.read("zeros", zeros.broadcast((weights.shape[0] if is_conv else columns,)), [(0,)])
    launch.sizes(group_columns=columns if is_conv else 0)
    return launch_product(product, tile, parts, target, launch)


def _direct(run: int, task: Task, target: Target) -> Iterator[Launch]:
    """With a `run` of pixels for each work-item, it is the depthwise kernel."""
    op, (x, weights, x_zero, zeros, *_) = unfuse(task.node)[0], task.inputs
    assert isinstance(op, IntegerConv)
    depthwise, features = is_depthwise(twin_of(task.node)), weights.shape[0]
    launch = Launch("depthwise" if run else "conv_direct", target, sources.read("centred_windows"))
    launch.computes_in(I32, 4)
    launch.define(CONVERT="convert_int4", CONVERT_INPUT="convert_int4" if depthwise else "convert_int")
    launch.read("codes", x, PIXELS, 4 if depthwise else 1)
    launch.pointer("input_zero", x_zero)
    launch.read("filters", weights, FEATURES_LAST.groups, 4)
    launch.read("zeros", zeros.broadcast((features,)), [(0,)], 4)
    launch.result(Result.of(task), PIXELS, 4)
    describe_window(launch, op.window, x.shape[2:])
    if run:
        yield over_runs(launch, op.window, task.node.output.shape, 4, run)
        return
    launch.define(DEPTHWISE=depthwise)
    launch.sizes(channels=weights.shape[1], last_feature=features - 1)
    launch.divisors(group_features=features // op.groups)
    yield over_pixels(launch, task.node.output.shape, 4)

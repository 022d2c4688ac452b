"""`RoiAlign`."""

from __future__ import annotations

from collections.abc import Iterator

from dualnet.backend.strides import CHANNELS_LAST
from dualnet.ir.graph import Node
from dualnet.ir.sizes import deferred
from dualnet.ops.elementwise import unfuse
from dualnet.ops.roi_align import MAX_SAMPLES, RoiAlign, unknown_image, unusable_region
from dualnet.schedule import Task
from dualnet_opencl.codegen.launch import Launch
from dualnet_opencl.codegen.tensors import PIXELS, Result
from dualnet_opencl.device.target import Target
from dualnet_opencl.kernels.registry import Variant, family
from dualnet_opencl.kernels.windows import over_pixels


@family(RoiAlign, fuses=True)
def offer_roi_align(node: Node, target: Target) -> Iterator[Variant]:
    yield Variant(name="roi_align", reads=[CHANNELS_LAST], emit=_roi_align)


def _roi_align(task: Task, target: Target) -> Iterator[Launch]:
    op, (x, regions, images, *_), shape = unfuse(task.node)[0], task.inputs, task.outputs[0].shape
    assert isinstance(op, RoiAlign)
    check = Launch("check_images", target, stable_alignment=False)
    check.read("images", images, [[0]])
    check.sizes(batch=x.shape[0])
    check.may_fail(deferred(unknown_image)(x.shape[0]))
    yield check.over(shape[0])

    launch = Launch("roi_align", target, stable_alignment=False)
    launch.computes_in(x.dtype, 4)
    launch.define(AVERAGES=op.mode == "avg", HALF_PIXEL=op.half_pixel, MAX_SAMPLES=MAX_SAMPLES)
    launch.read("input", x, PIXELS, 4)
    launch.read("regions", regions, [[0], [1]])
    launch.read("images", images, [[0]])
    launch.result(Result.of(task), PIXELS, 4)
    launch.sizes(batch=x.shape[0], height=x.shape[2], width=x.shape[3], samples=op.samples, scale=float(op.scale))
    launch.may_fail(unusable_region())
    yield over_pixels(launch, shape, 4)

"""`Sample`. It may use `codegen`, but no other family."""

from __future__ import annotations

from collections.abc import Iterator

from dualnet.backend import Refusal
from dualnet.ir.graph import Node
from dualnet.ops.elementwise import unfuse
from dualnet.ops.sampling import CUBIC_A, PADDINGS, Sample
from dualnet.schedule import Task
from dualnet.support.integers import ceil_div
from dualnet_opencl.codegen.expressions import c_type
from dualnet_opencl.codegen.launch import Launch
from dualnet_opencl.codegen.tensors import Result
from dualnet_opencl.device.target import Target
from dualnet_opencl.kernels.registry import Variant, family

_AXES = 3


@family(Sample, fuses=True)
def offer(node: Node, target: Target) -> Iterator[Variant]:
    if node.inputs[0].rank - 2 > _AXES:
        raise Refusal(f"it samples more than {_AXES} axes")
    yield Variant(name="sample", emit=_sample)


def _sample(task: Task, target: Target) -> Iterator[Launch]:
    op, (x, points, *_), (batch, channels, length) = unfuse(task.node)[0], task.inputs, task.outputs[0].shape
    assert isinstance(op, Sample)
    image, missing = x.shape[2:], _AXES + 2 - len(x.shape)
    launch = Launch("sample", target, stable_alignment=False)
    launch.computes_in(x.dtype, 4)
    launch.define(place=c_type(points.dtype), AXES=len(image), TAPS=len(op.steps), CUBIC_A=f"{CUBIC_A}f")
    launch.define(NORMALISED=op.normalised, ALIGN_CORNERS=op.align_corners)
    launch.define(**{padding.upper(): padding == op.padding for padding in PADDINGS})
    launch.read("input", x, [[0], *([axis] for axis in range(2, len(x.shape))), *[[]] * missing, [1]], 4)
    launch.read("points", points, [[0], [1], [2]])
    launch.result(Result.of(task), [[0], [2], [1]], 4)
    launch.sizes(channels_adjacent=x.strides[1] == 1, **{f"size{i}": n for i, n in enumerate((*image, *[1] * missing))})
    launch.divisors(vectors=ceil_div(channels, 4), length=length)
    yield launch.over(batch * length * ceil_div(channels, 4))

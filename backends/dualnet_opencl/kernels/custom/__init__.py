"""The OpenCL bodies of users' ops. It may use `codegen`, but no other family."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from dualnet.backend import Refusal
from dualnet.backend.strides import Arrangement
from dualnet.ir.graph import Node
from dualnet.ops.custom import Custom
from dualnet.schedule import Task
from dualnet_opencl.codegen.expressions import stored_type
from dualnet_opencl.codegen.launch import Launch
from dualnet_opencl.device.target import Target
from dualnet_opencl.kernels.registry import Variant, family


@family(Custom)
def offer_custom(node: Node, target: Target) -> Iterator[Variant]:
    assert isinstance(node.op, Custom)
    if node.op.definition.opencl is None:
        raise Refusal(f"the custom op {node.op.label!r} has no OpenCL body")
    reads, writes = ([Arrangement.dense(x.rank) for x in values] for values in (node.inputs, node.outputs))
    yield Variant(name="custom", reads=reads, writes=writes, emit=_emit)


def _emit(task: Task, target: Target) -> Iterator[Launch]:
    """The body becomes a function of its own, in which only the documented names are in scope."""
    op, output = task.node.op, task.node.output
    assert isinstance(op, Custom)
    tensors = {"out": task.outputs[0]} | {f"in{index}": view for index, view in enumerate(task.inputs)}
    parameters, arguments, shapes = ["int i", "int n"], ["i", "n.items"], []
    sizes: dict[str, float] = {}
    for name, view in tensors.items():
        axes = {f"{name}_size{axis}": size for axis, size in enumerate(view.shape or (1,))}
        sizes |= axes
        shapes.append(f"int {name}_shape[] = {{{', '.join(f'n.{field}' for field in axes)}}};")
        parameters += [f"global {'const ' * (name != 'out')}{stored_type(view.dtype)} *{name}", f"int *{name}_shape"]
        arguments += [f"{name}_tensor", f"{name}_shape"]
    for index, (name, number) in enumerate(op.scalars.items()):
        if isinstance(number, np.floating):
            sizes[f"attribute{index}"] = float(number)
            parameters.append(f"float {name}")
            arguments.append(f"n.attribute{index}")
        else:
            sizes[f"attribute{index}_low"], sizes[f"attribute{index}_high"] = np.array([number]).view(np.int32).tolist()
            parameters.append(f"long {name}")
            arguments.append(f"upsample(n.attribute{index}_high, (uint)n.attribute{index}_low)")
    body = f"INLINE void element({', '.join(parameters)}) {{\n#line 1\n{op.definition.opencl}\n}}\n"
    call = f"#define CALL_ELEMENT(i) {{ {' '.join(shapes)} element({', '.join(arguments)}); }}\n"
    launch = Launch("custom", target, body + call)
    for name, view in tensors.items():
        launch.pointer(f"{name}_tensor", view, writes=name == "out")
    launch.sizes(**sizes)
    yield launch.over(output.size)

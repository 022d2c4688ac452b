"""Layers of bytes, on the kernels of `products` and `windows` with int32 sums, and tables.

Those families describe a layer as its float twin, and this one adds what the zero points need.
"""

from __future__ import annotations

from dataclasses import replace

from dualnet.backend.strides import View
from dualnet.ir.expr import I32
from dualnet.ir.graph import Node, Op, Type, Value, make_node
from dualnet.ops.convolution import Conv
from dualnet.ops.elementwise import unfuse
from dualnet.ops.integer import IntegerLayer
from dualnet.ops.quantization import I8
from dualnet.schedule import Task
from dualnet_opencl.codegen.tensors import Result
from dualnet_opencl.device.target import Target
from dualnet_opencl.kernels.products import Product, product_of


def twin_of(node: Node, layer: Op | None = None, *inputs: Value) -> Node:
    """The layer without zero points or an epilogue, or another that gives the same result from other inputs."""
    op = unfuse(node)[0]
    assert isinstance(op, IntegerLayer)
    return make_node(layer or op.layer, inputs or node.inputs[:2], [Type(node.output.shape, I32)], node.sources)


def on_buffers(target: Target) -> Target:
    """Images hold only floats."""
    return replace(target, storage="buffer")


def integer_product(task: Task, twin: Node, left: View, right: View, result: Result, target: Target) -> Product:
    product = product_of(replace(task, node=twin, inputs=(left, right)), target)
    if isinstance(twin.op, Conv) and twin.op.groups > 1:
        result = result.split(1, twin.op.groups)
    return replace(product, result=result, codes="s8" if task.inputs[0].dtype == I8 else "u8")

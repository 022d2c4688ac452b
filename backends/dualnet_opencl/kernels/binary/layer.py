"""What the launches of all binary convolutions share."""

from __future__ import annotations

import math

import numpy as np

from dualnet.backend.binary_layer import BinaryLayer
from dualnet.backend.strides import View
from dualnet.ir.constant import Constant
from dualnet.ir.graph import Node
from dualnet.schedule import Task
from dualnet_opencl.codegen.launch import Launch
from dualnet_opencl.codegen.tensors import Result, packed
from dualnet_opencl.kernels.windows import describe_window


def describe_layer(launch: Launch, task: Task, layer: BinaryLayer, biases: Constant, panel: int) -> None:
    """All that `binary_layer.cl` needs, with the input and the result. The kernel takes `panel` features at a time."""
    x, output, (rows, columns) = task.inputs[0], task.outputs[0], layer.borders
    launch.define(PLANES=layer.planes, BORDERED=biases.shape[:2] != (1, 1))
    launch.pointer("input", x)
    launch.pointer("biases", uploaded(biases))
    if layer.planes:
        launch.pointer("output", output, writes=True)
    else:
        lanes = feature_lanes(output)
        launch.define(FEATURES_ADJACENT=lanes > 1, WHOLE_PANELS=layer.features % panel == 0)
        launch.result(Result.of(task).split(1, layer.conv.groups), ((0, 3, 4), (1,), (2,)), lanes)
    describe_window(launch, layer.conv.window, layer.image)
    launch.sizes(pixels=pixel_count(task.node), pixel_words=x.shape[1], features=layer.features)
    launch.sizes(first_y=rows.first, last_y=rows.last, first_x=columns.first, last_x=columns.last)
    launch.sizes(column_kinds=biases.shape[1], kind_stride=math.prod(biases.shape[2:]), out_words=output.shape[1])
    launch.divisors(out_height=output.shape[2], out_width=output.shape[3])


def no_share(filters: np.ndarray) -> np.ndarray:
    """For a kernel that counts the bits that differ: a sum is the number of its terms less twice that count."""
    return np.zeros(filters.shape[:2], np.int64)


def less_own_bits(filters: np.ndarray) -> np.ndarray:
    """The weights' share of a sum, for a kernel that counts common bits."""
    return -2 * np.bitwise_count(filters).sum((2, 3), np.int64)


def feature_lanes(floats: View) -> int:
    return 4 if floats.storage != "buffer" or floats.strides[1] == 1 else 1


def pixel_count(node: Node) -> int:
    return node.output.size // node.output.shape[1]


def uploaded(constant: Constant) -> View:
    return packed(constant, "as it is", constant.shape, constant.dtype, np.ascontiguousarray)

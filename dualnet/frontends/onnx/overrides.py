"""The options `sizes` and `initializers`, which overrule what a file says."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from typing import cast

import numpy as np

from dualnet.errors import DualnetWarning, InputError, describe_shape
from dualnet.frontends.onnx import datatypes, proto
from dualnet.frontends.onnx.wire import Span
from dualnet.frontends.source import Source


def fix_sizes(graph: proto.Graph, sizes: Mapping[str, int]) -> None:
    """One set of sizes may serve several models, so a name that this one lacks is no mistake."""
    for info in graph.inputs + graph.outputs if sizes else ():
        shape = info.type and info.type.tensor and info.type.tensor.shape
        for dimension in shape.dims if shape else ():
            size = sizes.get(dimension.symbol, sizes.get(dimension.denotation))
            if size is not None and dimension.size is not None and 0 <= dimension.size != size:
                raise InputError(f"{dimension.denotation} is set to {size}, but is {dimension.size} in {info.name!r}")
            dimension.size = dimension.size if size is None else size


def replace_initializers(graph: proto.Graph, arrays: Mapping[str, np.ndarray]) -> None:
    """The file's own values are never read, so they may lie in a side file that is not there.

    `Options` has made each array a view of its own bytes.
    """
    unused = set(arrays)
    for name, tensor in _stored_tensors(graph) if arrays else ():
        if (array := arrays.get(name)) is not None:
            unused.discard(name)
            dtype, shape = datatypes.native(tensor.data_type), tuple(tensor.dims)
            if (array.dtype, array.shape) != (dtype, shape):
                raise InputError(
                    f"the initializer {name!r} is {dtype}[{describe_shape(shape)}], "
                    f"but its replacement is {array.dtype}[{describe_shape(array.shape)}]"
                )
            tensor.is_external, tensor.raw = 0, Span(Source(cast(bytes, array.base)), 0, array.nbytes)
    if unused:  # no error, since models that share some weights may be given the same options
        warnings.warn(f"the model has no initializers named {sorted(unused)} to replace", DualnetWarning, stacklevel=2)


def _stored_tensors(graph: proto.Graph) -> Iterator[tuple[str, proto.Tensor]]:
    yield from ((tensor.name, tensor) for tensor in graph.dense)
    for node in graph.nodes:
        if node.op_type == "Constant":
            yield from ((name, x.t) for name in node.outputs for x in node.attributes if x.t)
        for inner in node.subgraphs():
            yield from _stored_tensors(inner)

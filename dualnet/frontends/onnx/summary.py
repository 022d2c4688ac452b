"""Summarises an ONNX file. No weight is read."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from dualnet.frontends.onnx import datatypes, proto
from dualnet.frontends.summary import Declared, Summary, Weight
from dualnet.support.integers import ceil_div


def summarize(model: proto.Model, graph: proto.Graph) -> Summary:
    nodes = list(_with_inner([*graph.nodes, *(node for function in model.functions for node in function.nodes)]))
    tensors = [x for inner in (graph, *(g for node in nodes for g in node.subgraphs())) for x in inner.initializers]
    tensors += [attribute.t for node in nodes for attribute in node.attributes if attribute.t]
    opsets = ", ".join(f"{domain or 'ai.onnx'} {version}" for domain, version in proto.versions(model.opsets).items())
    defaults = {tensor.name for tensor in graph.initializers}
    return Summary(
        {"format": "ONNX", "producer": model.producer, "opsets": opsets},
        [_declared(info.name, info.type) for info in graph.inputs if info.name not in defaults],
        [_declared(info.name, info.type) for info in graph.outputs],
        Counter(".".join(filter(None, [proto.canonical(node.domain), node.op_type])) for node in nodes),
        [_weight(x.values if isinstance(x, proto.SparseTensor) else x) for x in tensors if x.data_type],
    )


def _with_inner(nodes: Sequence[proto.Node]) -> Iterator[proto.Node]:
    for node in nodes:
        yield node
        for graph in node.subgraphs():
            yield from _with_inner(graph.nodes)


def _declared(name: str, kind: proto.Type | None) -> Declared:
    kind = kind or proto.Type(proto.TensorType())
    if container := kind.sequence or kind.optional:
        inner = _declared(name, container.element)
        return inner._replace(type=f"{'sequence of' if kind.sequence else 'optional'} {inner.type}")
    if kind.tensor is None:
        return Declared(
            name, "map" if kind.map else "sparse" if kind.sparse else "opaque" if kind.opaque else "?", None
        )
    return Declared(name, datatypes.name_of(kind.tensor.data_type), datatypes.shape_of(kind.tensor))


def _weight(tensor: proto.Tensor | None) -> Weight:
    assert tensor is not None
    code, count = tensor.data_type, math.prod(tensor.dims)
    if code in datatypes.NARROW:
        nbytes = ceil_div(count * datatypes.NARROW[code].bits, 8)
    elif code in datatypes.NATIVE:
        nbytes = count * datatypes.NATIVE[code].itemsize
    else:
        nbytes = sum(span.stop - span.start for span in filter(None, [tensor.raw, *tensor.floats, *tensor.doubles]))
    return Weight(datatypes.name_of(code), count, nbytes)

"""Finds the layers that quantising surrounds, and keeps their tensors in 8 bits.

`codes` reads a float tensor as codes with a scale. `layers` turns convolutions, products and means of such tensors
into exact integer sums, which are again codes with a scale. `requantizing` then works back from each `Quantize`,
until little or nothing is left between it and the codes that it comes from, and `tables` takes what is not linear.
They may use `rewrite`, `simplify`, `ops`, `ir` and the backend protocol, but no backend.
"""

from __future__ import annotations

from dualnet.backend import Backend, Refusal
from dualnet.ir.expr import I32
from dualnet.ir.graph import Graph, Type, Value, make_node
from dualnet.limits import Limits
from dualnet.ops.elementwise import Map
from dualnet.ops.integer import IntegerLayer, IntegerMatMul
from dualnet.ops.quantization import BYTES, U8, Dequantize, Quantize
from dualnet.passes.integers import layers
from dualnet.passes.integers.requantizing import requantize
from dualnet.passes.rewrite import rewrite
from dualnet.passes.simplify import merge_repeats, merge_views


def find_integer_layers(backend: Backend, limits: Limits, graph: Graph) -> None:
    if any(isinstance(node.op, Quantize | Dequantize) for node in graph.nodes) and _multiplies_bytes(backend):
        rewrite(graph, [*layers.RULES, requantize], limits)
        rewrite(graph, [merge_views, merge_repeats()], limits)


def _multiplies_bytes(backend: Backend) -> bool:
    """A backend that has only float kernels is better served by floats."""
    inputs = [Value(shape, U8) for shape in ((1, 1), (1, 1), (), ())]
    try:
        return any(backend.kernels(make_node(IntegerMatMul(), inputs, [Type((1, 1), I32)], ())))
    except Refusal:
        return False


def requantized_sums(graph: Graph) -> list[Value]:
    """The bytes that integer layers' epilogues end in. Were these fused into a reader, the layer might store int32."""
    sums: set[Value] = set()
    ends = []
    for node in graph.nodes:
        follows = isinstance(node.op, Map) and not sums.isdisjoint(node.inputs)
        if follows and node.output.dtype in BYTES:
            ends.append(node.output)
        elif follows or isinstance(node.op, IntegerLayer):
            sums.add(node.output)
    return ends

"""Puts layers of two-valued inputs and weights on binary kernels, and keeps the bits between them packed.

`levels` proves that a tensor takes few values, `layers` replaces the layer that reads it, and `packing` gets that
layer its bits from as early in the graph as it can, by way of the monotone `chains` that it finds there.
`estimators` lets both see through what training code adds to a sign.
They may use `rewrite`, `simplify`, `ops`, `ir` and the backend protocol, but no backend.
"""

from __future__ import annotations

from dualnet.backend import Backend
from dualnet.ir.graph import Graph
from dualnet.limits import Limits
from dualnet.ops.binary import BinaryConv
from dualnet.ops.window import Window
from dualnet.passes.binary.layers import find_convolution, find_product
from dualnet.passes.binary.packing import pack_earlier
from dualnet.passes.rewrite import rewrite
from dualnet.passes.simplify import merge_repeats, merge_views

_POINTWISE = BinaryConv(Window((1, 1), (1, 1), (1, 1), (0, 0), (0, 0)), depth=32)


def binarise(backend: Backend, limits: Limits, graph: Graph) -> None:
    if not backend.implements(_POINTWISE):
        return
    before = graph.nodes
    rewrite(graph, [find_convolution, find_product, pack_earlier], limits)
    if graph.nodes != before:  # layers that read the same signs have each made their own bits
        rewrite(graph, [merge_views, merge_repeats()], limits)

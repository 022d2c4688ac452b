"""Lets an embedding read the weights of a product that has the same matrix, so that a network holds it once."""

from __future__ import annotations

from dualnet.backend import Backend
from dualnet.ir.expr import F16, F32
from dualnet.ir.graph import Graph, Value
from dualnet.ops.builder import Builder
from dualnet.ops.elementwise import copy_op, unfuse
from dualnet.ops.matmul import MatMul
from dualnet.ops.movement import Gather
from dualnet.ops.tied import GatherWeights
from dualnet.options import Options

_LARGE = 1 << 16
"""A second copy of fewer weights costs less than the slower gathering."""


def tie_embeddings(backend: Backend, options: Options, graph: Graph) -> None:
    """It runs last, when products have their final weights. Constants' keys tell which came from which."""
    layers = (unfuse(node)[:2] for node in graph.nodes)
    matrices = {_key(inputs[1]): inputs[1] for op, inputs in layers if isinstance(op, MatMul) and _is_large(inputs[1])}
    gathers = [node for node in graph.nodes if node.op == Gather(0) and _is_large(node.inputs[0])]
    if not gathers or not backend.implements(GatherWeights(0)):
        return
    b = Builder(options.limits)
    transposes = {_key(b.transpose(matrix, (1, 0))): matrix for matrix in matrices.values()}
    for node in gathers:
        table, indices = node.inputs
        may_round = options.precision != "f32" and set(options.keep_f32).isdisjoint(node.sources)
        found = [(1, transposes.get(_key(table)))]
        for axis, form in enumerate((table, b.transpose(table, (1, 0)))):
            found += [(axis, matrices.get(_key(x))) for x in (form, b.add(copy_op(F16), form))[: 1 + may_round]]
        for axis, matrix in found:
            if matrix:
                node.op, node.inputs = GatherWeights(axis), (matrix, indices)


def _is_large(value: Value) -> bool:
    return value.constant is not None and value.rank == 2 and value.dtype in (F16, F32) and value.size >= _LARGE


def _key(value: Value) -> bytes:
    assert value.constant is not None
    return value.constant.key

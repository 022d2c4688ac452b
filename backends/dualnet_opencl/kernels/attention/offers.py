"""The kernels that an attention node can have, and how they need its tensors laid out."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

from dualnet.backend import Refusal
from dualnet.backend.strides import Arrangement
from dualnet.ir.expr import F64
from dualnet.ir.graph import Node
from dualnet.ops.attention import Attention, Operands
from dualnet.ops.elementwise import unfuse
from dualnet_opencl.device.target import Target
from dualnet_opencl.kernels.attention import few, many
from dualnet_opencl.kernels.attention.arguments import BY_ROWS
from dualnet_opencl.kernels.registry import Variant, family

_ROWS, _KEY_ROWS = Arrangement(BY_ROWS), Arrangement(((0,), (1,), (3,), (2,)))


@family(Attention, fuses=True)
def offer(node: Node, target: Target) -> Iterator[Variant]:
    op, inputs, _, _ = unfuse(node)
    assert isinstance(op, Attention)
    if any(x.dtype == F64 for x in inputs):
        raise Refusal("it holds float64")
    x, offered = op.unpack(inputs), False
    demands = Operands(_ROWS, _KEY_ROWS, _ROWS, _ROWS, _ROWS)
    reads = [demand for demand, tensor in zip(demands, x, strict=True) if tensor]
    writes = [None, _ROWS, _ROWS]
    for name, emit in chain(few.variants(op, x, target), many.variants(x, node, target)):
        offered = True
        yield Variant(name=name, reads=reads, writes=writes, emit=emit)
    if not offered:
        raise Refusal("its heads are too wide for registers")

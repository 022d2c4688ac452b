"""Which of the two kernels a node gets, and how they need its tensors laid out."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from dualnet.backend.strides import Arrangement
from dualnet.ir.expr import F32, compute_dtype
from dualnet.ir.graph import Node
from dualnet.ir.sizes import is_free
from dualnet.ops.attention import Attention
from dualnet.ops.elementwise import unfuse
from dualnet_cpu.kernels.attention import few, many
from dualnet_cpu.kernels.common.families import family
from dualnet_cpu.kernels.common.launch import CpuKernel, Machine

_MOST_FEW = 4  # from here on, packing the keys for register tiles soon pays
_ROWS = Arrangement(((0,), (2,), (1,), (3,)))  # heads lie side by side, as the layers before and after have them
_KEY_ROWS = Arrangement(((0,), (3,), (1,), (2,)))
_IN_ORDER = Arrangement(((0,), (1,), (2,), (3,)))


@family(Attention, fuses=True)
def attention(node: Node, machine: Machine) -> Iterator[CpuKernel]:
    op, inputs, _, _ = unfuse(node)
    assert isinstance(op, Attention)
    x = op.unpack(inputs)
    if any(compute_dtype(tensor.dtype) != F32 for tensor in x[:7] if tensor):
        return
    mask = Arrangement(tuple((axis,) for axis in range(x.mask.rank))) if x.mask and x.mask.rank else None
    demands = (_ROWS, _KEY_ROWS, _ROWS, *[_IN_ORDER] * 4, None, mask)
    reads = [demand for demand, tensor in zip(demands, x, strict=True) if tensor]
    writes = [_ROWS, _IN_ORDER, _IN_ORDER]
    if not is_free(x.queries.shape[2]) and x.queries.shape[2] <= _MOST_FEW:  # a free length needs only one plan
        yield CpuKernel(
            name="attention_few",
            reads=reads,
            writes=writes,
            scratch=[few.summary_bytes(machine, op, x)],
            launches=partial(few.launches, machine, op),
        )
    if not op.cache:  # packing takes any strides
        reads = [_ROWS, None, None, *reads[3:]]
    yield CpuKernel(name="attention", reads=reads, writes=writes, launches=partial(many.launches, machine, op))

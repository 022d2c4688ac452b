"""What `reach.cl` and `cache.cl` are given."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from dualnet.backend.strides import View
from dualnet.ir.sizes import same
from dualnet.ops.attention import UNLIMITED, Attention, Operands, outside_the_cache
from dualnet.ops.elementwise import unfuse
from dualnet.schedule import Task
from dualnet.support.integers import ceil_div, round_up
from dualnet_opencl.codegen.launch import Launch
from dualnet_opencl.device.target import Target

BY_ROWS = ((0,), (1,), (2,), (3,))
Offer = tuple[str, Callable[[Task, Target], Iterator[Launch]]]
_FILL_ROWS = 32


class Problem(NamedTuple):
    """Keys too have a row for each position here."""

    op: Attention
    x: Operands[View]
    keys: View
    values: View
    """All of them: with a cache, these are outputs."""

    @classmethod
    def of(cls, task: Task) -> Problem:
        op, inputs, _, _ = unfuse(task.node)
        assert isinstance(op, Attention)
        x = op.unpack(task.inputs[: len(inputs)])
        x = x._replace(keys=x.keys.transposed((0, 1, 3, 2)))
        return cls(op, x, *(task.outputs[1:] if op.cache else (x.keys, x.values)))

    def launch(self, name: str, target: Target, weighs: bool = False) -> Launch:
        """With all that `reach.cl` needs, and the mask if the kernel `weighs` keys."""
        op, x, launch = self.op, self.x, Launch(name, target)
        (batch, heads, rows, depth), (_, _, count, width) = x.queries.shape, self.values.shape
        launch.define(UNLIMITED=UNLIMITED, LIMITED=op.limits_reach, SPANNED=op.spanned, CACHED=bool(op.cache))
        launch.define(CAPPED=op.cap > 0, MASKED=bool(x.mask))
        launch.sizes(rows=rows, count=count, depth=depth, width=width, fresh=x.values.shape[2])
        launch.sizes(scale=float(op.scale), cap=float(op.cap), behind=op.behind, ahead=op.ahead)
        launch.sizes(zero_masked_rows=op.zero_masked_rows, zero_unseeing_rows=op.zero_unseeing_rows)
        if x.spans:
            launch.read("spans", x.spans, BY_ROWS[:2])
        if x.mask and weighs:
            launch.read("mask", x.mask.broadcast((batch, heads, rows, count)), BY_ROWS)
        return launch

    def add_inputs(self, launch: Launch) -> int:
        """Add what `cache.cl` needs, and return how many work-groups it takes to fill the cache."""
        op, x = self.op, self.x
        batch, groups, count, width = self.values.shape
        stored = (x.past_keys, x.past_values) if op.cache else (x.keys, x.values)
        depth = x.queries.shape[3]
        launch.define(DEPTH=round_up(depth, 8), WIDTH=round_up(width, 4), STORED=bool(stored[0]))
        launch.define(WHOLE_VECTORS=same((depth % 8, width % 4), (0, 0)))
        launch.define(TURNED=bool(op.pairing), NEIGHBOURS=op.pairing == "neighbours", FILL_ROWS=_FILL_ROWS)
        launch.divisors(groups=groups, queries_each=x.queries.shape[2])
        launch.read("queries", x.queries, BY_ROWS)
        if stored[0] and stored[1]:
            launch.read("keys", stored[0], BY_ROWS, 8)
            launch.read("values", stored[1], BY_ROWS, 4)
        if x.cos and x.sin:
            launch.read("cosines", x.cos, BY_ROWS)
            launch.read("sines", x.sin, BY_ROWS)
            launch.sizes(pairs=x.cos.shape[3])
            launch.define(ALL_TURN=same(2 * x.cos.shape[3], round_up(depth, 8)))
        if not op.cache:
            return 0
        launch.read("new_keys", x.keys, BY_ROWS)
        launch.read("new_values", x.values, BY_ROWS)
        launch.write("all_keys", self.keys, BY_ROWS, 8)
        launch.write("all_values", self.values, BY_ROWS, 4)
        launch.divisors(fills=ceil_div(count, _FILL_ROWS))
        if op.spanned:
            launch.may_fail(outside_the_cache())
        return batch * groups * ceil_div(count, _FILL_ROWS)

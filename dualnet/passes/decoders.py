"""Lets attention take over what decoders do around it: repeating heads, turning by position, and extending a cache."""

from __future__ import annotations

from dataclasses import replace

from dualnet.ir.graph import Graph, Node, Value, infer, make_node
from dualnet.ir.sizes import same
from dualnet.limits import Limits
from dualnet.ops.attention import Attention, Operands, Rotate
from dualnet.ops.builder import Builder
from dualnet.ops.movement import Broadcast, Concat, Reshape, Slice, Transpose, ViewOp
from dualnet.passes.matching import Match, Pattern, fusion, made_by, parts, scalar
from dualnet.passes.rewrite import Rewriter, Rule, sources_of

_SWAP = (0, 1, 3, 2)


def _columns(value: Value) -> tuple[Value, tuple[int, int]] | None:
    """`(x, (start, stop))` if the value is `x[..., start:stop]`."""
    if not value.node or not isinstance(cut := value.op, Slice):
        return None
    (x,) = value.node.inputs
    is_plain = all(step == 1 for step in cut.steps) and same(cut.shape[:-1], x.shape[:-1])
    return (x, (cut.starts[-1], cut.starts[-1] + cut.shape[-1])) if is_plain else None


def _rotation() -> Rule:
    x, cos, sin, lower, upper = (Pattern() for _ in range(5))
    swapped = made_by(Concat, scalar("neg", parts(_columns, x, upper)), parts(_columns, x, lower), axis=3)

    def fits(value: Value, m: Match) -> bool:
        if (m[x].shape, m[x].dtype) != (value.shape, value.dtype) or value.rank != 4 or value.dtype.kind != "f":
            return False
        depth, (_, heads, _, columns) = value.shape[3], (1, 1, 1, 1, *m[cos].shape)[-4:]
        in_halves = depth % 2 == 0 and (m[lower], m[upper]) == ((0, depth // 2), (depth // 2, depth))
        return (
            in_halves
            and (heads, columns) == (1, depth)
            and (m[cos].shape, m[cos].dtype) == (m[sin].shape, m[sin].dtype)
        )

    def build(b: Rewriter, m: Match) -> Value:
        batch, _, length, depth = (1, 1, 1, *m[cos].shape)[-4:]
        angles = (
            b.transpose(b.reshape(m[table], (batch, length, 2, depth // 2)), (0, 2, 1, 3)) for table in (cos, sin)
        )
        return b.add(Rotate("halves"), m[x], *angles)

    return fusion("a rotation", (x * cos + swapped * sin).where(fits), build)


def _widen_rotation(b: Rewriter, node: Node) -> Value | None:
    """Where only some features are turned, exporters cut them off and put them back."""
    if node.op != Concat(3) or len(node.inputs) != 2 or not isinstance(node.inputs[0].op, Rotate):
        return None
    turned, others = node.inputs
    assert turned.node
    own, rest = _columns(turned.node.inputs[0]), _columns(others)
    if own and rest and own[0] is rest[0] and (own[1], rest[1]) == ((0, rest[1][0]), (own[1][1], own[0].shape[3])):
        return b.add(turned.node.op, own[0], *turned.node.inputs[1:])
    return None


RULES = (_rotation(), _widen_rotation)


def take_over(graph: Graph, limits: Limits) -> None:
    """The nodes after an attention then read the cache that it gives. Any before it keep their own tensors."""
    b = Builder(limits)
    replaced: dict[Value, Value] = {}
    for node in graph.nodes:
        node.inputs = tuple([replaced.get(value, value) for value in node.inputs]) if replaced else node.inputs
        b.sources = node.sources
        wider = _taken_over(b, node, node.op, replaced) if isinstance(node.op, Attention) else None
        b.nodes.append(wider or node)
    graph.nodes, graph.outputs = b.nodes, [replaced.get(value, value) for value in graph.outputs]
    graph.trim()


def _taken_over(b: Builder, node: Node, op: Attention, replaced: dict[Value, Value]) -> Node | None:
    x = op.unpack(node.inputs)
    if (keys := _unswapped(b, x.keys)) is None:
        return None
    original, values = (keys, x.values), x.values
    shared_keys, shared_values = _unrepeated(b, keys), _unrepeated(b, values)
    if shared_keys and shared_values and shared_keys.shape[1] == shared_values.shape[1] and not op.cache:
        keys, values = shared_keys, shared_values
    outputs, absorbed = list(node.outputs), []
    may_add_cache = not op.cache and not op.spanned

    if may_add_cache and (extended := _extensions(keys, values)):
        outputs += [keys, values]
        (past_keys, keys), (past_values, values) = (each.inputs for each in extended)
        op, x = replace(op, cache="growing"), x._replace(past_keys=past_keys, past_values=past_values)
        absorbed += extended
    if (op.cache or may_add_cache) and not op.pairing and (turns := _rotations(x.queries, keys)):
        outputs += [] if op.cache else [keys, values]
        (queries, cos, sin), keys = turns[0].inputs, turns[1].inputs[0]
        assert isinstance(turns[0].op, Rotate)
        op = replace(op, cache=op.cache or "new", pairing=turns[0].op.pairing)
        x, absorbed = x._replace(queries=queries, cos=cos, sin=sin), turns + absorbed
    if (keys, values) == original:
        return None

    inputs = Operands(x.queries, b.transpose(keys, _SWAP), values, *x[3:]).given()
    wider = make_node(op, inputs, infer(op, inputs), sources_of([*absorbed, node]))
    for old, new in zip(outputs, wider.outputs, strict=True):
        if old.node:
            replaced[old], new.name = new, old.name
    return wider


def _unswapped(b: Builder, keys: Value) -> Value | None:
    """The keys with a row for each position. Exporters may merge batch and heads while they transpose them."""
    moved = keys.node.inputs[0] if keys.node and isinstance(keys.op, Reshape) else keys
    if not moved.node or moved.op not in (Transpose(_SWAP), Transpose((0, 2, 1))):
        return None
    batch, heads, depth, count = keys.shape
    return b.reshape(moved.node.inputs[0], (batch, heads, count, depth)) if moved.shape[-2:] == (depth, count) else None


def _unrepeated(b: Builder, rows: Value) -> Value | None:
    """The heads that were each repeated for a group of queries."""
    spread = rows.node.inputs[0] if rows.node and isinstance(rows.op, Reshape) else rows
    if not spread.node or not isinstance(spread.op, Broadcast) or spread.rank not in (4, 5):
        return None
    own, (batch, _, *matrix) = b.with_rank(spread.node.inputs[0], spread.rank), rows.shape
    groups = spread.shape[1:-3]  # none where a lone head is repeated
    if own.shape != (batch, *groups, 1, *matrix) or spread.shape != (batch, *groups, spread.shape[-3], *matrix):
        return None
    return b.reshape(own, (batch, own.shape[1], *matrix))


def _extensions(keys: Value, values: Value) -> list[Node] | None:
    """The concatenations of a past and new rows that made both."""
    nodes = [x.node for x in (keys, values) if x.node and x.op == Concat(2) and len(x.node.inputs) == 2]
    if len(nodes) < 2 or any(node.inputs[0].dtype != node.output.dtype for node in nodes):
        return None
    return nodes if nodes[0].inputs[0].shape[2] == nodes[1].inputs[0].shape[2] else None


def _rotations(queries: Value, keys: Value) -> list[Node] | None:
    """The rotations that made both, if they are by the same angles."""
    ours, theirs = queries.node, keys.node
    if not ours or not theirs or not isinstance(ours.op, Rotate) or ours.op != theirs.op:
        return None
    same_angles = all(map(_are_one, ours.inputs[1:], theirs.inputs[1:]))
    return [ours, theirs] if same_angles and queries.shape[2] == keys.shape[2] else None


def _are_one(a: Value, b: Value) -> bool:
    """Whether they are one tensor, or equal views of one."""
    if a.constant and b.constant:
        return a.constant.key == b.constant.key
    if a is not b and a.node and b.node and isinstance(a.op, ViewOp) and same(a.op, b.op):
        return _are_one(a.node.inputs[0], b.node.inputs[0])
    return a is b

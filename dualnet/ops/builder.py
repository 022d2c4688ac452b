"""Builds the core graph for frontends, decompositions and passes, checking types and folding constants as it goes."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from dualnet.errors import ModelError, blaming, describe_shape
from dualnet.ir.constant import Constant
from dualnet.ir.expr import F16, F32, I64, Term, call, compute_dtype, convert, trace
from dualnet.ir.graph import Node, Op, Type, Value, evaluate, infer, make_node
from dualnet.ir.sizes import Formula, Symbolic, deferred, first_seen, is_free, pinned, same, whole
from dualnet.limits import Limits
from dualnet.ops.elementwise import Map
from dualnet.ops.matmul import MatMul
from dualnet.ops.movement import Broadcast, Concat, Gather, Pad, Reshape, Slice, Transpose, require_within
from dualnet.ops.reduction import Reduce
from dualnet.ops.shape_arithmetic import Elements, array_of, follow

_FOLD_AT_ONCE = 64
"""Constants of up to so many elements, which is to say shape arithmetic, are folded at once and the rest when read."""


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for a tensor of {rank} axes")
    return int(axis) % rank


def is_small(x: Value | Type) -> bool:
    return not is_free(x.shape) and math.prod(x.shape) <= _FOLD_AT_ONCE


def _tabulate(dtype: np.dtype, function: Callable[..., np.ndarray], *arguments: Any) -> np.ndarray:
    return np.asarray(function(*arguments), dtype)


@deferred
def _elements_of(array: Any) -> Elements:
    return tuple(array.ravel().tolist())


def _map_op(function: Callable[..., Term], dtypes: tuple[np.dtype, ...]) -> Map:
    expr = trace(function, dtypes)
    return Map(expr, F16 if expr.dtype == F32 and F16 in dtypes and F32 not in dtypes else expr.dtype)


@cache
def _scalar_op(name: str, dtypes: tuple[np.dtype, ...]) -> Map:
    return _map_op(partial(call, name), dtypes)


@cache
def _cast_op(source: np.dtype, target: np.dtype) -> Map:
    return Map(trace(lambda x: x.cast(target), [source]), target)


class Builder:
    caches_grow = False
    """Whoever feeds the key-value caches keeps every token's row, so an op that may evict old ones must not."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.nodes: list[Node] = []
        self.sources: tuple[str, ...] = ()
        """The model's nodes that are being lowered or rewritten."""
        self._tables: dict[Hashable, Value] = {}

    def add(self, op: Op, *inputs: Value) -> Value:
        (output,) = self.add_many(op, *inputs)
        return output

    def add_many(self, op: Op, *inputs: Value) -> list[Value]:
        types = infer(op, inputs)
        for kind in types:
            self.limits.check_tensor(*kind)
        if all(0 in kind.shape for kind in types):
            return [self.zeros(kind) for kind in types]
        if all(value.constant or value.table is not None for value in inputs):
            constants = [value.constant for value in inputs if value.constant is not None]
            if len(constants) == len(inputs) and not is_free(op):
                results = self._fold(pinned(op), constants, pinned(types))
                if (op.shows_when_folded or (op.moves_data and constants[0].origin)) and results[0].constant:
                    results[0].constant.origin = op, constants
                return results
            if all(map(is_small, inputs)) and all(map(is_small, types)):
                return self.follow(op, inputs, types)
            if len(constants) == len(inputs):  # such as a slice of free length, which kernels must not take for weights
                inputs = (self._table_of(inputs[0], constants[0]), *inputs[1:])
        self.nodes.append(make_node(op, inputs, types, self.sources))
        return list(self.nodes[-1].outputs)

    def _fold(self, op: Op, constants: list[Constant], types: list[Type]) -> list[Value]:
        shapes = [constant.shape for constant in constants] + [kind.shape for kind in types]
        if max(map(math.prod, shapes)) <= _FOLD_AT_ONCE:
            return [self.constant(array) for array in evaluate(op, [constant.array() for constant in constants], types)]
        source = ", ".join(self.sources)

        def compute(index: int, *arrays: np.ndarray) -> np.ndarray:
            with blaming(op.label, source):
                return evaluate(op, arrays, types)[index]

        folded = (Constant.derived((op, i), constants, *kind, partial(compute, i)) for i, kind in enumerate(types))
        return [self.constant(constant) for constant in folded]

    def follow(self, op: Op, inputs: Sequence[Value], types: Sequence[Type | Value]) -> list[Value]:
        """Shape arithmetic: an op on small tensors whose `elements` are known."""
        given, wanted = ([Type(pinned(x.shape), x.dtype) for x in side] for side in (inputs, types))
        return list(map(self._listed, follow(op, [self.elements(x) for x in inputs], given, wanted), wanted))

    def _listed(self, elements: Elements, kind: Type) -> Value:
        content = deferred(array_of)(elements, kind)
        return self._table_of(kind, content) if isinstance(content, Formula) else self.constant(content)

    def _table_of(self, kind: Type | Value, content: Any) -> Value:
        key = content.key if isinstance(content, Constant) else content.number
        return self._tables.setdefault(key, Value(kind.shape, kind.dtype, table=content))

    def table(self, kind: Type, function: Callable[..., np.ndarray], *arguments: Any) -> Value:
        """`function(*arguments)`: a constant, or where sizes are free, an array that is made for each new shape.

        Keep it in proportion to one axis, and let kernels make more of it. The function's name and the arguments'
        `repr` must identify the result.
        """
        self.limits.check_tensor(*kind)
        if is_free(arguments):
            return self._table_of(kind, deferred(_tabulate)(kind.dtype, function, *arguments))
        compute = partial(_tabulate, kind.dtype, function, *pinned(arguments))
        return self.constant(
            Constant.derived((function.__module__, function.__qualname__, kind, arguments), [], *kind, compute)
        )

    def zeros(self, kind: Type) -> Value:
        return self.table(kind, np.zeros, *kind) if is_free(kind) else self.constant(np.zeros(*kind))

    def constant(self, data: Any, dtype: Any = None) -> Value:
        """A free size, or a flat tuple that holds some, becomes a table."""
        if isinstance(data, Symbolic | tuple) and is_free(data):
            elements, shape = (data, (len(data),)) if isinstance(data, tuple) else ((data,), ())
            exact = self._listed(elements, Type(shape, np.asarray(first_seen(data)).dtype))
            return exact if dtype is None else self.cast(exact, dtype)
        if not isinstance(data, Constant):
            array = np.asarray(data)
            data = Constant.of(array if dtype is None else convert(array, np.dtype(dtype)))
        return Value(data.shape, data.dtype, constant=data)

    def read(self, value: Value) -> np.ndarray:
        """The content of a value that decides a shape or a branch. The plan then serves only that content."""
        if (content := value.constant or value.table) is None:
            raise ModelError(f"{value} must be a constant")
        return content.array() if isinstance(content, Constant) else content.pin()

    def elements(self, value: Value) -> Elements:
        """The same as numbers in C order, which stay free if they are."""
        content = value.table.scope.normal(value.table) if isinstance(value.table, Formula) else None
        if not isinstance(content, Formula) or not is_small(value):
            return tuple(self.read(value).ravel().tolist())
        return content.arguments[0] if content.function is array_of else _elements_of(content)

    def map(self, function: str | Callable[..., Term], *operands: Value | float) -> Value:
        """A scalar op by name, or a function of terms. A number takes the type of the last tensor operand.

        Passes recognise patterns among single ops, so spell out by name what they should see, such as a bias.
        """
        dtype = next(operand.dtype for operand in reversed(operands) if isinstance(operand, Value))
        dtypes = tuple(operand.dtype if isinstance(operand, Value) else dtype for operand in operands)
        values = [x if isinstance(x, Value) else self.constant(x, compute_dtype(dtype)) for x in operands]
        return self.add(
            _scalar_op(function, dtypes) if isinstance(function, str) else _map_op(function, dtypes), *values
        )

    def cast(self, x: Value, dtype: Any) -> Value:
        return x if x.dtype == dtype else self.add(_cast_op(x.dtype, np.dtype(dtype)), x)

    def widen(self, x: Value) -> Value:
        """float16 as float32, for results that would overflow or lose too much in it."""
        return self.cast(x, compute_dtype(x.dtype))

    def reshape(self, x: Value, shape: Iterable[int]) -> Value:
        """One size may be -1, and takes what remains."""
        shape = tuple(map(whole, shape))
        if -1 in shape:
            known = -math.prod(shape)
            if shape.count(-1) > 1 or known <= 0 or x.size % known:
                raise ModelError(f"cannot reshape {describe_shape(x.shape)} into {describe_shape(shape)}")
            shape = tuple(x.size // known if size == -1 else size for size in shape)
        if not same(shape, x.shape) and x.node and isinstance(x.op, Reshape):
            x = x.node.inputs[0]
        return x if same(shape, x.shape) else self.add(Reshape(shape), x)

    def unsqueeze(self, x: Value, axis: int) -> Value:
        axis = normalize_axis(axis, x.rank + 1)
        return self.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))

    def squeeze(self, x: Value, axis: int) -> Value:
        axis = normalize_axis(axis, x.rank)
        if x.shape[axis] != 1:
            raise ModelError(f"cannot squeeze axis {axis} of {x}: its size is not 1")
        return self.reshape(x, (*x.shape[:axis], *x.shape[axis + 1 :]))

    def with_rank(self, x: Value, rank: int) -> Value:
        """Put axes of size 1 in front, as broadcasting does."""
        return self.reshape(x, (1,) * (rank - x.rank) + x.shape)

    def transpose(self, x: Value, order: Iterable[int]) -> Value:
        order = tuple(map(int, order))
        Transpose(order).infer(x)
        if x.node and isinstance(x.op, Transpose):
            order, x = tuple(x.op.order[axis] for axis in order), x.node.inputs[0]
        return x if order == tuple(range(x.rank)) else self.add(Transpose(order), x)

    def broadcast(self, x: Value, shape: Iterable[int]) -> Value:
        shape = tuple(map(whole, shape))
        return x if same(shape, x.shape) else self.add(Broadcast(shape), x)

    def crop(self, x: Value, starts: Iterable[int], shape: Iterable[int], steps: Iterable[int] | None = None) -> Value:
        unit = (1,) * x.rank
        op = Slice(
            tuple(map(whole, starts)), unit if steps is None else tuple(map(int, steps)), tuple(map(whole, shape))
        )
        return x if same(op, Slice((0,) * x.rank, unit, x.shape)) else self.add(op, x)

    def narrow(self, x: Value, axis: int, start: int, count: int, step: int = 1) -> Value:
        """A slice of one axis."""
        axis = normalize_axis(axis, x.rank)
        starts, shape, steps = [0] * x.rank, list(x.shape), [1] * x.rank
        starts[axis], shape[axis], steps[axis] = start, count, step if step == 1 or count > 1 else 1
        return self.crop(x, starts, shape, steps)

    def concat(self, values: Sequence[Value], axis: int) -> Value:
        if not values:
            raise ModelError("there is nothing to join")
        op = Concat(normalize_axis(axis, values[0].rank))
        filled = [value for value in values if value.shape[op.axis : op.axis + 1] != (0,)] or values[:1]
        if len(filled) < len(values):
            op.infer(*values)
        return filled[0] if len(filled) == 1 else self.add(op, *filled)

    def pad(self, x: Value, before: Iterable[int], after: Iterable[int], value: float = 0) -> Value:
        op = Pad(tuple(map(whole, before)), tuple(map(whole, after)), value)
        return x if same(op.before + op.after, (0,) * (2 * x.rank)) else self.add(op, x)

    def gather(self, data: Value, indices: Value, axis: int) -> Value:
        axis = normalize_axis(axis, data.rank)
        op, size = Gather(axis), data.shape[axis]
        if indices.constant and not data.constant and data.size:
            shape, picks = op.infer(data, indices).shape, indices.constant.array().ravel().astype(np.int64)
            require_within(picks, size)
            from_end = bool(picks.size and picks.max() < 0)
            if not from_end and not is_free(size):
                picks %= int(size)
            steps = set(np.diff(picks).tolist()) or {1}
            if picks.size and len(steps) == 1 and 0 not in steps and (from_end or picks.min() >= 0):  # a view
                return self.reshape(self.narrow(data, axis, picks[0] + size * from_end, picks.size, *steps), shape)
        return self.add(op, data, indices)

    def matmul(self, a: Value, b: Value) -> Value:
        """As in NumPy, a vector on either side loses its axis in the result."""
        left, right = self.unsqueeze(a, 0) if a.rank == 1 else a, self.unsqueeze(b, 1) if b.rank == 1 else b
        product = self.add(MatMul(), left, right)
        product = self.squeeze(product, -2) if a.rank == 1 else product
        return self.squeeze(product, -1) if b.rank == 1 else product

    def along_axes(self, x: Value, axes: Iterable[int], make_op: Callable[[int], Op]) -> Value:
        """Apply a one-axis op to several axes taken as one. If the op reduces them, they stay with size 1."""
        chosen = sorted({normalize_axis(axis, x.rank) for axis in axes})
        if len(chosen) == 1:
            return self.add(make_op(chosen[0]), x)
        first = chosen[0] if chosen else 0
        rest = [axis for axis in range(first, x.rank) if axis not in chosen]
        moving = Transpose((*range(first), *chosen, *rest))
        head, middle, tail = ([x.shape[axis] for axis in part] for part in (range(first), chosen, rest))
        merged = self.reshape(self.transpose(x, moving.order), (*head, math.prod(middle), *tail))
        result = self.add(make_op(first), merged)
        middle = middle if same(result.shape, merged.shape) else [1] * len(middle)
        return self.transpose(self.reshape(result, (*head, *middle, *tail)), moving.inverse)

    def reduce(self, x: Value, mode: str, axes: Iterable[int], keep_axes: bool = True) -> Value:
        chosen = {normalize_axis(axis, x.rank) for axis in axes}
        repeated = x.node.inputs[0] if x.node and isinstance(x.op, Broadcast) else x
        if mode == "sum" and x.dtype == I64 and repeated.table is not None and same(repeated.size, 1):
            count = self.constant(math.prod(x.shape[axis] for axis in chosen), I64)  # so a mask of ones gives a size
            kept = [1 if axis in chosen else size for axis, size in enumerate(x.shape)]
            result = self.broadcast(self.map("mul", repeated, count), kept)
        else:
            result = self.along_axes(x, chosen, lambda axis: Reduce(axis, mode)) if chosen else x
        if keep_axes:
            return result
        return self.reshape(result, [size for axis, size in enumerate(x.shape) if axis not in chosen])

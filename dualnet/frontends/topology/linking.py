"""From a topology to a program: the order of its primitives, each one's declared layout, and the outputs."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from dualnet.errors import InputError, ModelError, blaming
from dualnet.frontends.topology.buffers import from_buffer, to_buffer
from dualnet.frontends.topology.operand import Operand, Result
from dualnet.frontends.topology.primitive import Data, Primitive
from dualnet.frontends.topology.topology import Topology, primitives_of
from dualnet.ir.graph import Value
from dualnet.ir.layout import DTYPES, PACKED_FEATURES, Layout, memory_dtype, memory_shape
from dualnet.ir.program import Lower, Port, Program, Statement, needed
from dualnet.limits import Limits
from dualnet.ops import bits
from dualnet.ops.builder import Builder
from dualnet.options import Options


def to_program(topology: Topology, options: Options) -> Program:
    """Every primitive is checked, even one that no output needs."""
    primitives = primitives_of(topology)
    ordered = _in_order(primitives)
    layouts = _declared_layouts(ordered, options.limits)
    inputs = [id for id, primitive in primitives.items() if primitive.kind == "input"]
    outputs = _outputs(primitives, options)

    # A program calls an input's buffer by the input's id, so the tensor in that buffer needs another name.
    names = {id: _unused(f"{id}:values", primitives) if id in inputs else id for id in primitives}
    statements = []
    for primitive in ordered:
        reads = primitive.ids if primitive.kind == "input" else tuple(names[id] for id in primitive.input_ids)
        action = Lower(partial(_statement, primitive, layouts))
        statements.append(
            Statement(primitive.id, primitive.kind, reads, tuple(map(names.__getitem__, primitive.ids)), action)
        )
    results = [_unused(f"{id}:buffer", primitives) for id in outputs]
    for id, result in zip(outputs, results, strict=True):
        action = Lower(partial(to_buffer, layouts[id]))
        statements.append(Statement(primitives[id].id, primitives[id].kind, (names[id],), (result,), action))

    def ports(ids: Sequence[str]) -> dict[str, Port]:
        return {id: Port(id, DTYPES.get(layouts[id].dtype, DTYPES["i8"]), layouts[id].shape, layouts[id]) for id in ids}

    return Program(needed(statements, results)[0], results, {}, ports(inputs), ports(outputs))


def _unused(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "'"
    return name


def _unknown(id: str, primitives: Collection[str]) -> str:
    similar = difflib.get_close_matches(id, primitives, 1)
    return f"no primitive has the id {id!r}" + "".join(f"; did you mean {other!r}?" for other in similar)


def _in_order(primitives: Mapping[str, Primitive]) -> list[Primitive]:
    """Each primitive after its inputs, and otherwise as it was added, so that the author controls the run's order."""
    ordered: dict[str, Primitive] = {}
    for root in primitives.values():
        path = {root.id: iter(root.input_ids)}
        while path:
            last = primitives[next(reversed(path))]
            id = next(path[last.id], None)
            with blaming(last.kind, last.id):
                if id is None:
                    ordered.setdefault(path.popitem()[0], last)
                elif id not in primitives:
                    raise ModelError(_unknown(id, primitives))
                elif (source := primitives[id]).id in path:
                    cycle = [*list(path)[list(path).index(source.id) :], source.id]
                    raise ModelError(f"it is part of a cycle: {' reads '.join(map(repr, cycle))}")
                elif source.id not in ordered:
                    path[source.id] = iter(source.input_ids)
    return list(ordered.values())


def _outputs(primitives: Mapping[str, Primitive], options: Options) -> list[str]:
    if not primitives:
        raise ModelError("the topology is empty")
    for id in options.outputs or ():
        if id not in primitives:
            raise InputError(f"cannot make an output of it: {_unknown(id, primitives)}")
    if options.debug:
        return list(primitives)
    consumed = {id for primitive in primitives.values() for id in primitive.input_ids}
    return list(options.outputs or (id for id in primitives if id not in consumed))


def _declared_layouts(ordered: Sequence[Primitive], limits: Limits) -> dict[str, Layout]:
    """Lower everything once and keep only the layouts, so that no primitive needs a second shape rule."""
    layouts: dict[str, Layout] = {}
    values: dict[str, Value] = {}
    for primitive in ordered:
        b = Builder(limits)
        with blaming(primitive.kind, primitive.id):
            if isinstance(declared := primitive.source, Layout):
                inputs = [Value(memory_shape(declared), memory_dtype(declared))]
            else:
                inputs = [values[id] for id in primitive.input_ids]
            for id, (value, layout) in zip(primitive.ids, _lower(primitive, layouts, b, inputs), strict=True):
                limits.check_tensor(memory_shape(layout), memory_dtype(layout))
                values[id], layouts[id] = Value(value.shape, value.dtype), layout
    return layouts


def _statement(primitive: Primitive, layouts: Mapping[str, Layout], b: Builder, *inputs: Value) -> tuple[Value, ...]:
    return tuple(value for value, _ in _lower(primitive, layouts, b, inputs))


def _lower(
    primitive: Primitive, layouts: Mapping[str, Layout], b: Builder, inputs: Sequence[Value]
) -> list[tuple[Value, Layout]]:
    source = primitive.source
    if isinstance(source, Layout):
        return [(from_buffer(source, b, inputs[0]), source)]
    if isinstance(source, Data):
        layout = source.layout
        if primitive.padding is not None:
            layout = Layout(layout.shape, layout.dtype, layout.format, primitive.padding, primitive.fill)
        return [(_content(b, source), layout)]

    remaining = iter(inputs)
    operands: list[Any] = []
    for role, given in primitive.operands:
        if isinstance(given, str):
            operands.append(_operand(b, f"{role} {given!r}", next(remaining), layouts[given], None))
        else:
            literal = given.buffer.array() if given and given.literal else None
            operands.append(given and _operand(b, role, _content(b, given), given.layout, literal))
    assert primitive.lower is not None
    results = primitive.lower(b, *operands, **primitive.parameters)
    return [
        _declare(b, primitive, x, operands[0].layout) for x in (results if isinstance(results, list) else [results])
    ]


def _content(b: Builder, data: Data) -> Value:
    return from_buffer(data.layout, b, b.cast(b.constant(data.buffer), memory_dtype(data.layout)))


def _operand(b: Builder, role: str, value: Value, layout: Layout, literal: np.ndarray | None) -> Operand:
    if layout.format == PACKED_FEATURES:  # if the lowering reads only the words, the unpacking is trimmed
        return Operand(role, bits.unpack(b, value, 1, layout.shape[1]), layout, words=value)
    return Operand(role, value, layout, literal=literal)


def _declare(b: Builder, primitive: Primitive, result: Value | Result, first: Layout) -> tuple[Value, Layout]:
    if isinstance(result, Value):
        result = Result(result, first.format, first.dtype == "bin")
    value = result.value
    layout = Layout(
        value.shape, "bin" if result.bits else value.dtype, result.format, primitive.padding, primitive.fill
    )
    return bits.pack(b, value, 1) if layout.format == PACKED_FEATURES else value, layout

"""The tables of a TFLite file as plain objects, with every index checked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from dualnet.errors import ModelError, UnsupportedError, describe_shape
from dualnet.frontends.tflite import schema
from dualnet.frontends.tflite.flatbuffer import Buffer, Table
from dualnet.limits import Limits

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    type: str
    shape: tuple[int, ...]
    """As converted. Only a constant is bound to it."""
    signature: tuple[int | None, ...] | None
    """The shape with None for each size that may change, or None if even the rank may."""
    data: np.ndarray
    """A constant's bytes. Any other tensor has none."""
    quantization: Table | None
    sparsity: Table | None
    is_variable: bool
    is_external: bool

    @property
    def dtype(self) -> np.dtype | None:
        narrow = schema.NARROW_TYPES.get(self.type)
        return narrow[1] if narrow else schema.PLAIN_TYPES.get(self.type)

    @property
    def is_constant(self) -> bool:
        return bool(self.data.size or self.sparsity or self.is_external)


@dataclass(frozen=True, eq=False)
class Operator:
    kind: str
    is_custom: bool
    version: int
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    intermediates: tuple[Tensor, ...]
    options_code: tuple[int, int]
    """Which of the schema's two unions holds the options, and which member of it they are."""
    options: Table | None
    custom_options: np.ndarray


@dataclass(frozen=True, eq=False)
class Subgraph:
    tensors: list[Tensor]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    operators: list[Operator]


@dataclass(frozen=True)
class Signature:
    subgraph: Subgraph
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


@dataclass(frozen=True)
class Model:
    subgraphs: list[Subgraph]
    signatures: dict[str, Signature]
    description: str


def pick(items: Sequence[T], index: int, what: str) -> T:
    if not 0 <= index < len(items):
        raise ModelError(f"the TFLite file is damaged: it refers to {what} {index}, but has {len(items)}")
    return items[index]


def parse(content: bytes, limits: Limits) -> Model:
    file = Buffer(content)
    root = file.root()
    if (version := root.scalar(0, "I")) != schema.VERSION:
        raise UnsupportedError(
            f"the file has version {version} of the TFLite schema, but only {schema.VERSION} is read"
        )
    codes = [_operator_code(table) for table in root.tables(1)]
    buffers = [_bytes(file, table, 0, 1) for table in root.tables(4)] or [np.zeros(0, np.uint8)]
    subgraphs = []
    for table in root.tables(2):
        tensors = [_tensor(entry, buffers, limits) for entry in table.tables(0)]
        operators = [_operator(file, entry, codes, tensors) for entry in table.tables(3)]
        subgraphs.append(Subgraph(tensors, _tensors(table, 1, tensors), _tensors(table, 2, tensors), operators))
    if not subgraphs:
        raise ModelError("the TFLite file holds no graph")
    return Model(subgraphs, {table.text(2): _signature(table, subgraphs) for table in root.tables(7)}, root.text(3))


def _bytes(file: Buffer, table: Table, inline_slot: int, offset_slot: int) -> np.ndarray:
    """Models above 2 GB keep their data behind the tables, and give its offset and size."""
    offset = table.scalar(offset_slot, "Q")
    return file.array("B", offset, table.scalar(offset_slot + 1, "Q")) if offset > 1 else table.array(inline_slot, "B")


def _operator_code(table: Table) -> tuple[str, bool, int]:
    code = max(table.scalar(0, "b"), table.scalar(3, "i"))  # old files have only the first, which stops at 127
    kind = schema.OPERATORS.get(code, f"builtin operator {code}")
    return table.text(1) if kind == "CUSTOM" else kind, kind == "CUSTOM", table.scalar(2, "i", 1)


def _tensor(table: Table, buffers: list[np.ndarray], limits: Limits) -> Tensor:
    name, shape, code = table.text(3), table.numbers(0), table.scalar(1, "b")
    signature = table.numbers(7) or shape
    limits.check("rank", max(len(shape), len(signature)), f"the rank of the tensor {name!r}")
    data = pick(buffers, table.scalar(2, "I"), "buffer")
    if min(shape, default=0) < (0 if data.size or table.table(6) else -1):
        raise ModelError(f"the tensor {name!r} has the impossible shape {describe_shape(shape)}")
    ranked = signature or table.scalar(8, "?")
    return Tensor(
        name=name,
        type=schema.TENSOR_TYPES.get(code, f"number {code}"),
        shape=tuple(1 if size < 0 else size for size in shape),
        signature=tuple(None if size < 0 else size for size in signature) if ranked else None,
        data=data,
        quantization=table.table(4),
        sparsity=table.table(6),
        is_variable=bool(table.scalar(5, "?")),
        is_external=bool(table.scalar(10, "I")),
    )


def _tensors(table: Table, slot: int, tensors: list[Tensor]) -> tuple[Tensor, ...]:
    return tuple(pick(tensors, index, "tensor") for index in table.numbers(slot))


def _operator(file: Buffer, table: Table, codes: list[tuple[str, bool, int]], tensors: list[Tensor]) -> Operator:
    union, slot = (2, 11) if table.scalar(11, "B") else (1, 3)
    member = table.scalar(slot, "B")
    return Operator(
        *pick(codes, table.scalar(0, "I"), "operator code"),
        inputs=tuple(None if index == -1 else pick(tensors, index, "tensor") for index in table.numbers(1)),
        outputs=_tensors(table, 2, tensors),
        intermediates=_tensors(table, 8, tensors),
        options_code=(union, member),
        options=table.table(slot + 1) if member else None,
        custom_options=_bytes(file, table, 5, 9),
    )


def _signature(table: Table, subgraphs: list[Subgraph]) -> Signature:
    subgraph = pick(subgraphs, table.scalar(4, "I"), "subgraph")
    inputs, outputs = (
        {entry.text(0): pick(subgraph.tensors, entry.scalar(1, "I"), "tensor") for entry in table.tables(slot)}
        for slot in (0, 1)
    )
    return Signature(subgraph, inputs, outputs)

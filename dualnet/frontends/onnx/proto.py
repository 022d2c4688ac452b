"""The messages of an ONNX file, as far as they bear on inference."""

# ruff: noqa: RUF009 (`one` and `many` return dataclass fields)

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from dualnet.errors import ModelError
from dualnet.frontends.onnx.wire import Kind, Span, many, one

INT, FLOAT, TEXT, SPAN = Kind.INT, Kind.FLOAT, Kind.TEXT, Kind.SPAN


@dataclass(eq=False)
class Entry:
    key: str = one(1, TEXT, "")
    value: str = one(2, TEXT, "")


@dataclass(eq=False)
class Tensor:
    dims: list[int] = many(1, INT)
    data_type: int = one(2, INT, 0)
    segment: Span | None = one(3, SPAN)
    floats: list[Span] = many(4, SPAN)
    int32s: list[Span] = many(5, SPAN)
    int64s: list[Span] = many(7, SPAN)
    name: str = one(8, TEXT, "")
    raw: Span | None = one(9, SPAN)
    doubles: list[Span] = many(10, SPAN)
    uint64s: list[Span] = many(11, SPAN)
    external_data: list[Entry] = many(13, lambda: Entry)
    is_external: int = one(14, INT, 0)


@dataclass(eq=False)
class SparseTensor:
    values: Tensor | None = one(1, lambda: Tensor)
    indices: Tensor | None = one(2, lambda: Tensor)
    dims: list[int] = many(3, INT)

    @property
    def name(self) -> str:
        return self.values.name if self.values else ""

    @property
    def data_type(self) -> int:
        return self.values.data_type if self.values else 0


@dataclass(eq=False)
class Dimension:
    size: int | None = one(1, INT)
    symbol: str = one(2, TEXT, "")
    denotation: str = one(3, TEXT, "")


@dataclass(eq=False)
class Shape:
    dims: list[Dimension] = many(1, lambda: Dimension)


@dataclass(eq=False)
class TensorType:
    data_type: int = one(1, INT, 0)
    shape: Shape | None = one(2, lambda: Shape)


@dataclass(eq=False)
class Container:
    element: Type | None = one(1, lambda: Type)


@dataclass(eq=False)
class Type:
    tensor: TensorType | None = one(1, lambda: TensorType)
    sequence: Container | None = one(4, lambda: Container)
    map: Span | None = one(5, SPAN)
    opaque: Span | None = one(7, SPAN)
    sparse: Span | None = one(8, SPAN)
    optional: Container | None = one(9, lambda: Container)


@dataclass(eq=False)
class ValueInfo:
    name: str = one(1, TEXT, "")
    type: Type | None = one(2, lambda: Type)


_ATTRIBUTE_FIELDS = {
    1: "f",
    2: "i",
    3: "s",
    4: "t",
    5: "g",
    6: "floats",
    7: "ints",
    8: "strings",
    11: "sparse",
    13: "tp",
}


@dataclass(eq=False)
class Attribute:
    name: str = one(1, TEXT, "")
    f: float = one(2, FLOAT, 0.0)
    i: int = one(3, INT, 0)
    s: str = one(4, TEXT, "")
    t: Tensor | None = one(5, lambda: Tensor)
    g: Graph | None = one(6, lambda: Graph)
    floats: list[float] = many(7, FLOAT)
    ints: list[int] = many(8, INT)
    strings: list[str] = many(9, TEXT)
    tp: Type | None = one(14, lambda: Type)
    type: int = one(20, INT, 0)
    reference: str = one(21, TEXT, "")
    """Inside a function, the name of the caller's attribute that stands here."""
    sparse: SparseTensor | None = one(22, lambda: SparseTensor)

    def value(self) -> Any:
        """A number, a string, a tuple of those, or a message."""
        value = getattr(self, _ATTRIBUTE_FIELDS[self.type]) if self.type in _ATTRIBUTE_FIELDS else None
        if value is None:
            raise ModelError(f"the attribute {self.name!r} has no value of a type that any op takes")
        return tuple(value) if isinstance(value, list) else value


@dataclass(eq=False)
class Node:
    inputs: list[str] = many(1, TEXT)
    outputs: list[str] = many(2, TEXT)
    name: str = one(3, TEXT, "")
    op_type: str = one(4, TEXT, "")
    attributes: list[Attribute] = many(5, lambda: Attribute)
    domain: str = one(7, TEXT, "")
    overload: str = one(8, TEXT, "")

    @property
    def label(self) -> str:
        return self.name or next(filter(None, self.outputs), self.op_type)

    def subgraphs(self) -> Iterator[Graph]:
        return (attribute.g for attribute in self.attributes if attribute.g)

    def reads(self) -> list[str]:
        """Its inputs, and what its subgraphs take from outside."""
        return [*filter(None, self.inputs), *(name for graph in self.subgraphs() for name in graph.outer_names())]


@dataclass(eq=False)
class Graph:
    nodes: list[Node] = many(1, lambda: Node)
    name: str = one(2, TEXT, "")
    dense: list[Tensor] = many(5, lambda: Tensor)
    doc: str = one(10, TEXT, "")
    inputs: list[ValueInfo] = many(11, lambda: ValueInfo)
    outputs: list[ValueInfo] = many(12, lambda: ValueInfo)
    sparse: list[SparseTensor] = many(15, lambda: SparseTensor)
    _outer_names: list[str] | None = field(default=None, repr=False)

    @property
    def initializers(self) -> list[Tensor | SparseTensor]:
        return [*self.dense, *self.sparse]

    def outer_names(self) -> list[str]:
        if self._outer_names is None:
            own = {name for node in self.nodes for name in node.outputs}
            own.update([info.name for info in self.inputs], [tensor.name for tensor in self.initializers])
            read = [*(name for node in self.nodes for name in node.reads()), *(info.name for info in self.outputs)]
            self._outer_names = [name for name in dict.fromkeys(read) if name not in own]
        return self._outer_names


@dataclass(eq=False)
class Opset:
    domain: str = one(1, TEXT, "")
    version: int = one(2, INT, 0)


@dataclass(eq=False)
class Function:
    name: str = one(1, TEXT, "")
    inputs: list[str] = many(4, TEXT)
    outputs: list[str] = many(5, TEXT)
    attributes: list[str] = many(6, TEXT)
    nodes: list[Node] = many(7, lambda: Node)
    opsets: list[Opset] = many(9, lambda: Opset)
    domain: str = one(10, TEXT, "")
    defaults: list[Attribute] = many(11, lambda: Attribute)
    overload: str = one(13, TEXT, "")


@dataclass(eq=False)
class Model:
    producer: str = one(2, TEXT, "")
    domain: str = one(4, TEXT, "")
    version: int = one(5, INT, 0)
    doc: str = one(6, TEXT, "")
    graph: Graph | None = one(7, lambda: Graph)
    opsets: list[Opset] = many(8, lambda: Opset)
    metadata: list[Entry] = many(14, lambda: Entry)
    functions: list[Function] = many(25, lambda: Function)


def canonical(domain: str) -> str:
    """The standard's own domain has two spellings."""
    return "" if domain == "ai.onnx" else domain


def versions(opsets: list[Opset]) -> dict[str, int]:
    return {canonical(opset.domain): opset.version for opset in opsets}

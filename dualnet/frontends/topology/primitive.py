"""The records that a topology keeps."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from dualnet.errors import ModelError
from dualnet.ir.constant import Constant
from dualnet.ir.expr import F32, F64
from dualnet.ir.layout import Layout, memory_dtype
from dualnet.ir.tensor import Tensor, as_array, on_host, unwrap


@dataclass(frozen=True)
class Data:
    """A constant: the buffer of `layout`."""

    layout: Layout
    buffer: Constant
    """It may be float64 under a layout of f32, so that an array loses nothing before its reader's type is known."""
    literal: bool = False
    """It was given as an array in place of an id."""

    @classmethod
    def of(cls, data: Any, literal: bool) -> Data:
        """Arrays are copied, and float64 ones become float32. A `Tensor` keeps its layout."""
        if isinstance(data, Tensor):
            return cls(data.layout, Constant.stored(on_host(unwrap(data))))
        if data is None or isinstance(data, str):
            raise ModelError(f"{data!r} is neither an array nor a Tensor")
        array = as_array(data, None, "a constant")
        layout = Layout(array.shape, F32 if array.dtype == F64 else array.dtype)
        return cls(layout, Constant.stored(array.astype(array.dtype if literal else memory_dtype(layout))), literal)


@dataclass(frozen=True)
class Primitive:
    kind: str
    ids: tuple[str, ...]
    """The id of each output. The first names the primitive."""
    source: Layout | Data | None = None
    """What an `input` declares, or what a `data` holds."""
    lower: Callable[..., Any] | None = None
    """`lower(builder, *operands, **parameters)` adds the core ops."""
    operands: tuple[tuple[str, str | Data | None], ...] = ()
    """Each operand's role, and its id or content. None is an operand that is left out."""
    parameters: Mapping[str, Any] = field(default_factory=dict)
    padding: Any = None
    fill: float = 0

    @property
    def id(self) -> str:
        return self.ids[0]

    @property
    def input_ids(self) -> tuple[str, ...]:
        return tuple(operand for _, operand in self.operands if isinstance(operand, str))

    def stored(self) -> dict[str, Any]:
        """Its fields as public types, for a pickle. `kind` stands for `lower`."""
        operands = tuple((role, _stored(operand)) for role, operand in self.operands)
        return vars(self) | {"source": _stored(self.source), "lower": None, "operands": operands}

    @classmethod
    def restored(cls, fields: dict[str, Any], lower: Callable[..., Any] | None) -> Primitive:
        operands = tuple((role, _restored(operand)) for role, operand in fields["operands"])
        return replace(cls(**fields), source=_restored(fields["source"]), lower=lower, operands=operands)


def _stored(item: Any) -> Any:
    return (item.layout, item.buffer.array(), item.literal) if isinstance(item, Data) else item


def _restored(item: Any) -> Any:
    return Data(item[0], Constant.stored(item[1]), item[2]) if isinstance(item, tuple) else item

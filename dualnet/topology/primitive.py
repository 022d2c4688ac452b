"""The records that a topology keeps."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dualnet.constant import Constant
from dualnet.errors import ModelError
from dualnet.expr import F32, F64, convert
from dualnet.layout import Layout
from dualnet.tensor import Tensor, as_array, on_host, unwrap


@dataclass(frozen=True)
class Data:
    """A constant: the buffer of `layout`."""

    layout: Layout
    buffer: Constant
    literal: np.ndarray | None = None
    """The values as they were given, if that was as an array in place of an id."""

    @classmethod
    def of(cls, data: Any, literal: bool) -> Data:
        """Arrays are copied, and float64 ones become float32. A `Tensor` keeps its layout."""
        if isinstance(data, Tensor):
            return cls(data.layout, Constant.stored(on_host(unwrap(data))))
        if data is None or isinstance(data, str):
            raise ModelError(f"{data!r} is neither an array nor a Tensor")
        given = as_array(data, None, "a constant")
        array = convert(given, F32) if given.dtype == F64 else given.copy()
        return cls(Layout(array.shape, array.dtype), Constant.stored(array), array if literal else None)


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

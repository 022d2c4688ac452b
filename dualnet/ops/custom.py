"""Ops that users add: a NumPy definition, and optionally a numba kernel and an OpenCL body."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np

from dualnet.errors import DualnetError, InputError, ModelError, describe_shape
from dualnet.ir.expr import F16, F32, compute_dtype
from dualnet.ir.graph import Op, Shape, Type, Value
from dualnet.ir.layout import DTYPES, dtype_name, whole_numbers
from dualnet.ir.sizes import pinned
from dualnet.ops.builder import Builder

_IDENTIFIER = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
_TAKEN_IN_KERNELS = re.compile(r"i|n|(out|in\d+)(_shape)?")


@dataclass(frozen=True, eq=False, repr=False)
class CustomOp:
    """An op with one output, for `Topology.custom` or, through the `custom_ops` option, for an op in a model file.

    Its functions never see float16: such tensors come as float32.
    """

    name: str
    """In a model file, it serves the ops of this name."""
    reference: Callable[..., Any]
    """The definition: `reference(*arrays, **attributes)` returns the result. A cross-check passes it float64."""
    _: KW_ONLY
    opencl: str | None = None
    """OpenCL C that sets `out[i]` from the flat inputs `in0`, `in1`, ... It runs once for each `i` below `n`."""
    cpu: Callable[..., None] | None = None
    """`cpu(out, *inputs, *attributes)`, which numba compiles, fills the flat array `out` from flat arrays."""
    shape: Callable[..., Sequence[int]] | None = None
    """`shape(*input_shapes, **attributes)` is the result's shape. By default it is the first input's."""
    dtype: Any = None
    """The result's type. By default it is the first input's."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """The attributes that a node may set, with their defaults. Kernels get those whose defaults are numbers."""
    tolerance: float = 0.0
    """How far its kernels may stray beyond rounding, as a share of the largest result, if they approximate."""

    def __post_init__(self) -> None:
        needs = {
            "name": (isinstance(self.name, str) and bool(self.name), "a name"),
            "reference": (callable(self.reference), "a function of arrays"),
            "opencl": (isinstance(self.opencl, str | None), "OpenCL C source"),
            "cpu": (self.cpu is None or callable(self.cpu), "a function for numba"),
            "shape": (self.shape is None or callable(self.shape), "a function of the inputs' shapes"),
            "dtype": (self.dtype is None or dtype_name(self.dtype) in DTYPES, "a type that numpy has"),
            "attributes": (isinstance(self.attributes, Mapping), "a mapping from names to default values"),
            "tolerance": (isinstance(self.tolerance, Real) and 0 <= self.tolerance < 1, "from 0 to below 1"),
        }
        for argument, (holds, wanted) in needs.items():
            if not holds:
                raise InputError(f"a CustomOp's {argument} must be {wanted}, not {getattr(self, argument)!r}")
        for name in self.attributes:
            if not isinstance(name, str) or not _IDENTIFIER.fullmatch(name) or _TAKEN_IN_KERNELS.fullmatch(name):
                raise InputError(f"{name!r} cannot name an attribute: kernels need an identifier that is not yet taken")
        object.__setattr__(self, "attributes", dict(self.attributes))

    def __repr__(self) -> str:
        return f"CustomOp({self.name!r})"

    def lower(self, b: Builder, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> tuple[Value, ...]:
        """Add the op to a graph. Readers call this with a node's inputs and attributes."""
        if not inputs or not all(isinstance(x, Value) for x in inputs):
            raise ModelError(f"the custom op {self.name!r} needs one or more inputs, each of them a tensor")
        result = b.add(self.bind(attributes), *(b.cast(x, compute_dtype(x.dtype)) for x in inputs))
        stored = inputs[0].dtype if self.dtype is None else DTYPES[dtype_name(self.dtype)]
        return (b.cast(result, stored),)

    def bind(self, attributes: Mapping[str, Any]) -> Custom:
        """The core op for a node with these attributes."""
        for name in attributes:
            if name not in self.attributes:
                raise ModelError(
                    f"the custom op {self.name!r} has no attribute {name!r}; declare it with CustomOp(attributes=...)"
                )
        values = (_like(default, attributes.get(name, default), name) for name, default in self.attributes.items())
        return Custom(self, tuple(values))


CustomOp.__module__ = "dualnet"  # for pickles; not in its body, since `dataclass` seeks KW_ONLY in that module


def _like(default: Any, given: Any, name: str) -> Any:
    """An attribute's value as plain, hashable data, of its default's kind if that is a number."""
    if isinstance(default, Integral):
        if not isinstance(given, Integral) or not -(1 << 63) <= int(given) < 1 << 63:
            raise ModelError(f"the attribute {name!r} must be a 64-bit whole number, not {given!r}")
        return int(given)
    if isinstance(default, Real):
        if not isinstance(given, Real):
            raise ModelError(f"the attribute {name!r} must be a number, not {given!r}")
        return float(given)
    if isinstance(given, np.ndarray | np.generic):
        given = given.tolist()
    if isinstance(given, list | tuple):
        return tuple(_like(None, item, name) for item in given)
    if not isinstance(given, str | bytes | int | float | None):
        raise ModelError(f"the attribute {name!r} must be a number, a string or a list, not {type(given).__name__}")
    return given


@dataclass(frozen=True)
class Custom(Op):
    """A `CustomOp` with the values of its attributes, in the order in which it declares them."""

    definition: CustomOp
    values: tuple[Any, ...]
    takes_halves = False

    @property
    def attributes(self) -> dict[str, Any]:
        return dict(zip(self.definition.attributes, self.values, strict=True))

    @property
    def scalars(self) -> dict[str, np.int64 | np.float32]:
        """What kernels get. The user's defaults decide the names and types, so a model has no say in any source."""
        defaults = self.definition.attributes
        return {
            name: np.int64(value) if isinstance(defaults[name], Integral) else F32.type(value)
            for name, value in self.attributes.items()
            if isinstance(defaults[name], Real)
        }

    def infer(self, *inputs: Value) -> Type:
        declared = self.definition.dtype
        dtype = inputs[0].dtype if declared is None else DTYPES[dtype_name(declared)]
        return Type(self._shape([x.shape for x in inputs]), compute_dtype(dtype))

    def _shape(self, shapes: Sequence[Shape]) -> Shape:
        if self.definition.shape is None:
            return shapes[0]
        with self.calling("shape rule"):
            shape = whole_numbers(
                self.definition.shape(*pinned(shapes), **self.attributes), "the result of a shape rule"
            )
        if min(shape, default=0) < 0:
            raise ModelError(f"the shape rule of the custom op {self.label!r} gave {shape}")
        return shape

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        copies = [array.astype(F32 if array.dtype == F16 else array.dtype) for array in arrays]  # it may write to them
        with self.calling("reference"):
            result = np.asarray(self.definition.reference(*copies, **self.attributes))
        shape = self._shape([array.shape for array in arrays])
        if result.shape != shape or result.dtype.kind not in "biuf":
            raise ModelError(
                f"the reference of the custom op {self.label!r} gave {result.dtype} of shape "
                f"{describe_shape(result.shape)}, but numbers of shape {describe_shape(shape)} are due; "
                "CustomOp(shape=...) sets the shape"
            )
        return result

    @contextmanager
    def calling(self, part: str) -> Iterator[None]:
        """Turn whatever the user's code raises into an error of ours that says whose code it was."""
        try:
            yield
        except DualnetError:
            raise
        except Exception as error:
            message = f"the {part} of the custom op {self.label!r} raised {type(error).__name__}: {error}"
            raise ModelError(message) from error

    def terms(self, *inputs: Value) -> int:
        """A guess, since the definition does not say: each input element is summed into some output element."""
        return max(1, max(x.size for x in inputs) // max(1, int(np.prod(self.infer(*inputs).shape))))

    @property
    def label(self) -> str:
        return self.definition.name

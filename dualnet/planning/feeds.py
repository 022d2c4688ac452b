"""Checks what a user feeds against a network's inputs, and turns results into arrays or tensors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from dualnet.errors import InputError, blaming, describe_shape
from dualnet.ir.graph import Type
from dualnet.ir.layout import Layout, from_memory, memory_dtype, memory_shape, to_memory
from dualnet.ir.program import Port, Program, describe_ports, fetch
from dualnet.ir.tensor import AnyArray, Tensor, as_array, unwrap, wrap

_KIND_NAMES = {"f": "floats", "i": "integers", "u": "integers", "b": "booleans"}


def accept(program: Program, feeds: Mapping[str, Any] | None) -> dict[str, Any]:
    """The feeds as the program sees them, in the order of its inputs."""
    feeds = {} if feeds is None else feeds
    if not isinstance(feeds, Mapping):
        raise InputError(f"feeds are a dict from names to arrays; the inputs are {describe_ports(program.inputs)}")
    for name in feeds:
        if name not in program.inputs:
            raise InputError(f"there is no input {name!r}; the inputs are {describe_ports(program.inputs)}")
    live: dict[str, Any] = {}
    for name, port in program.inputs.items():
        data = feeds.get(name)
        if data is None and not port.optional and port.first_value is not None:
            raise InputError(
                f"the input {name!r} was not fed. It is the model's state: feed the network's initial_state to the "
                f"first run, and the latest output {name + ':next'!r} to each later one"
            )
        if data is None and not port.optional:
            raise InputError(f"the input {name!r} was not fed; the inputs are {describe_ports(program.inputs)}")
        if data is None:
            if name not in program.constants:
                live[name] = None
        elif isinstance(data, np.ndarray) and not (port.layout or port.sequence) and data.dtype == port.dtype:
            live[name] = data if _shape_fits(port, data.shape) else _accept_tensor(port, data)
        elif port.sequence and isinstance(data, list | tuple):
            live[name] = [_accept_tensor(port, item) for item in data]
        elif port.sequence:
            raise InputError(f"the input {name!r} is a sequence, so it needs a list of arrays")
        else:
            live[name] = _accept_tensor(port, data)
    return live


def _shape_fits(port: Port, shape: tuple[int, ...]) -> bool:
    if port.shape is None or port.shape == shape:
        return True
    sizes = zip(port.shape, shape, strict=False)
    return len(port.shape) == len(shape) and all(want == got or not isinstance(want, int) for want, got in sizes)


def _accept_tensor(port: Port, data: Any) -> AnyArray:
    with blaming("input", port.name):
        if isinstance(data, Tensor):
            shape, memory = data.layout.shape, unwrap(data)
            declared = port.layout or Layout(shape, data.layout.dtype if port.dtype is None else port.dtype)
            if replace(data.layout, fill=0) != replace(declared, fill=0):
                raise InputError(f"it is declared as {declared}, but the tensor has {data.layout}")
        else:
            memory = _as_declared_type(port, data)
            shape = memory.shape
        if not _shape_fits(port, shape):
            raise InputError(f"it needs shape {describe_shape(port.shape or ())}, but got {describe_shape(shape)}")
    if port.layout and isinstance(memory, np.ndarray) and not isinstance(data, Tensor):
        return to_memory(port.layout, memory)
    return memory


def _as_declared_type(port: Port, data: Any) -> np.ndarray:
    """The width of an array's type may differ from the declared one, but not its kind: that is usually a mistake."""
    array = as_array(data, None, "it")
    if port.dtype is None or (port.layout and port.layout.dtype == "bin"):
        return array
    wanted = _KIND_NAMES[port.dtype.kind]
    if isinstance(data, np.ndarray) and _KIND_NAMES[array.dtype.kind] != wanted:
        raise InputError(f"it needs {wanted} ({port.dtype}), but got an array of {array.dtype}")
    return as_array(array, port.dtype, "it")


def declared_types(program: Program) -> dict[str, Type] | None:
    """The types that `accept` would give for the required inputs, if they are known in full."""
    types = {}
    for name, port in program.inputs.items():
        sizes = tuple(size for size in port.shape or () if isinstance(size, int))
        if port.layout:
            types[name] = Type(memory_shape(port.layout), memory_dtype(port.layout))
        elif port.optional and name in program.constants:
            continue
        elif port.optional or port.sequence or port.dtype is None or sizes != port.shape:
            return None
        else:
            types[name] = Type(sizes, port.dtype)
    return types


def zeros(program: Program) -> dict[str, np.ndarray]:
    """Feeds for a program whose `declared_types` are known."""
    required = (port for port in program.inputs.values() if not port.optional)
    return {port.name: np.zeros([int(size or 0) for size in port.shape or ()], port.dtype) for port in required}


def to_array(port: Port, data: Any) -> Any:
    return from_memory(port.layout, fetch(data)) if port.layout else fetch(data)


def to_tensor(port: Port, data: Any) -> Any:
    if data is None or isinstance(data, list):
        return data and [to_tensor(port, item) for item in data]
    return wrap(port.layout or Layout(data.shape, data.dtype), data)

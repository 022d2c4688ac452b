"""Loops, which run their body's plans from the host. `If` is no op here: tracing follows its chosen branch."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from dualnet.errors import ModelError, require
from dualnet.frontends.onnx.bodies import Body, Call
from dualnet.frontends.onnx.registry import Ints, op
from dualnet.ir.constant import Constant
from dualnet.ir.expr import F32, I64
from dualnet.ir.program import Control, Port, fetch
from dualnet.ops.builder import normalize_axis


def _varying(data: Any) -> Any:
    """A carried constant would be folded into the body, which would then need a new plan for every turn."""
    return data.array() if isinstance(data, Constant) else data


def _tensor(data: Any, what: str) -> np.ndarray:
    array = fetch(data)
    require(isinstance(array, np.ndarray), f"{what} must be a tensor")
    return array


def _number(data: Any, what: str) -> Any:
    array = _tensor(data, what)
    require(array.size == 1, f"{what} must have one element, not {array.size}")
    return array.item()


class _Stack:
    """What a body gives for one scan output, turn by turn."""

    def __init__(self, body: Body, port: Port) -> None:
        self._body, self._port = body, port
        self._items: list[np.ndarray] = []

    def push(self, data: Any) -> None:
        item = _tensor(data, f"the scan output {self._port.name!r}")
        if self._items and (item.shape, item.dtype) != (self._items[0].shape, self._items[0].dtype):
            raise ModelError(f"the scan output {self._port.name!r} changes from {self._items[0].shape} to {item.shape}")
        self._body.check_tensor((len(self._items) + 1, *item.shape), item.dtype)
        self._items.append(item)

    def join(self, axis: int = 0, backward: bool = False) -> np.ndarray:
        sizes = [size if isinstance(size, int) else 0 for size in self._port.shape or ()]
        dtype = F32 if self._port.dtype is None else self._port.dtype
        whole = np.stack(self._items[:: -1 if backward else 1]) if self._items else np.zeros((0, *sizes), dtype)
        return np.moveaxis(whole, 0, normalize_axis(axis, whole.ndim))


def _turn(results: list[Any], stacks: Sequence[_Stack]) -> list[Any]:
    """Keep a turn's scan outputs, and return what it carries to the next."""
    carried = len(results) - len(stacks)
    for stack, result in zip(stacks, results[carried:], strict=True):
        stack.push(result)
    return [_varying(result) for result in results[:carried]]


@op("Loop", action=Control)
def loop(call: Call, count: Any = None, condition: Any = None, *initial: Any, body: Body) -> tuple[Any, ...]:
    require(len(body.outputs) > len(initial), f"its body must give a condition and {len(initial)} carried values")
    turns = itertools.count() if count is None else range(int(_number(count, "the trip count")))
    going, *state = map(_varying, (np.array(True) if condition is None else condition, *initial))
    stacks = [_Stack(body, port) for port in body.outputs[1 + len(initial) :]]
    if condition is None:
        body.check_turns(turns.stop if isinstance(turns, range) else np.iinfo(I64).max)
    counter_shape = (1,) * bool(body.inputs and body.inputs[0].shape)  # a scalar, unless it is declared as a vector
    for turn in turns:
        if condition is not None and not _number(going, "the condition"):
            break
        going, *state = _turn(body(np.full(counter_shape, turn, I64), going, *state), stacks)
    return *state, *(stack.join() for stack in stacks)


def _per_item(attribute: Ints, count: int) -> Ints:
    require(len(attribute) in (0, count), f"the axes or directions {list(attribute)} must be {count} numbers")
    return attribute or (0,) * count


@op("Scan", since=9, action=Control)
def scan(
    call: Call,
    *inputs: Any,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> tuple[Any, ...]:
    carried = len(inputs) - num_scan_inputs
    require(0 <= carried < len(inputs) and carried <= len(body.outputs), f"it cannot scan {num_scan_inputs} inputs")
    state, series = [_varying(item) for item in inputs[:carried]], []
    ways = zip(
        _per_item(scan_input_axes, num_scan_inputs), _per_item(scan_input_directions, num_scan_inputs), strict=True
    )
    for data, (axis, backward) in zip(inputs[carried:], ways, strict=True):
        array = _tensor(data, "a scan input")
        series.append(np.moveaxis(array, normalize_axis(axis, array.ndim), 0)[:: -1 if backward else 1])
    require(len(set(map(len, series))) == 1, f"its scan inputs differ in length: {list(map(len, series))}")
    body.check_turns(len(series[0]))
    stacks = [_Stack(body, port) for port in body.outputs[carried:]]
    for turn in range(len(series[0])):
        state = _turn(body(*state, *(array[turn, ...] for array in series)), stacks)
    ends = zip(
        stacks, _per_item(scan_output_axes, len(stacks)), _per_item(scan_output_directions, len(stacks)), strict=True
    )
    return *state, *(stack.join(axis, bool(backward)) for stack, axis, backward in ends)


@op("Scan", action=Control)
def scan_batches(
    call: Call, lengths: Any, *inputs: Any, body: Body, num_scan_inputs: int, directions: Ints = ()
) -> tuple[Any, ...]:
    """In opset 8, every input and output has a batch axis in front, and each row may have its own length."""
    arrays, carried = [_tensor(item, "an input") for item in inputs], len(inputs) - num_scan_inputs
    require(arrays and arrays[-1].ndim > 1 and len(arrays[-1]), "its scan inputs need a batch axis and a sequence axis")
    batch, longest = arrays[-1].shape[:2]
    ends = np.full(batch, longest) if lengths is None else _tensor(lengths, "the lengths")
    require(ends.shape == (batch,) and 0 < ends.min() <= ends.max() <= longest, "a sequence's length is out of range")
    rows = []
    for row, end in enumerate(ends):
        own = [array[row, ...] if index < carried else array[row, :end] for index, array in enumerate(arrays)]
        results = fetch(
            list(scan(call, *own, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions))
        )
        padded = [np.pad(y, [(0, longest - end)] + [(0, 0)] * (y.ndim - 1)) for y in results[carried:]]
        rows.append(results[:carried] + padded)
    return tuple(np.stack(column) for column in zip(*rows, strict=True))


@op("SequenceMap", action=Control)
def sequence_map(call: Call, items: list[Any], *others: Any, body: Body) -> tuple[Any, ...]:
    require(
        all(len(other) == len(items) for other in others if isinstance(other, list)), "its sequences differ in length"
    )
    rows = [body(item, *(x[index] if isinstance(x, list) else x for x in others)) for index, item in enumerate(items)]
    require(not any(y is None or isinstance(y, list) for row in rows for y in row), "its body must give tensors")
    return tuple([row[column] for row in rows] for column in range(len(body.outputs)))

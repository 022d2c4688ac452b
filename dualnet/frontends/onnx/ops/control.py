"""Loops, whose bodies have plans of their own. `If` is no op here: tracing follows its chosen branch."""

from __future__ import annotations

from typing import Any

import numpy as np

from dualnet.errors import ModelError, require
from dualnet.frontends.onnx.bodies import Body
from dualnet.frontends.onnx.registry import Ints, op
from dualnet.ir.expr import F32, I64
from dualnet.ir.program import Caller, Control, Port, fetch
from dualnet.ops.builder import normalize_axis


def _tensor(data: Any, what: str) -> np.ndarray:
    array = fetch(data)
    require(isinstance(array, np.ndarray), f"{what} must be a tensor")
    return array


def _number(data: Any, what: str) -> Any:
    array = _tensor(data, what)
    require(array.size == 1, f"{what} must have one element, not {array.size}")
    return array.item()


def _joined(pile: list[Any], port: Port, axis: int = 0, backward: bool = False) -> Any:
    """A scan output, from the parts in which the turns have left it."""
    for part in pile:
        if (part.shape[1:], part.dtype) != (pile[0].shape[1:], pile[0].dtype):
            raise ModelError(f"the scan output {port.name!r} changes from {pile[0].shape[1:]} to {part.shape[1:]}")
    if len(pile) == 1 and not axis and not backward:
        return pile[0]
    sizes = [size if isinstance(size, int) else 0 for size in port.shape or ()]
    whole = np.concatenate(fetch(pile)) if pile else np.zeros((0, *sizes), F32 if port.dtype is None else port.dtype)
    return np.moveaxis(whole[:: -1 if backward else 1], 0, normalize_axis(axis, whole.ndim))


@op("Loop", action=Control)
def loop(call: Caller, count: Any = None, condition: Any = None, *initial: Any, body: Body) -> tuple[Any, ...]:
    require(len(body.outputs) > len(initial), f"its body must give a condition and {len(initial)} carried values")
    turns = np.iinfo(I64).max if count is None else int(_number(count, "the trip count"))
    if condition is None:
        body.check_turns(turns)
    state, piles = body.loop(
        turns, condition is not None, [np.array(True) if condition is None else condition, *initial]
    )
    return *state[1:], *map(_joined, piles, body.outputs[len(state) :])


def _per_item(attribute: Ints, count: int) -> Ints:
    require(len(attribute) in (0, count), f"the axes or directions {list(attribute)} must be {count} numbers")
    return attribute or (0,) * count


@op("Scan", since=9, action=Control)
def scan(
    call: Caller,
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
    series = []
    ways = zip(
        _per_item(scan_input_axes, num_scan_inputs), _per_item(scan_input_directions, num_scan_inputs), strict=True
    )
    for data, (axis, backward) in zip(inputs[carried:], ways, strict=True):
        array = _tensor(data, "a scan input")
        series.append(np.moveaxis(array, normalize_axis(axis, array.ndim), 0)[:: -1 if backward else 1])
    require(len(set(map(len, series))) == 1, f"its scan inputs differ in length: {list(map(len, series))}")
    body.check_turns(len(series[0]))
    state, piles = body.scan(inputs[:carried], series)
    axes, directions = (_per_item(each, len(piles)) for each in (scan_output_axes, scan_output_directions))
    return *state, *map(_joined, piles, body.outputs[carried:], axes, map(bool, directions))


@op("Scan", action=Control)
def scan_batches(
    call: Caller, lengths: Any, *inputs: Any, body: Body, num_scan_inputs: int, directions: Ints = ()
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
def sequence_map(call: Caller, items: list[Any], *others: Any, body: Body) -> tuple[Any, ...]:
    require(
        all(len(other) == len(items) for other in others if isinstance(other, list)), "its sequences differ in length"
    )
    rows = [body(item, *(x[index] if isinstance(x, list) else x for x in others)) for index, item in enumerate(items)]
    require(not any(y is None or isinstance(y, list) for row in rows for y in row), "its body must give tensors")
    return tuple([row[column] for row in rows] for column in range(len(body.outputs)))

"""Runs chains of image layers a few lines at a time, so that the wide tensors between them never leave the cache.

Each thread keeps a sliding window on every inner tensor in its scratch space. A layer's kernel is unchanged but for
two shifts, which move the lines that it reads and writes from their place in the arena into those windows.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from dualnet.backend.strides import View, dense_strides
from dualnet.ir.graph import Graph, Node, Shape, Value
from dualnet.ir.sizes import deferred, largest, same, smallest, typical
from dualnet.ops.convolution import Conv
from dualnet.ops.elementwise import unfuse
from dualnet.ops.pooling import Pool
from dualnet.ops.window import Window, is_planar
from dualnet.schedule import Task
from dualnet.support.integers import ceil_div, round_up
from dualnet_cpu.codegen.native import outer_loop
from dualnet_cpu.codegen.primitives import call, copy, load, read, store
from dualnet_cpu.host.allocation import CACHE_LINE
from dualnet_cpu.kernels.common.launch import CpuKernel, Launch, Machine, job_count
from dualnet_cpu.kernels.common.sweep import Block

_LONGEST_CHAIN = 4  # each window adds lines that two threads both compute
_FEWEST_LINES_A_THREAD = 7
_WINDOWS_SHARE = 0.4  # of a core's L2 cache
_FEWEST_PIXELS = 96  # in one turn of the last layer, to pay for its calls and for reading its weights


class _Layer(NamedTuple):
    function: int
    arguments: Any
    output: Any
    channels: int
    height: int
    line_bytes: int
    window_at: int
    window_lines: int
    step: int
    span: int
    before: int


class _Chain(NamedTuple):
    layers: Any
    length: int
    turn_lines: int
    turns: int
    jobs: int
    scratch_at: int


_LAYER_BYTES = 8 * len(_Layer._fields)
# For each layer, a thread notes the lines that its window holds, and those that the next layer needs.
_HELD_FROM, _HELD_TO, _NEEDED_FROM, _NEEDED_TO, _NOTES_BYTES = 0, 8, 16, 24, 32


@outer_loop
def band_job(arguments: int, job: int, scratch: int) -> int:
    chain = read(_Chain, arguments)
    last, notebook = chain.length - 1, scratch + CACHE_LINE
    height = read(_Layer, chain.layers + last * _LAYER_BYTES).height
    per_image = (height + chain.turn_lines - 1) // chain.turn_lines
    for turn in range(chain.turns * job // chain.jobs, chain.turns * (job + 1) // chain.jobs):
        image, first = turn // per_image, turn % per_image * chain.turn_lines
        stop, follows_on = min(first + chain.turn_lines, height), first > 0 and load(scratch) == turn
        store(scratch, turn + 1)
        for index in range(last, -1, -1):  # which lines each layer must add to its window
            layer, notes = read(_Layer, chain.layers + index * _LAYER_BYTES), notebook + index * _NOTES_BYTES
            first = min(max(first, 0), layer.height)
            stop = max(min(stop, layer.height), first)
            if index == last or not follows_on or not load(notes + _HELD_FROM) <= first <= load(notes + _HELD_TO):
                store(notes + _HELD_FROM, first)
                store(notes + _HELD_TO, first)
            store(notes + _NEEDED_FROM, first)
            store(notes + _NEEDED_TO, stop)
            first = load(notes + _HELD_TO) * layer.step - layer.before
            stop = (stop - 1) * layer.step - layer.before + layer.span if stop > load(notes + _HELD_TO) else first
        source_shift = 0
        for index in range(chain.length):
            layer, notes = read(_Layer, chain.layers + index * _LAYER_BYTES), notebook + index * _NOTES_BYTES
            oldest, first, stop = load(notes + _HELD_FROM), load(notes + _HELD_TO), load(notes + _NEEDED_TO)
            top, window, shift = image * layer.height, scratch + layer.window_at, 0
            if index < last:
                if stop - oldest > layer.window_lines:
                    kept = load(notes + _NEEDED_FROM)
                    for line in range(kept, first):
                        source = window + (line - oldest) * layer.line_bytes
                        copy(window + (line - kept) * layer.line_bytes, source, layer.line_bytes)
                    oldest = kept
                    store(notes + _HELD_FROM, kept)
                shift = window - (layer.output + (top + oldest) * layer.line_bytes)
            if stop > first:
                own = scratch + chain.scratch_at
                block = Block(layer.arguments, top + first, top + stop, 0, layer.channels, own, source_shift, shift)
                call(layer.function, block)
                store(notes + _HELD_TO, stop)
            source_shift = shift
    return 0


def _window(node: Node) -> Window | None:
    op = unfuse(node)[0]
    return op.window if isinstance(op, Conv | Pool) and is_planar(op) else None


def bring_layers_together(graph: Graph) -> None:
    """Put a layer off until just before the layer that alone reads it, so that the two can form a chain."""
    uses = graph.uses()
    inner = {node.inputs[0] for node in graph.nodes if _window(node) and uses[node.inputs[0]] == 1}
    waiting: dict[Value, list[Node]] = {}
    ordered: list[Node] = []
    for node in graph.nodes:
        chain = waiting.pop(node.inputs[0], [])
        chain.append(node)
        if node.output in inner and _window(node):
            waiting[node.output] = chain
        else:
            ordered += chain
    graph.nodes = ordered


def _line_bytes(view: View) -> int:
    return view.shape[1] * view.shape[3] * view.dtype.itemsize


def _links(tasks: Sequence[Task], index: int, machine: Machine) -> bool:
    """Whether this task's result is a dense image, too large for the cache, that only the next task reads."""
    pair = tasks[index : index + 2]
    if not all(isinstance(task.kernel, CpuKernel) and task.kernel.lines for task in pair):
        return False
    (image,), (source, *others) = pair[0].outputs, pair[1].inputs
    buffer = image.buffer
    private = buffer.role == "arena" and (buffer.first, buffer.last) == (index, index + 1) and same(source, image)
    if not private or any(view.buffer is buffer for view in (*others, *pair[1].outputs)):
        return False
    return (
        same(image.strides, dense_strides(image.shape, (0, 2, 3, 1)))
        and _link_pays(machine, *typical((buffer.nbytes, pair[1].outputs[0].shape)))
        and all(sum(x.nbytes for x in task.node.inputs if x.constant) <= machine.l2_bytes // 4 for task in pair)
    )


@deferred
def _link_pays(machine: Machine, inner_bytes: int, result: Shape) -> bool:
    batch, _, height, _ = result
    is_large = inner_bytes > machine.threads * machine.l2_bytes // 2
    return is_large and batch * height >= _FEWEST_LINES_A_THREAD * machine.threads


def chain_pays(tasks: Sequence[Task], machine: Machine) -> int:
    """1 for a chain of fixed sizes. One of free sizes was found at typical ones, and this is 0 for smaller requests."""
    images = [task.outputs[0] for task in tasks]
    return math.prod(_link_pays(machine, inner.buffer.nbytes, result.shape) for inner, result in pairwise(images))


def find_chains(tasks: Sequence[Task], machine: Machine) -> Iterator[range]:
    """The indices of each chain's tasks. All their buffers are made to live for the whole chain."""
    start = 0
    for index in range(len(tasks)):
        if index + 1 < len(tasks) and index + 1 - start < _LONGEST_CHAIN and _links(tasks, index, machine):
            continue
        if index > start:
            yield range(start, index + 1)
            inner = {task.outputs[0].buffer for task in tasks[start:index]}
            touched = {view.buffer for task in tasks[start : index + 1] for view in task.inputs + task.outputs}
            for buffer in touched - inner:
                buffer.first, buffer.last = min(buffer.first, start), max(buffer.last, index)
        start = index + 1


def _lines_at_once(windows: Sequence[Window], turn_lines: int) -> list[int]:
    """The most lines of each layer's result that one turn needs."""
    lines = [turn_lines]
    for window in windows[:0:-1]:
        lines.insert(0, (lines[0] - 1) * window.stride[0] + window.span[0])
    return lines


@deferred
def _turn_lines(machine: Machine, windows: Sequence[Window], line_bytes: Sequence[int], result: Shape) -> int:
    def held_bytes(turn_lines: int) -> int:
        return sum(n * nbytes for n, nbytes in zip(_lines_at_once(windows, turn_lines), line_bytes, strict=False))

    batch, _, height, width = result
    fewest, most = ceil_div(_FEWEST_PIXELS, width), min(ceil_div(batch * height, 4 * machine.threads), height)
    room, each = machine.l2_bytes * _WINDOWS_SHARE - held_bytes(0), held_bytes(1) - held_bytes(0)
    return max(fewest, min(most, int(room // each)))


def chain_launch(tasks: Sequence[Task], machine: Machine) -> Launch:
    windows = [window for task in tasks if (window := _window(task.node))]
    outputs = [task.outputs[0] for task in tasks]
    batch, _, height, _ = outputs[-1].shape
    turn_lines = _turn_lines(machine, windows, [_line_bytes(x) for x in outputs[:-1]], outputs[-1].shape)
    layers: list[Any] = []
    end, scratch = round_up(CACHE_LINE + len(tasks) * _NOTES_BYTES, CACHE_LINE), 0
    for task, window, output, lines in zip(tasks, windows, outputs, _lines_at_once(windows, turn_lines), strict=True):
        assert isinstance(task.kernel, CpuKernel) and task.kernel.lines
        lines = smallest(lines, output.shape[2])
        work, geometry = task.kernel.lines(task, lines), (window.stride[0], window.span[0], window.before[0])
        sizes = output.shape[1], output.shape[2], _line_bytes(output)
        layers += _Layer(work.function, work.arguments, output, *sizes, end, lines, *geometry)
        end += round_up(lines * _line_bytes(output), CACHE_LINE) * (task is not tasks[-1])
        scratch = largest(scratch, work.scratch)
    turns = batch * ceil_div(height, turn_lines)
    flops = sum(task.node.op.flops(task.node.inputs, task.node.outputs) for task in tasks)
    jobs = job_count(machine, flops / machine.target.vector_bytes, turns)
    return Launch(band_job, _Chain(layers, len(tasks), turn_lines, turns, jobs, end), jobs, end + scratch)

"""One launch of one kernel: its source, its arguments and its size."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from dualnet.backend.strides import Buffer, View, coalesce
from dualnet.errors import DualnetError, UnsupportedError
from dualnet.ir.expr import F16, F32
from dualnet.ir.sizes import Formula, deferred, first_seen, is_free, same, whole
from dualnet.ops.elementwise import Map
from dualnet.support.integers import ceil_div
from dualnet_opencl.codegen import sources
from dualnet_opencl.codegen.accessors import Access, accessor, coordinates, finisher, mapped_accessor, mapper
from dualnet_opencl.codegen.expressions import c_type, literal_words, render, stored_type
from dualnet_opencl.codegen.images import IMAGE_TYPES, geometry
from dualnet_opencl.codegen.prologues import MappedView, PickedView
from dualnet_opencl.codegen.tensors import Result
from dualnet_opencl.device.target import Target

MAX_ELEMENTS = (1 << 31) - (1 << 16)
"""Kernels index with `int`, and round their sizes up to whole tiles."""

Groups = Sequence[Iterable[int]]
"""The axes, slowest first, that each of a kernel's coordinates runs over. An empty group ignores its coordinate."""


def _signed(word: int) -> int:
    return (word + (1 << 31)) % (1 << 32) - (1 << 31)


@deferred
def _float_bits(number: float) -> int:
    with np.errstate(over="ignore"):
        return int(np.float32(number).view(np.int32))


@deferred
@lru_cache(maxsize=4096)
def _reciprocal(size: int) -> tuple[int, int]:
    """The multiplier, as a signed word, and the shift."""
    shift = (size - 1).bit_length()
    multiplier = (((1 << shift) - size) << 32) // size + 1
    return _signed(multiplier), shift


class Launch:
    """Builds what goes in front of `NAME.cl`, whose kernel is declared as `KERNEL(NAME)`.

    Whatever is defined makes a program of its own, so anything that follows the input's shape belongs in `sizes`.
    A helper function takes `PARAMETERS` and is called with `ARGUMENTS` to see what the kernel sees.
    """

    def __init__(self, name: str, target: Target, body: str = "", stable_alignment: bool = True) -> None:
        """`body` goes between our declarations and the file.

        Unless `stable_alignment`, the input's shape decides whether tensors can move as vectors, and which groups of
        axes are empty, so the kernel learns that as it runs.
        """
        self.name, self.target = name, target
        self.views: list[View] = []
        self.registers = 0
        """How many a work-item may take. Left alone, NVIDIA's assembler saves them, and waits for each load."""
        self.error: DualnetError | Formula | None = None
        self.has_prologue = False
        self.group_size, self.group_count = target.group, 0
        self._body, self._stable_alignment = body, stable_alignment
        self._defines: list[str] = []
        self._parameters: list[tuple[str, str]] = []
        self._memories: dict[tuple[str, Buffer], str] = {}
        self._functions: list[str] = []
        self._fields: list[str] = []
        self._words: list[int] = []
        self.offsets: list[tuple[int, View]] = []
        """Which word says where in its buffer each view starts."""
        self.by_elements: set[int] = set()
        """Those of these words whose views are never moved as vectors."""

    def define(self, **macros: int | str) -> None:
        self._defines += [f"#define {k} {v if isinstance(v, str) else int(v)}\n" for k, v in macros.items()]

    def sizes(self, **numbers: float) -> None:
        """Each is `n.NAME` in the kernel: a `float` if it is one here, and otherwise an `int`."""
        for name, number in numbers.items():
            if isinstance(first_seen(number), float | np.floating):
                self._field("float", name, _float_bits(number))
            elif is_free(number) or -(1 << 31) <= number < 1 << 31:  # a free size is checked in each request
                self._field("int", name, whole(number))
            else:
                raise UnsupportedError(f"the OpenCL kernel {self.name} cannot count to {number:,} with 32 bits")

    def divisors(self, **numbers: int) -> None:
        """Each is a `Divisor`, for `divide(i, n.NAME)`, `peel(&i, n.NAME)` and `n.NAME.size`."""
        for name, size in numbers.items():
            self._field("Divisor", name, size, *_reciprocal(size))

    def pointer(self, name: str, view: View, writes: bool = False) -> None:
        """`NAME` points at the view's first element. It is a macro, so avoid names such as `x`."""
        kind = f"global {'' if writes else 'const '}{stored_type(view.dtype)} *"
        # Each argument adds to the host's time for a launch, so views of one buffer share theirs.
        if (memory := self._memories.setdefault((kind, view.buffer), f"{name}_memory")) == f"{name}_memory":
            self._parameters.append((kind, memory))
            self.views.append(view)
        self._defines.append(f"#define {name} ({memory} + n.{name}_offset)\n")
        self.offsets.append((len(self._words), view))
        self._field("uint", f"{name}_offset", 0)

    def read(self, name: str, view: View, groups: Groups, lanes: int = 1) -> None:
        """`NAME_load(i0, i1, ...)` gives an element, with halves as floats. The kernel keeps coordinates in range.

        With `lanes`, it gives a vector along the last coordinate, which must be a multiple of `lanes`; past the end
        that holds zeros. An image is read along its features. `NAME_at(i0, i1, ...)` is the index from `NAME`.

        A `MappedView` has neither `NAME` nor `NAME_at`, so that no kernel skips the prologue unawares. One that moves
        the elements itself finds them under `NAME_raw`, and passes them through `NAME_mapped`.
        """
        self.has_prologue |= isinstance(view, MappedView | PickedView)
        if not isinstance(view, MappedView):
            self._access(name, view, groups, lanes, writes=False)
            return
        axes = [tuple(group) for group in groups]
        self._access(f"{name}_raw", view, axes, lanes, writes=False)
        self.mapping(name, view.prologue, view.operands, axes, lanes)
        extent = math.prod(view.shape[axis] for axis in axes[-1])
        self.sizes(**{f"{name}_extent": extent})
        is_whole = self._stable_alignment and same(extent % lanes, 0)
        self._functions.append(mapped_accessor(name, len(axes), lanes, view.prologue.dtype == F16, is_whole))

    def mapping(self, name: str, op: Map, operands: Sequence[View], groups: Groups, lanes: int = 1) -> None:
        """`NAME_map(value, i0, i1, ...)` gives an expression of floats, whose other operands are read at that place."""
        for index, view in enumerate(operands):
            self.read(f"{name}_operand{index}", view, groups, lanes)
        for index, word in enumerate(literal_words(op.expr)):
            self._field("uint", f"{name}_literal{index}", _signed(word))
        types = tuple(view.dtype for view in operands)
        quick = self.target.ptx >= 80 and op.dtype == F16
        self._functions.append(render(op.expr.structure, (F32, *types), quick, f"{name}_"))
        self._functions.append(mapper(name, types, len(groups), lanes))

    def write(self, name: str, view: View, groups: Groups, lanes: int = 1) -> None:
        """`NAME_store(value, i0, i1, ...)`, likewise. Lanes past the end are dropped."""
        self._access(name, view, groups, lanes, writes=True)

    def result(self, result: Result, groups: Groups, lanes: int = 1) -> None:
        """`finish(value, i0, i1, ...)` applies the epilogue, if there is one, and stores to `output`.

        It takes as many values as the result says.
        """
        self.write("output", result.output, groups, lanes)
        if (expr := result.epilogue) is None:
            names = coordinates(len(groups))
            self._functions.append(f"#define finish(value, {names}) output_store(value, {names})\n")
            return
        for index, view in enumerate(result.operands):
            self.read(f"operand{index}", view, groups, lanes)
        for index, word in enumerate(literal_words(expr)):
            self._field("uint", f"literal{index}", _signed(word))
        types = tuple(view.dtype for view in result.operands)
        read = {step.value: step.dtype for step in expr.instructions if step.op == "operand"}
        cores = tuple(read.get(index, result.output.dtype) for index in range(result.values))
        quick = self.target.ptx >= 80 and result.output.dtype == F16
        self._functions.append(render(expr.structure, cores + types, quick))
        self._functions.append(finisher(types, cores, result.output.dtype, len(groups), lanes))

    def may_fail(self, error: DualnetError) -> None:
        """If the kernel calls `fail()`, the run raises `error` in the node's name. It may be `deferred`."""
        self.error = error

    def computes_in(self, dtype: np.dtype, lanes: int = 1) -> None:
        """Define the types `real` and `reals`, a vector of `LANES`."""
        self.define(real=c_type(dtype), reals=c_type(dtype, lanes), LANES=lanes)

    def over(self, items: int) -> Launch:
        """At least `n.items` work-items. The kernel must leave the surplus idle."""
        self.sizes(items=items)
        return self.over_groups(ceil_div(items, self.group_size), self.group_size)

    def over_groups(self, count: int, size: int) -> Launch:
        """`count` work-groups of `GROUP` items."""
        self.group_count, self.group_size = count, size
        return self

    def source(self) -> tuple[str, ...]:
        """The program, in pieces that are quick to hash."""
        parameters = [*self._parameters, *[("global int *", "failure")] * (self.error is not None), ("Sizes", "n")]
        target = f"#define GROUP {self.group_size}\n#define PTX {self.target.ptx}\n"
        target += f"#define GPU {int(self.target.type != 'cpu')}\n"
        declarations = (
            f"typedef struct {{\n{''.join(self._fields)}    int step;\n}} Sizes;\n"
            f"#define PARAMETERS {', '.join(map(' '.join, parameters))}\n"
            f"#define KERNEL_PARAMETERS {', '.join(map(' '.join, parameters)).replace('*', '*restrict')}\n"
            f"#define ARGUMENTS {', '.join(name for _, name in parameters)}\n{''.join(self._defines)}"
        )
        return target, sources.read("common"), declarations, *self._functions, self._body, sources.read(self.name)

    @property
    def word_count(self) -> int:
        return len(self._words) + 1

    @property
    def parameter_bytes(self) -> int:
        return 8 * (len(self.views) + (self.error is not None)) + 4 * self.word_count

    def words(self, step: int) -> list[int]:
        """The argument `n`, once buffers have their places in the arenas."""
        words = [*self._words, step]
        for position, view in self.offsets:
            words[position] = view.buffer.offset // view.dtype.itemsize + view.offset
        return words

    def _field(self, kind: str, name: str, *words: int) -> None:
        self._fields.append(f"    {kind} {name};\n")
        self._words += map(whole, words)

    def _access(self, name: str, view: View, groups: Groups, lanes: int, writes: bool) -> None:
        axes = [tuple(group) for group in groups]
        if view.storage == "buffer":
            stored = view.matrix if isinstance(view, PickedView) else view
            if view.buffer.nbytes > MAX_ELEMENTS * view.dtype.itemsize and _reach(stored) > MAX_ELEMENTS:
                raise UnsupportedError("a tensor lies in a buffer that is too large for 32-bit indices")
            self.pointer(name, view, writes)
            aligned: bool | None = lanes == 1 or _alignment(view, axes, lanes)
            if lanes == 1 or aligned is False:
                self.by_elements.add(self.offsets[-1][0])
        else:
            assert axes[-1] == (1,) and lanes in (1, 4), "an image is addressed by its features"
            view, aligned = self._image(name, view, writes), True
        picked = self._row_table(name, view, axes) if isinstance(view, PickedView) else None
        loops = tuple(1 if i == picked else self._coordinate(name, i, view, group) for i, group in enumerate(axes))
        if lanes > 1:
            self._field("int", f"{name}_extent", math.prod(view.shape[axis] for axis in axes[-1]))
        if lanes > 1 and (not self._stable_alignment or is_free(aligned)) and view.storage == "buffer":
            self._field("int", f"{name}_aligned", whole(aligned))
            aligned = None
        self._functions.append(accessor(Access(name, view.dtype, view.storage, writes, loops, lanes, aligned, picked)))

    def _row_table(self, name: str, view: PickedView, axes: Sequence[tuple[int, ...]]) -> int:
        """Add what turns a row's number into an offset, and return which coordinate that number is."""
        picked = axes.index(tuple(range(len(view.table.shape))))
        self.pointer(f"{name}_rows", view.table)
        self.sizes(**{f"{name}_stride{picked}": view.matrix.strides[0], f"{name}_last_row": view.matrix.shape[0] - 1})
        return picked

    def _image(self, name: str, view: View, writes: bool) -> View:
        self._parameters.append((f"{'write' if writes else 'read'}_only {IMAGE_TYPES[view.storage]}", name))
        self.views.append(view)
        layout = geometry(view.shape, view.storage)
        self.sizes(**{f"{name}_row_shift": layout.row_shift, f"{name}_layer_shift": layout.layer_shift})
        return replace(view, strides=layout.strides)

    def _coordinate(self, name: str, index: int, view: View, axes: tuple[int, ...]) -> int:
        """Add the fields that turn a coordinate into an offset, and return how many loops it walks."""
        loops = _loops(view, axes)
        # Telling the compiler that a bias ignores the row lets it load the bias once.
        repeated = view.buffer.role == "constant" and len(loops) == 1 and same(loops[0][1], 0)
        if self._stable_alignment and (not axes or repeated):
            return 0
        self._field("int", f"{name}_stride{index}", loops[0][1])
        inside = 1
        for loop, ((size, stride), (_, outer_stride)) in enumerate(itertools.pairwise(loops), 1):
            inside *= size
            self.divisors(**{f"{name}_size{index}_{loop}": inside})
            self._field("int", f"{name}_jump{index}_{loop}", outer_stride - size * stride)
        return len(loops)


def _loops(view: View, axes: Sequence[int]) -> list[tuple[int, int]]:
    """(count, stride) of the fewest loops over these axes, innermost first. There is at least one."""
    if len(axes) == 1:
        return [(view.shape[axes[0]], view.strides[axes[0]])]
    merged = coalesce([view.shape[axis] for axis in axes], [[view.strides[axis] for axis in axes]])
    return [(size, stride) for size, (stride,) in reversed(merged)] or [(1, 0)]


def _reach(view: View) -> int:
    return view.offset + sum(abs(stride) * (size - 1) for size, stride in zip(view.shape, view.strides, strict=True))


def moves_as_vectors(view: View, groups: Sequence[Sequence[int]], lanes: int) -> bool:
    """Whether every run of `lanes` along the last coordinate is whole, adjacent and aligned, in every request."""
    return _alignment(view, groups, lanes) is True


def _alignment(view: View, groups: Sequence[Sequence[int]], lanes: int) -> bool:
    """The same for each request."""
    (size, stride), *outer = _loops(view, groups[-1])
    others = [step for _, step in outer] + [view.strides[axis] for group in groups[:-1] for axis in group]
    remainders = [number % lanes for number in (size, view.offset, *others)]
    if not same(stride, 1) or any(rest for rest in remainders if not is_free(rest)):
        return False
    return deferred(operator.not_)(sum(remainders))

"""A case is one call of a `Topology` method, or a few core ops, with samples in place of its tensors."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dualnet.frontends.topology import Topology
from dualnet.ir.constant import Constant
from dualnet.ir.expr import convert
from dualnet.ir.graph import Value
from dualnet.ir.layout import DTYPES, PACKED_FEATURES, WORD_BITS, Layout, to_memory
from dualnet.ir.program import Lower, Port, Program, Statement
from dualnet.ir.tensor import Tensor
from dualnet.limits import Limits
from dualnet.ops.builder import Builder


@dataclass(frozen=True)
class Sample:
    """A tensor with the given values, repeated to fill it, or else with values drawn evenly from a range."""

    layout: Layout
    constant: bool
    between: tuple[float, float]
    values: Any

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """In logical order. Bits come as int8 +1 and -1."""
        shape = self.layout.shape
        if self.layout.dtype == "bin":
            return rng.choice(np.array([-1, 1], np.int8), shape)
        values = rng.uniform(*self.between, shape) if self.values is None else np.resize(self.values, shape)
        return convert(values, DTYPES[self.layout.dtype])


def fed(
    *shape: int, between: tuple[float, float] = (-2, 2), values: Any = None, constant: bool = False, **layout: Any
) -> Sample:
    """An input of the network. Other keywords are those of `Layout`."""
    return Sample(Layout(shape, **layout), constant, between, values)


def fixed(*shape: int, **keywords: Any) -> Sample:
    """A constant."""
    return fed(*shape, constant=True, **keywords)


def with_junk(layout: Layout, logical: np.ndarray) -> Tensor:
    """A tensor whose margins and spare bits hold values that would spoil any result that reads them."""
    junk = np.nan if layout.dtype[0] == "f" else 1 if layout.dtype in ("bin", "bool") else 101
    memory = to_memory(Layout(layout.shape, layout.dtype, layout.format, layout.padding, junk), logical)
    if layout.format == PACKED_FEATURES and (used := layout.buffer_shape[1] % WORD_BITS):
        memory[:, -1] |= np.uint32(0xDEADBEEF >> used << used)
    return Tensor(layout, memory)


@dataclass(frozen=True)
class Case:
    primitive: str
    """The method's name, or the op's."""
    label: str
    arguments: Mapping[str, Any]
    """The method's keywords. A `Sample` stands for a tensor, alone or in a list."""
    exact: bool = False
    """No float is rounded in a way that a kernel may choose, so results must be equal."""
    lower: Callable[..., list[Value]] | None = None
    """For core ops: `lower(builder, *inputs)`, where `inputs` is the one argument."""

    @property
    def name(self) -> str:
        return f"{self.primitive}/{self.label}"

    def __repr__(self) -> str:
        return f"Case({self.name!r})"

    def fill_in(self, replace: Callable[[str, Sample, np.ndarray], Any]) -> dict[str, Any]:
        """The arguments with `replace(name, sample, values)` for each sample. The values never change."""
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))

        def visit(name: str, argument: Any) -> Any:
            if isinstance(argument, list):
                return [visit(f"{name}{index}", item) for index, item in enumerate(argument)]
            return replace(name, argument, argument.draw(rng)) if isinstance(argument, Sample) else argument

        return {name: visit(name, argument) for name, argument in self.arguments.items()}

    def build(self) -> tuple[Topology | Program, dict[str, Tensor]]:
        """A model whose one primitive or statement is named "out", and its feeds."""
        if self.lower:
            return self._program(self.lower)
        topology, feeds = Topology(), {}

        def declare(name: str, sample: Sample, values: np.ndarray) -> str:
            if sample.constant:
                return topology.data(with_junk(sample.layout, values), id=name)
            feeds[name] = with_junk(sample.layout, values)
            return topology.input(name, sample.layout)

        getattr(topology, self.primitive)(**self.fill_in(declare), id="out")
        return topology, feeds

    def _program(self, lower: Callable[..., list[Value]]) -> tuple[Program, dict[str, Tensor]]:
        drawn = self.fill_in(lambda *parts: parts)["inputs"]
        constants = {name: Constant.of(values) for name, sample, values in drawn if sample.constant}
        ports = {name: Port(name, values.dtype, values.shape) for name, _, values in drawn if name not in constants}
        count = len(lower(Builder(Limits()), *(Value(values.shape, values.dtype) for *_, values in drawn)))
        results = ("out", *(f"out{index}" for index in range(1, count)))
        action = Lower(lambda b, *inputs: tuple(lower(b, *inputs)))
        statement = Statement("out", self.primitive, tuple(name for name, *_ in drawn), results, action)
        program = Program([statement], results, constants, ports, {name: Port(name, None, None) for name in results})
        return program, {name: Tensor(sample.layout, values) for name, sample, values in drawn if name in ports}

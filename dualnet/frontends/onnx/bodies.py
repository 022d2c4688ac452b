"""The subgraphs that loops run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dualnet.errors import ModelError
from dualnet.ir.program import RANDOM_STATE, Port, Program, fetch
from dualnet.limits import Limits

Call = Callable[[Program, dict[str, Any]], list[Any]]


@dataclass(frozen=True)
class Subgraph:
    program: Program
    parameters: tuple[str, ...]
    captured: tuple[str, ...]
    """What it reads from the graphs around it. These follow the node's own inputs."""
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    limits: Limits


class Body:
    """A subgraph during one run of its node."""

    def __init__(self, subgraph: Subgraph, call: Call, captured: Sequence[Any]) -> None:
        self._subgraph, self._call = subgraph, call
        self._captured = dict(zip(subgraph.captured, captured, strict=True))
        self._turns = 0
        self.inputs, self.outputs = subgraph.inputs, subgraph.outputs

    def check_turns(self, turns: int) -> None:
        self._subgraph.limits.check("iterations", turns, "the number of its turns")

    def check_tensor(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._subgraph.limits.check_tensor(shape, dtype)

    def __call__(self, *arguments: Any) -> list[Any]:
        parameters = self._subgraph.parameters
        if len(arguments) != len(parameters):
            raise ModelError(f"its body takes {len(parameters)} inputs, but is given {len(arguments)}")
        self._turns += 1
        self.check_turns(self._turns)
        feeds = self._captured | dict(zip(parameters, arguments, strict=True))
        if RANDOM_STATE in feeds:  # each turn counts as a run of its own
            seed, run = fetch(feeds[RANDOM_STATE]).tolist()
            turn = np.random.SeedSequence([run, self._turns]).generate_state(1)[0]
            feeds[RANDOM_STATE] = np.array([seed, turn], np.uint32)
        return self._call(self._subgraph.program, feeds)


def with_body(function: Callable[..., Any], subgraph: Subgraph, own_inputs: int) -> Callable[..., Any]:
    """The function of a `Control` whose op takes its attribute `body` as a `Body`."""
    return lambda call, *inputs: function(call, *inputs[:own_inputs], body=Body(subgraph, call, inputs[own_inputs:]))

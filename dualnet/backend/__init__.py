"""The protocol that a backend implements. Beside it lies what all backends need. It may use `ops` and `ir`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import ClassVar, NamedTuple, Self

import numpy as np

from dualnet.backend.relay import Relay
from dualnet.backend.strides import Arrangement
from dualnet.errors import BackendError, UnsupportedError
from dualnet.ir.graph import Graph, Node, Op
from dualnet.ir.sizes import Binding
from dualnet.ir.tensor import AnyArray, on_host
from dualnet.options import PRECISIONS, Options


@dataclass(frozen=True)
class Device:
    """Something that a backend can run on, or would if not for `problem`."""

    backend: str
    name: str
    type: str
    """One of "cpu", "gpu" and "accelerator", or "none" for an entry that only says why nothing was found."""
    driver: str = ""
    index: int = 0
    """Its number among the backend's devices, for the `device` option."""
    storages: tuple[str, ...] = ("buffer",)
    precisions: tuple[str, ...] = PRECISIONS
    problem: str | None = None
    broken: bool = False
    """The problem is a failure, such as a driver that crashed, and not a mere absence. `auto` warns of those."""

    def answers_to(self, wanted: object) -> bool:
        """Whether the `device` option allows it: None, this entry, its number, its type, or part of its name."""
        if isinstance(wanted, Device):
            return (wanted.backend, wanted.index, wanted.name) == (self.backend, self.index, self.name)
        if wanted in ("cpu", "gpu", "accelerator"):
            return wanted == self.type
        if isinstance(wanted, str):
            return int(wanted) == self.index if wanted.isdecimal() else wanted.lower() in self.name.lower()
        return wanted is None or (isinstance(wanted, Integral) and wanted == self.index)


class Refusal(UnsupportedError):
    """A backend has no kernel for a node. The message says why."""


class KernelFailure(BackendError):
    """Kernels that were offered did not build or launch. The planner then takes the next that each node is offered."""

    def __init__(self, message: str, steps: Iterable[tuple[Node, Kernel]] = ()) -> None:
        super().__init__(message)
        self.kernels = {(node.sources, kernel.name) for node, kernel in steps}


class Rounding(NamedTuple):
    """How much more a kernel's method rounds than plain sums do. The cross-check allows it that much."""

    factor: float = 1
    """How many times further from another kernel's its result may lie."""
    spread: float = 0
    """How many roundings of an image's largest sum may reach its other pixels. If any do, so may a NaN."""


PLAIN_ROUNDING, WINOGRAD_ROUNDING = Rounding(), Rounding(factor=3, spread=96)


@dataclass(eq=False, kw_only=True)
class Kernel:
    """One way to compute one node. Making it must be cheap: compiling and packing wait until it is chosen."""

    name: str
    """Spells out the variant, such as `conv_f32_6x16`. Tuning files and the `kernels` option use it."""
    rounding: Rounding = PLAIN_ROUNDING
    storage: str = "buffer"
    reads: Sequence[Arrangement | None] = ()
    """What it demands of each input. None, or no entry, takes a buffer with any strides."""
    writes: Sequence[Arrangement | None] = ()
    """The same for outputs. A kernel must not touch the gaps in an output: other tensors may live there."""
    scratch: Sequence[int] = ()
    """The byte size of each temporary buffer that it needs."""


class Observation(NamedTuple):
    """What one step read and wrote, in logical order but with any strides. Constants are left out as None."""

    inputs: list[np.ndarray | None]
    outputs: list[np.ndarray]


class Repetition(NamedTuple):
    """How an executable runs as a loop's body. Inputs and outputs go by their indices."""

    turns: int
    scanned: frozenset[int]
    """Inputs with a further first axis, of which each turn reads one item."""
    carried: Mapping[int, int]
    """The input that an output becomes in the next turn."""
    piled: frozenset[int]
    """Outputs that get a further first axis, with an item from each turn. Of the others, the last turn's counts."""
    condition: int | None
    """An output of one boolean, which ends the loop early if it is false."""


class Executable(ABC):
    """A graph, ready to run. It is immutable, and many threads may run it at once.

    Inputs are what `Backend.upload` returned, and are left unchanged. Outputs are dense, new, and the caller's,
    but for one that grows out of an input in its room.
    """

    steps: Sequence[tuple[Node, Kernel]]
    arena_bytes: int = 0

    def at(self, binding: Binding) -> Executable:
        """Where the graph has free sizes, the executable for one request's. This is on the path of each new shape."""
        return self

    def __copy__(self) -> Self:
        """For `at`, and several times faster than the default."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    @abstractmethod
    def run(self, inputs: Sequence[AnyArray]) -> list[AnyArray]:
        """Return when the device is done."""

    def repeat(self, inputs: Sequence[AnyArray], repetition: Repetition) -> tuple[list[AnyArray], int] | None:
        """The outputs and the number of turns taken, or None to have `run` called for each turn."""
        return None

    @abstractmethod
    def profile(self, inputs: Sequence[AnyArray]) -> list[float]:
        """Run once, and return each step's seconds."""

    @abstractmethod
    def observe(self, inputs: Sequence[AnyArray]) -> Iterator[Observation]:
        """Run the kernels of `run` one step at a time, even where `run` joins steps, as in the CPU's bands."""


class Backend(ABC):
    """One network's use of one device. Register a subclass under the entry point group `dualnet.backends`."""

    name: ClassVar[str]
    plans_for_ranges: ClassVar[bool] = False
    """Whether its graphs may have free sizes: see `ir.sizes`. If not, each new shape gets a plan of its own."""
    saves_launches: bool = False
    """Whether it wants the rewrites of `passes.launches`, and has kernels for the ops that they make."""
    device: Device

    def __init__(self, options: Options) -> None:
        """Open the device that `options.device` names, or the best one. Raises `BackendError` if there is none."""
        self.options = options

    @classmethod
    @abstractmethod
    def devices(cls) -> list[Device]:
        """Everything found, usable or not. Never raises."""

    @classmethod
    def gpus(cls) -> list[Device]:
        """The entries of `devices` that `auto` looks at: GPUs, the best first, and those that say why there is none."""
        return [device for device in cls.devices() if device.type in ("gpu", "none")]

    @abstractmethod
    def kernels(self, node: Node) -> Iterable[Kernel]:
        """Every kernel that can compute the node, best first. Raises `Refusal` if there is none.

        Views and `Concat` are never asked for, nor nodes with an empty tensor.
        """

    @abstractmethod
    def compile(self, graph: Graph, kernels: Mapping[Node, Kernel]) -> Executable:
        """`kernels` has the chosen kernel of each node that is not structural."""

    def implements(self, op: Op) -> bool:
        """False for an op that no kernel serves, which is then decomposed early enough for its parts to be fused."""
        return True

    def fuses(self, node: Node) -> bool:
        """Whether the node's kernels can apply an elementwise epilogue to its result."""
        return False

    def takes_prologue(self, node: Node, prologue: Node) -> bool:
        """If it `saves_launches`, whether the node should do the work of the one that makes its first input."""
        return False

    def takes_gate(self, node: Node) -> bool:
        """If it `saves_launches`, whether this `Gated` node should replace its two products."""
        return False

    def prepare(self, graph: Graph) -> None:  # noqa: B027
        """The backend's own rewrites, which follow the common passes when `optimize` is on."""

    def upload(self, memory: AnyArray) -> AnyArray:
        """The same values, dense and on this device. It may return its argument."""
        return np.asarray(on_host(memory), order="C")

    def with_room(self, memory: AnyArray, nbytes: int) -> AnyArray:
        """A copy on this device at the start of a `rooms.Room` of that size. Without rooms, `memory` itself."""
        return memory

    def relay(self) -> Relay | None:
        """A new one, if the device works while the host goes on."""
        return None

    def measure_peak(self) -> tuple[float, float] | None:
        """The most FLOP and bytes a second that the device reaches, for `profile` to compare steps with."""
        return None

    def close(self) -> None:  # noqa: B027
        """Free threads, contexts and weights."""

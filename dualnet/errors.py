"""The exceptions and warnings that dualnet raises."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class DualnetError(Exception):
    """Base of every error that dualnet raises. `node` is the model's name for the node at fault, if there is one."""

    node: str | None = None

    def blame(self, kind: str, node: str) -> None:
        """Put a node's name in front of the message, unless an inner one is there already."""
        if self.node is None:
            self.node = node
            self.args = (f"{kind} {node!r}: {self}",)


class ModelError(DualnetError, ValueError):
    """A model file or a topology is ill-formed."""


class UnsupportedError(DualnetError):
    """The request is well-formed, but dualnet or the device cannot serve it."""


class InputError(DualnetError, ValueError):
    """A fed tensor, an option or an argument is wrong."""


class LimitError(DualnetError):
    """A model asks for more than `Limits` allows."""


class BackendError(DualnetError):
    """A device or its driver is missing, or failed."""


class CrosscheckError(DualnetError):
    """A network's automatic cross-check failed. `report` says where and why."""

    report: Any = None


class DualnetWarning(UserWarning):
    """Something worth knowing happened, such as a fall back to the CPU."""


@contextmanager
def blaming(kind: str, node: str) -> Iterator[None]:
    """Name a node in any dualnet error that the block raises."""
    try:
        yield
    except DualnetError as error:
        error.blame(kind, node)
        raise


def require(holds: object, problem: str) -> None:
    """For what a model must get right."""
    if not holds:
        raise ModelError(problem)


def describe_shape(shape: tuple[int | str | None, ...]) -> str:
    between = " x " if any(isinstance(size, str) for size in shape) else "x"
    return between.join("?" if size is None else str(size) for size in shape) or "scalar"

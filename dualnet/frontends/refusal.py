"""Collects all that a model needs and dualnet lacks, so that one message can list it."""

from __future__ import annotations

from dualnet.errors import UnsupportedError
from dualnet.support.text import printable

_NODES_SHOWN = 8


class Missing:
    def __init__(self) -> None:
        self._nodes: dict[str, dict[str, None]] = {}

    def add(self, what: str, node: str) -> None:
        """`what` is a phrase such as "the op Foo"."""
        self._nodes.setdefault(what, {})[node] = None

    def refuse(self) -> None:
        """Raise `UnsupportedError` if anything was added."""
        lines = []
        for what, nodes in self._nodes.items():
            shown = ", ".join(map(repr, list(nodes)[:_NODES_SHOWN]))
            more = f" and {len(nodes) - _NODES_SHOWN} more" if len(nodes) > _NODES_SHOWN else ""
            lines.append(f"\n  {printable(what)}, in {shown}{more}")
        if lines:
            raise UnsupportedError("the model needs what dualnet does not support:" + "".join(lines))

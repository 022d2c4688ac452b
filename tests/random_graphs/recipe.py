"""A graph as plain data, which can be built, printed and edited."""

from dataclasses import dataclass, field, replace

import numpy as np

import dualnet as dn
from dualnet.conformance.case import with_junk


class Ref(str):
    """An argument that is a layer's id."""


@dataclass(frozen=True)
class Layer:
    id: str
    kind: str
    """A method of `Topology`."""
    arguments: dict = field(default_factory=dict)
    tensor: dn.Tensor | None = None
    """What an input is fed, or what a constant holds."""

    @property
    def ids(self):
        return (self.id, f"{self.id}_argmax") if self.arguments.get("mode") == "max_with_argmax" else (self.id,)

    @property
    def reads(self):
        flat = (x for value in self.arguments.values() for x in (value if isinstance(value, list) else [value]))
        return list(dict.fromkeys(x for x in flat if isinstance(x, Ref)))

    def redirected(self, old, new):
        def swap(x):
            return [swap(item) for item in x] if isinstance(x, list) else new if isinstance(x, Ref) and x == old else x

        return replace(self, arguments={name: swap(value) for name, value in self.arguments.items()})

    def add_to(self, topology):
        if self.kind == "input":
            topology.input(self.id, self.tensor.layout)
        elif self.kind == "data":
            topology.data(self.tensor, id=self.id)
        else:
            getattr(topology, self.kind)(**self.arguments, id=self.id)

    def __str__(self):
        if self.tensor:
            return f"{self.id} = {self.kind}({self.tensor.layout})"
        return f"{self.id} = {self.kind}({', '.join(f'{name}={x!r}' for name, x in self.arguments.items())})"


def source(id, kind, layout, values):
    return Layer(id, kind, tensor=with_junk(layout, np.asarray(values)))


@dataclass(frozen=True)
class Recipe:
    layers: tuple
    """Each after those that it reads."""
    outputs: tuple
    precision: str = "f32"

    def topology(self):
        topology = dn.Topology()
        for layer in reversed(self.layers) if len(self.layers) % 2 else self.layers:  # the order must not matter
            layer.add_to(topology)
        return topology

    @property
    def feeds(self):
        return {layer.id: layer.tensor for layer in self.layers if layer.kind == "input"}

    def trimmed(self):
        needed, kept = set(self.outputs), []
        for layer in reversed(self.layers):
            if not needed.isdisjoint(layer.ids):
                needed.update(layer.reads)
                kept.append(layer)
        return replace(self, layers=tuple(reversed(kept)))

    def __str__(self):
        return "\n".join([*map(str, self.layers), f"outputs={list(self.outputs)}, precision={self.precision!r}"])

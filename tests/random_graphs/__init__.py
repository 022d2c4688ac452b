"""Random graphs with known results, for any test: `random_graph(seed)` has `.topology()`, `.feeds` and `.outputs`."""

from random_graphs.forward import random_graph
from random_graphs.recipe import Recipe

__all__ = ["Recipe", "random_graph"]

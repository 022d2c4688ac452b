"""Graphs built in Python: `Topology` records primitives, and `to_program` lowers them to core ops."""

from dualnet.topology.linking import to_program
from dualnet.topology.topology import Topology

__all__ = ["Topology", "to_program"]

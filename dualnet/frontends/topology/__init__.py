"""Graphs built in Python: `Topology` records primitives, and `to_program` lowers them to core ops.

It may use `dualnet.ops`, `ir` and `frontends.ops`, but no other format.
"""

from dualnet.frontends.topology.linking import to_program
from dualnet.frontends.topology.topology import Topology

__all__ = ["Topology", "to_program"]

"""Neural-network inference on CPU kernels and OpenCL kernels that check each other.

The names in `__all__` are the public interface. Submodules are private unless the manual names them.
"""

from dualnet.discovery import devices
from dualnet.errors import DualnetError, DualnetWarning
from dualnet.layout import Layout
from dualnet.limits import Limits
from dualnet.network import Network, load
from dualnet.tensor import Tensor

__version__ = "0.1.0"
__all__ = [
    "DualnetError",
    "DualnetWarning",
    "Layout",
    "Limits",
    "Network",
    "Tensor",
    "devices",
    "load",
]

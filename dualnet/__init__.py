"""Neural-network inference on CPU kernels and OpenCL kernels that check each other.

The names in `__all__` are the public interface. Submodules are private unless the manual names them.
"""

from typing import TYPE_CHECKING, Any

from dualnet.backend.discovery import devices
from dualnet.errors import CrosscheckError, DualnetError, DualnetWarning
from dualnet.ir.layout import Layout
from dualnet.ir.tensor import Tensor
from dualnet.limits import Limits
from dualnet.network import Network, load
from dualnet.support.locks import import_late
from dualnet.support.pickling import unpickle
from dualnet.support.version import VERSION

if TYPE_CHECKING:
    from dualnet.check.report import Report
    from dualnet.check.request import crosscheck
    from dualnet.frontends.topology import Topology
    from dualnet.generation import Generator
    from dualnet.ops.custom import CustomOp
    from dualnet.session import InferenceSession, SessionOptions

__version__ = VERSION
__all__ = [
    "CrosscheckError",
    "CustomOp",
    "DualnetError",
    "DualnetWarning",
    "Generator",
    "InferenceSession",
    "Layout",
    "Limits",
    "Network",
    "Report",
    "SessionOptions",
    "Tensor",
    "Topology",
    "crosscheck",
    "devices",
    "load",
    "unpickle",
]

_IMPORTED_ON_USE = {  # a process that only runs a model file starts sooner without them
    "CustomOp": "ops.custom",
    "Generator": "generation",
    "InferenceSession": "session",
    "Report": "check.report",
    "SessionOptions": "session",
    "Topology": "frontends.topology",
    "crosscheck": "check.request",
}


def __getattr__(name: str) -> Any:
    if name == "session":  # so that `dualnet.session.install()` needs no import of its own
        return import_late("dualnet.session")
    if name not in _IMPORTED_ON_USE:
        raise AttributeError(f"module 'dualnet' has no attribute {name!r}")
    return getattr(import_late(f"dualnet.{_IMPORTED_ON_USE[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

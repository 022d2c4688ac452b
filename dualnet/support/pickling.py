"""Pickles name only public paths: a public class sets its `__module__`, and stores private records as dicts."""

import io
import pickle
from typing import Any

_MOVED = {  # the private paths that the first release's pickles name
    "dualnet.custom": "dualnet.ops.custom",
    "dualnet.explain": "dualnet.network.explain",
    **{f"dualnet.{name}": f"dualnet.ir.{name}" for name in ("constant", "layout", "program", "tensor")},
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        name = "Explanation" if (module, name) == ("dualnet.explain", "Plan") else name
        module = _MOVED.get(module, module)
        return super().find_class(module.replace("dualnet.topology.", "dualnet.frontends.topology."), name)


def unpickle(data: bytes) -> Any:
    """`pickle.loads` for what any release of dualnet wrote. Like it, this runs code: trust the data."""
    return _Unpickler(io.BytesIO(data)).load()

"""dualnet's asv suite. It uses the public interface only, so that today's suite runs on any commit."""

import importlib
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

for _library in ("numba", "pyopencl"):  # asv forks for each case, and what is imported here is imported once
    importlib.import_module(_library)

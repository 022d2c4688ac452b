"""The cases that any backend, ours or not, must pass. They may use `network` and `topology`, but no backend's code.

    python -m dualnet.conformance BACKEND

or, under pytest, one test for each of `CASES` that asserts `check(case, backend=...).problem is None`.
"""

from dualnet.conformance.case import Case
from dualnet.conformance.cases import CASES
from dualnet.conformance.running import Outcome, check

__all__ = ["CASES", "Case", "Outcome", "check"]

"""Sizes that differ from one request to the next, so that one plan serves a range of shapes.

A plan is built for one request, but its free sizes are `Size`s, which stand wherever an `int` would. Arithmetic makes
new ones. A comparison answers for that first request, and leaves a *guard*: the plan serves the requests for which
every guard gives the same answer. Anything else, such as `int()`, a hash or NumPy, *pins* the size to its value.
So code that knows nothing of this is right, and at worst serves one shape. To serve more:

- `same`, `exact_quotient`, `smallest` and `largest` leave no guard.
- `typical` gives a number for a choice that only affects speed.
- `deferred` has a function run for each request, with plain numbers.

Sizes are annotated as `int`, and all of these take plain numbers too.
"""

from dualnet.ir.sizes.choices import (
    deferred,
    exact_quotient,
    first_seen,
    holds_symbols,
    is_free,
    largest,
    pinned,
    same,
    smallest,
    typical,
    whole,
)
from dualnet.ir.sizes.evaluation import Binding, evaluator, range_test
from dualnet.ir.sizes.numbers import Formula, Size, Symbolic, identity
from dualnet.ir.sizes.scope import Scope

__all__ = [
    "Binding",
    "Formula",
    "Scope",
    "Size",
    "Symbolic",
    "deferred",
    "evaluator",
    "exact_quotient",
    "first_seen",
    "holds_symbols",
    "identity",
    "is_free",
    "largest",
    "pinned",
    "range_test",
    "same",
    "smallest",
    "typical",
    "whole",
]

"""The decoder inside a program of our own, which takes only the new tokens and the cache.

That cache is one matrix, with a row for each token and all layers side by side. So a longer cache starts with the very
bytes of a shorter one and can grow in place, and a step hands over one tensor instead of two for each layer.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np

from dualnet.errors import require
from dualnet.generation.roles import LOGITS, TOKENS, Roles, Slot
from dualnet.ir.expr import F32, I64
from dualnet.ir.graph import Value
from dualnet.ir.program import RANDOM_STATE, Lower, Port, Program, Statement, needed
from dualnet.ir.tensor import AnyArray
from dualnet.ops.builder import Builder
from dualnet.ops.movement import Transpose
from dualnet.ops.reduction import ArgReduce
from dualnet.options import Options

NEW, CACHE = "generator.tokens", "generator.cache"
_RESULTS = ("generator.likeliest", "generator.logits", "generator.longer_cache")


def step_program(decoder: Program, roles: Roles) -> Program:
    """It gives the likeliest next token, ready to be fed, the last position's logits, and the longer cache."""
    return _around(decoder, roles, _RESULTS, Lower(partial(_gather_results, roles)))


def measuring_program(decoder: Program, roles: Roles) -> Program:
    """It gives the shape of each present, for which it computes nothing."""

    def shapes(b: Builder, tokens: Value, cache: Value, logits: Value, *presents: Value) -> tuple[Value, ...]:
        return tuple(b.constant(present.shape, I64) for present in presents)

    return _around(decoder, roles, tuple(f"{slot.present}.shape" for slot in roles.slots), Lower(shapes))


def feeds_of(options: Options, program: Program, tokens: list[int] | AnyArray, rows: AnyArray) -> dict[str, AnyArray]:
    random = {RANDOM_STATE: options.random_state(rows.shape[0])} if program.random else {}
    return {NEW: np.array([tokens], I64) if isinstance(tokens, list) else tokens, CACHE: rows, **random}


def _around(decoder: Program, roles: Roles, results: tuple[str, ...], conclude: Lower) -> Program:
    fed = (TOKENS, *roles.derived, *(slot.past for slot in roles.slots), *roles.others)
    first = Statement("generator.inputs", "Generator", (NEW, CACHE), fed, Lower(partial(_spread_inputs, roles)))
    behind = dict(zip(decoder.outputs, decoder.results, strict=True))
    read = (NEW, CACHE, behind[LOGITS], *(behind[slot.present] for slot in roles.slots))
    last = Statement("generator.outputs", "Generator", read, results, conclude)
    statements = needed([first, *decoder.statements, last], results)[0]
    inputs = {NEW: Port(NEW, I64, (1, "new")), CACHE: Port(CACHE, roles.dtype, ("held", roles.features))}
    outputs = {name: Port(name, None, None) for name in results}
    return replace(decoder, statements=statements, results=results, inputs=inputs, outputs=outputs)


def _rows_first(slot: Slot) -> Transpose:
    return Transpose((slot.axis, *(axis for axis in range(len(slot.row) + 1) if axis != slot.axis)))


def _spread_inputs(roles: Roles, b: Builder, tokens: Value, cache: Value) -> tuple[Value | None, ...]:
    held, new, b.caches_grow = cache.shape[0], tokens.shape[1], True
    starts = accumulate((slot.features for slot in roles.slots), initial=0)
    pasts = [
        b.transpose(b.reshape(b.narrow(cache, 1, start, slot.features), (held, *slot.row)), _rows_first(slot).inverse)
        for slot, start in zip(roles.slots, starts, strict=False)
    ]
    derived = [roles.derive(b, name, held, new) for name in roles.derived]
    return b.cast(tokens, roles.inputs[TOKENS].dtype or I64), *derived, *pasts, *[None] * len(roles.others)


def _gather_results(
    roles: Roles, b: Builder, tokens: Value, cache: Value, logits: Value, *presents: Value
) -> tuple[Value, ...]:
    total, columns = cache.shape[0] + tokens.shape[1], []
    for slot, present in zip(roles.slots, presents, strict=True):
        fits = (present.shape, present.dtype) == (slot.shape(total), roles.dtype)
        require(fits, f"the cache {slot.present!r} is {present}, and so does not hold a row for each of {total} tokens")
        columns.append(b.reshape(b.transpose(present, _rows_first(slot).order), (total, slot.features)))
    require(logits.rank in (2, 3) and logits.shape[0] == 1, f"the logits {logits} are not those of one sequence")
    last = b.narrow(logits, 1, logits.shape[1] - 1, 1) if logits.rank == 3 else logits
    last = b.reshape(b.cast(last, F32), (logits.shape[-1],))
    return b.reshape(b.add(ArgReduce(0, "max"), last), (1, 1)), last, b.concat(columns, 1)

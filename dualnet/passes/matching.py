"""Patterns that are written as the formulas that they match, such as `x - reduced("mean", x)`.

A pattern that occurs twice in a formula must match the same thing twice, and a match maps each pattern to that thing.
`a | b` prefers `a`, so `f(x) | x` makes `f` optional. The operands of a commutative op match in either order.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partialmethod
from typing import Any

from dualnet.ir.graph import Node, Op, Value
from dualnet.ops.matmul import MatMul
from dualnet.passes.rewrite import COMMUTATIVE, Rewriter, Rule, number, operands

Match = dict["Pattern", Any]


@dataclass(frozen=True, eq=False)
class Pattern:
    """`Pattern()` is a variable, which matches any value, or any attribute of an op."""

    extend: Callable[[Any, Match], list[Match]] = lambda thing, found: [found]
    objection: Callable[[Rewriter, Match], str | None] = lambda b, found: None
    takes_apart: bool = False

    def matches(self, thing: Any, found: Match) -> list[Match]:
        """Each way to extend `found` so that this pattern stands for `thing`, the preferred first."""
        if self in found:
            return [found] if found[self] == thing else []
        return [{**way, self: thing} for way in self.extend(thing, found)]

    def where(self, test: Callable[[Any, Match], bool]) -> Pattern:
        """A condition that is part of the formula. `test` sees the matched thing, and the patterns inside this one."""
        return Pattern(lambda thing, found: [way for way in self.matches(thing, found) if test(thing, way)])

    def provided(self, test: Callable[[Match], bool], otherwise: str) -> Pattern:
        """A condition that only the fused op sets, on the whole match. If it fails, `explain` says `otherwise`."""
        return Pattern(self.matches, lambda b, found: None if test(found) else otherwise)

    def unshared(self, what: str, reads: int = 1) -> Pattern:
        """Provided that only the formula reads the value, which fusing does away with. `what` names it, as a plural."""

        def objection(b: Rewriter, found: Match) -> str | None:
            if b.uses[found[self]] <= reads:
                return None
            inside = [value for pattern, value in found.items() if pattern.takes_apart]
            other = next((node for node in b.readers(found[self]) if node.output not in inside), None)
            return f"the {what} are also " + (f"read by {other.name!r}" if other else "an output")

        return Pattern(self.matches, objection)

    def __or__(self, other: Pattern) -> Pattern:
        return Pattern(lambda thing, found: self.matches(thing, found) + other.matches(thing, found))

    def __matmul__(self, other: Pattern) -> Pattern:
        return made_by(MatMul, self, other)

    def _binary(self, name: str, other: Pattern | float) -> Pattern:
        return scalar(name, self, other)

    __add__, __sub__ = partialmethod(_binary, "add"), partialmethod(_binary, "sub")
    __mul__, __truediv__ = partialmethod(_binary, "mul"), partialmethod(_binary, "div")


def parts(split: Callable[[Value], tuple[Any, ...] | None], *wanted: Pattern | float | str) -> Pattern:
    """A value that `split` takes apart into things that match `wanted`. A literal matches its equal."""
    patterns = [part if isinstance(part, Pattern) else _literal(part) for part in wanted]

    def extend(value: Value, found: Match) -> list[Match]:
        if (pieces := split(value)) is None or len(pieces) != len(patterns):
            return []
        ways = [found]
        for pattern, piece in zip(patterns, pieces, strict=True):
            ways = [longer for way in ways for longer in pattern.matches(piece, way)]
        return ways

    return Pattern(extend, takes_apart=True)


def _literal(wanted: float | str) -> Pattern:
    return Pattern().where(lambda thing, _: (number(thing) if isinstance(thing, Value) else thing) == wanted)


def scalar(name: str, *inputs: Pattern | float) -> Pattern:
    """The result of one scalar op."""
    forwards, backwards = (parts(lambda value: operands(value, name), *order) for order in (inputs, inputs[::-1]))
    return forwards | backwards if name in COMMUTATIVE else forwards


def made_by(kind: type[Op], *inputs: Pattern, **attributes: Pattern | float | str) -> Pattern:
    """The result of a core op."""

    def split(value: Value) -> tuple[Any, ...] | None:
        if value.node and isinstance(value.node.op, kind):
            return *value.node.inputs, *(getattr(value.node.op, name) for name in attributes)
        return None

    return parts(split, *inputs, *attributes.values())


def fusion(what: str, formula: Pattern, build: Callable[[Rewriter, Match], Value], core: Pattern | None = None) -> Rule:
    """The rule that replaces a formula by what `build` makes. If only a proviso stands in the way, it leaves a remark,
    which names the node that matched `core`, or else the last one."""

    def rule(b: Rewriter, node: Node) -> Value | None:
        misses = []
        for found in formula.matches(node.output, {}):
            objections = [text for part in found if (text := part.objection(b, found))]
            if not objections:
                return build(b, found)
            misses.append((objections, found[core or formula].node))
        if misses:
            objections, subject = min(misses, key=lambda miss: len(miss[0]))
            b.remark(subject, f"is not fused as {what}: {objections[0]}")
        return None

    return rule

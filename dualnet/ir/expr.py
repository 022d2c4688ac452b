"""Elementwise expressions: straight-line programs over scalar ops, which NumPy evaluates and backends render.

float16 is a storage type only. It is read as float32, and inside an expression only `round_half` rounds to it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from dualnet.errors import ModelError
from dualnet.support.locks import cached_property

BOOL, F16, F32, F64, I32, I64 = map(np.dtype, ("bool", "float16", "float32", "float64", "int32", "int64"))


def compute_dtype(dtype: np.dtype) -> np.dtype:
    return F32 if dtype == F16 else dtype


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _shift(function: np.ufunc) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    return lambda a, count: function(a, count & (a.dtype.itemsize * 8 - 1))


def convert(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The `cast` op. Floats become integers by truncating and saturating, with NaN as 0; integers wrap."""
    with np.errstate(all="ignore"):
        if array.dtype.kind != "f" or dtype.kind not in "iu":
            return array.astype(dtype, copy=False)
        bounds, wide = np.iinfo(dtype), array.astype(F64)
        inside = np.where((wide > bounds.min) & (wide < bounds.max), wide, 0).astype(dtype)
    return np.where(wide <= bounds.min, dtype.type(bounds.min), np.where(wide >= bounds.max, bounds.max, inside))


class ScalarOp(NamedTuple):
    numpy: Callable[..., Any]
    kinds: str
    """The numpy kinds of the arguments, which all have one type."""
    gives_bool: bool = False


_FLOAT_FUNCTIONS = (
    "sqrt exp expm1 log log1p log2 floor ceil sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
)
_COMPARISONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
SCALAR_OPS: dict[str, ScalarOp] = {
    "add": ScalarOp(np.add, "fiu"),
    "sub": ScalarOp(np.subtract, "fiu"),
    "mul": ScalarOp(np.multiply, "fiu"),
    "div": ScalarOp(_divide, "fiu"),  # integers truncate; by zero they give 0
    "mod": ScalarOp(np.fmod, "fiu"),  # the sign of the dividend; integers give 0 for a zero divisor
    "pow": ScalarOp(np.power, "f"),
    "atan2": ScalarOp(np.arctan2, "f"),
    "min": ScalarOp(np.minimum, "fiu"),  # both keep a NaN on either side
    "max": ScalarOp(np.maximum, "fiu"),
    "neg": ScalarOp(np.negative, "fiu"),
    "abs": ScalarOp(np.abs, "fiu"),
    "sign": ScalarOp(np.sign, "fiu"),
    "rint": ScalarOp(np.rint, "f"),  # halves go to the even neighbour
    "round_half": ScalarOp(lambda x: x.astype(F16).astype(x.dtype), "f"),
    "erf": ScalarOp(lambda x: np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype), "f"),
    "logistic": ScalarOp(lambda x: 1 / (1 + np.exp(-x)), "f"),
    **{name: ScalarOp(getattr(np, name), "f") for name in _FLOAT_FUNCTIONS.split()},
    **{name: ScalarOp(function, "fiub", gives_bool=True) for name, function in _COMPARISONS.items()},
    "and": ScalarOp(np.bitwise_and, "iub"),
    "or": ScalarOp(np.bitwise_or, "iub"),
    "xor": ScalarOp(np.bitwise_xor, "iub"),
    "not": ScalarOp(np.invert, "iub"),
    "shl": ScalarOp(_shift(np.left_shift), "iu"),  # counts are taken modulo the width
    "shr": ScalarOp(_shift(np.right_shift), "iu"),
}
"""Every op beside `operand`, `literal`, `cast` and `where`."""


class Instruction(NamedTuple):
    op: str
    dtype: np.dtype
    args: tuple[int, ...] = ()
    """Positions of earlier instructions."""
    value: float | int = 0
    """An operand's index, or a literal's value."""


@dataclass(frozen=True)
class Expr:
    """The last instruction is the result."""

    holds_sizes = False
    instructions: tuple[Instruction, ...]

    @property
    def dtype(self) -> np.dtype:
        return self.instructions[-1].dtype

    @cached_property
    def ops(self) -> tuple[str, ...]:
        return tuple(step.op for step in self.instructions if step.args)

    @cached_property
    def single_op(self) -> str | None:
        """The op's name, if the expression is one op on its operands in their order."""
        *leaves, last = self.instructions
        in_order = all(leaf.op == "operand" and leaf.value == index for index, leaf in enumerate(leaves))
        return last.op if leaves and in_order and last.args == tuple(range(len(leaves))) else None

    @cached_property
    def literals(self) -> tuple[Instruction, ...]:
        return tuple(step for step in self.instructions if step.op == "literal")

    @cached_property
    def structure(self) -> Expr:
        """The expression with each literal's value replaced by its index in `literals`, for compiled code to share."""
        indices = iter(range(len(self.literals)))
        return Expr(tuple(s._replace(value=next(indices)) if s.op == "literal" else s for s in self.instructions))

    def evaluate(self, operands: Sequence[np.ndarray], wide: bool = False) -> np.ndarray:
        """With `wide`, float32 arithmetic is done in float64."""
        results: list[np.ndarray] = []
        with np.errstate(all="ignore"):
            for op, dtype, args, value in self.instructions:
                dtype = F64 if wide and dtype == F32 else dtype
                arguments = [results[index] for index in args]
                if op == "operand":
                    result = operands[int(value)]
                elif op == "literal":
                    result = np.array(value, dtype)
                elif op == "cast":
                    result = convert(arguments[0], dtype)
                elif op == "where":
                    result = np.where(arguments[0], arguments[1], arguments[2])
                else:
                    result = SCALAR_OPS[op].numpy(*arguments)
                results.append(np.asarray(result, dtype))
        return results[-1]


class Tape:
    """Records the instructions of an expression while Python code computes with its terms."""

    def __init__(self) -> None:
        self._instructions: list[Instruction] = []

    def record(self, instruction: Instruction) -> Term:
        self._instructions.append(instruction)
        return Term(self, len(self._instructions) - 1, instruction.dtype)

    def operand(self, index: int, dtype: np.dtype) -> Term:
        return self.record(Instruction("operand", compute_dtype(dtype), (), index))

    def literal(self, value: Any, dtype: np.dtype) -> Term:
        dtype = compute_dtype(dtype)
        with np.errstate(over="ignore"):
            return self.record(Instruction("literal", dtype, (), convert(np.asarray(value), dtype).item()))

    def inline(self, expr: Expr, operands: Sequence[Term]) -> Term:
        terms: list[Term] = []
        for op, dtype, args, value in expr.instructions:
            if op == "operand":
                terms.append(operands[int(value)])
            else:
                terms.append(self.record(Instruction(op, dtype, tuple(terms[i].position for i in args), value)))
        return terms[-1]

    def finish(self, result: Term) -> Expr:
        """The expression that computes `result`, without dead instructions."""
        live = {result.position}
        for position in range(result.position, -1, -1):
            if position in live:
                live.update(self._instructions[position].args)
        moved = {old: new for new, old in enumerate(sorted(live))}
        kept = (self._instructions[old] for old in moved)
        steps = tuple([(op, dtype, tuple([moved[i] for i in args]), value) for op, dtype, args, value in kept])
        return _shared(steps, repr([value for op, _, _, value in steps if op == "literal"]))


@lru_cache(maxsize=4096)
def _shared(steps: tuple[tuple[Any, ...], ...], literals: str) -> Expr:
    """Layers and plans repeat a few expressions. `literals` tells -0.0 from 0.0, which compare equal."""
    return Expr(tuple(Instruction(*step) for step in steps))


def _operator(op: str, swapped: bool = False) -> Callable[[Term, Term | float], Term]:
    return lambda a, b: call(op, b, a) if swapped else call(op, a, b)


@dataclass(eq=False, slots=True)
class Term:
    """A value inside an expression. A Python number beside it takes its type."""

    tape: Tape
    position: int
    dtype: np.dtype

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")

    def __neg__(self) -> Term:
        return call("neg", self)

    def __invert__(self) -> Term:
        return call("not", self)

    def cast(self, dtype: Any) -> Term:
        dtype = np.dtype(dtype)
        if dtype == F16:
            return call("round_half", self.cast(F32))
        return self if dtype == self.dtype else self.tape.record(Instruction("cast", dtype, (self.position,)))


def call(op: str, *args: Term | float) -> Term:
    """Apply one of `SCALAR_OPS`, or `where(condition, a, b)`."""
    tape = next(arg.tape for arg in args if isinstance(arg, Term))
    condition, values = (args[:1], args[1:]) if op == "where" else ((), args)
    dtype = next((value.dtype for value in values if isinstance(value, Term)), F32)
    terms = [arg if isinstance(arg, Term) else tape.literal(arg, dtype) for arg in (*condition, *values)]
    if any(term.dtype != dtype for term in terms[len(condition) :]):
        raise ModelError(f"{op} needs operands of one type, but got {' and '.join(str(t.dtype) for t in terms)}")
    if op == "where":
        if terms[0].dtype != BOOL:
            raise ModelError(f"a condition must be bool, not {terms[0].dtype}")
    elif dtype.kind not in SCALAR_OPS[op].kinds:
        raise ModelError(f"{op} does not take {dtype} values")
    elif SCALAR_OPS[op].gives_bool:
        dtype = BOOL
    return tape.record(Instruction(op, dtype, tuple(term.position for term in terms)))


def where(condition: Term, a: Term | float, b: Term | float) -> Term:
    return call("where", condition, a, b)


def trace(function: Callable[..., Term], dtypes: Sequence[np.dtype]) -> Expr:
    """The expression that `function` computes from operands of these types."""
    tape = Tape()
    return tape.finish(function(*(tape.operand(index, dtype) for index, dtype in enumerate(dtypes))))

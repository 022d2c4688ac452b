"""Renders an elementwise expression as an OpenCL C function. Literals are arguments, so their values share code."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from dualnet.ir.expr import BOOL, F32, Expr, Instruction, compute_dtype
from dualnet.ops.quantization import rounded_byte

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_FLOATS = {2: "half", 4: "float", 8: "double"}

_ANY_TYPE = {
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "where": "{0} ? {1} : {2}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
}
_ON_FLOATS = _ANY_TYPE | {  # the other ops have OpenCL's own names
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "mod": "fmod({0}, {1})",
    "min": "least_{type}({0}, {1})",
    "max": "greatest_{type}({0}, {1})",
    "neg": "-{0}",
    "abs": "fabs({0})",
    "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0} == 0 ? 0 : {0}",
    "round_half": "round_half_{type}({0})",
    "logistic": "1 / (1 + exp(-{0}))",
}
_ON_UNSIGNED = _ANY_TYPE | {  # sums are taken unsigned, where they wrap; signed overflow is undefined
    "add": "({wide}){0} + ({wide}){1}",
    "sub": "({wide}){0} - ({wide}){1}",
    "mul": "({wide}){0} * ({wide}){1}",
    "div": "{1} == 0 ? 0 : {0} / {1}",
    "mod": "{1} == 0 ? 0 : {0} % {1}",
    "min": "min({0}, {1})",
    "max": "max({0}, {1})",
    "neg": "-({wide}){0}",
    "abs": "abs({0})",
    "sign": "({0} > 0) - ({0} < 0)",
    "not": "~{0}",
    "shl": "({wide}){0} << ({1} & {top_bit})",
    "shr": "{0} >> ({1} & {top_bit})",
}
_ON_SIGNED = _ON_UNSIGNED | {  # the lowest number over -1 traps on a CPU
    "div": "{1} == 0 ? 0 : {1} == -1 ? ({type})-({wide}){0} : {0} / {1}",
    "mod": "{1} == 0 || {1} == -1 ? 0 : {0} % {1}",
}
_QUICK = {
    "div": "{0} * quick_reciprocal({1})",
    "erf": "quick_erf({0})",
    "logistic": "quick_reciprocal(1 + quick_exp2({0} * -M_LOG2E_F))",
}
"""For NVIDIA, with errors far below a half's rounding. Beside a tensor-core product, exact ones are not free."""
_SMOOTH = {"add", "sub", "mul", "min", "max", "neg", "abs", "exp", "tanh", *_QUICK}
_TEMPLATES = {"f": _ON_FLOATS, "u": _ON_UNSIGNED, "i": _ON_SIGNED, "b": _ANY_TYPE | {"not": "!{0}"}}


@lru_cache
def stored_type(dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return _FLOATS[dtype.itemsize]
    return ("" if dtype.kind == "i" else "u") + _INTEGERS[dtype.itemsize]


def c_type(dtype: np.dtype, lanes: int = 1) -> str:
    """The type in which kernels hold values of `dtype`."""
    return stored_type(compute_dtype(dtype)) + (str(lanes) if lanes > 1 else "")


def extreme(dtype: np.dtype, highest: bool) -> str:
    """The C constant that no value of the type exceeds, or falls below."""
    if dtype.kind == "f":
        return "INFINITY" if highest else "(-INFINITY)"
    if dtype.kind == "i" or (highest and dtype.kind == "u"):
        return f"{c_type(dtype).upper().replace('SHORT', 'SHRT')}_{'MAX' if highest else 'MIN'}"
    return str(int(highest))


def literal_words(expr: Expr) -> list[int]:
    """The bits of the literals, for the fields `literal0`, `literal1` and so on. A 64-bit one takes two."""
    content = b"".join(np.array(step.value, step.dtype).tobytes().ljust(4, b"\0") for step in expr.literals)
    return np.frombuffer(content, np.uint32).tolist()


@lru_cache(maxsize=4096)
def render(structure: Expr, operand_types: tuple[np.dtype, ...], may_be_quick: bool, prefix: str = "") -> str:
    """The function `expression(n, x0, x1, ...)`, for an `Expr.structure`. `prefix` goes before its name and literals.

    `may_be_quick` says that the result is stored as a half on NVIDIA. Nothing is quick before a jump, such as a floor.
    """
    quick = may_be_quick and _SMOOTH.issuperset(structure.ops) and structure.dtype == F32
    has_codes = any(step.dtype.kind in "iu" for step in structure.instructions)
    lines, word = [], 0
    for position, step in enumerate(structure.instructions):
        kind = c_type(step.dtype)
        if step.op == "operand":
            text = f"x{int(step.value)}"
        elif step.op == "literal":
            wide = step.dtype.itemsize == 8
            low, high = f"n.{prefix}literal{word}", f"n.{prefix}literal{word + 1}"
            bits = f"upsample({high}, {low})" if wide else low
            text = f"as_{kind}({bits})" if step.dtype.kind == "f" else bits
            word += 1 + wide
        elif found := rounded_byte(structure, position):
            text = "nearest_byte(t{}, t{})".format(*found)
        elif step.op == "mul" and step.dtype.kind == "f" and (has_codes or step.args[0] == step.args[1]):
            # Merged into a difference, a square would make a constant's variance negative.
            text = "rounded_product_{}(t{}, t{})".format(kind, *step.args)
        elif quick and step.op in _QUICK:
            text = _QUICK[step.op].format(*(f"t{index}" for index in step.args))
        else:
            text = _operation(step, structure.instructions[step.args[-1]].dtype)
        lines.append(f"    {kind} t{position} = ({kind})({text});\n")
    parameters = "".join(f", {c_type(dtype)} x{index}" for index, dtype in enumerate(operand_types))
    head = f"INLINE {c_type(structure.dtype)} {prefix}expression(Sizes n{parameters})"
    return f"{head} {{\n{''.join(lines)}    return t{len(lines) - 1};\n}}\n"


def _operation(step: Instruction, argument_type: np.dtype) -> str:
    arguments = [f"t{index}" for index in step.args]
    if step.op == "cast":
        (x,) = arguments
        if step.dtype == BOOL:
            return f"{x} != 0"
        if argument_type == BOOL and step.dtype.kind == "f":  # a plain conversion can give 255 under Oclgrind 21.10
            return f"{x} ? 1.0f : 0.0f"
        saturates = argument_type.kind == "f" and step.dtype.kind != "f"
        return f"isnan({x}) ? 0 : convert_{c_type(step.dtype)}_sat({x})" if saturates else x
    template = _TEMPLATES[argument_type.kind].get(step.op) or f"{step.op}({', '.join(arguments)})"
    bits = 8 * argument_type.itemsize
    return template.format(
        *arguments, type=c_type(argument_type), wide="ulong" if bits == 64 else "uint", top_bit=bits - 1
    )

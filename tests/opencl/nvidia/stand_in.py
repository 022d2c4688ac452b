"""Runs the kernels for NVIDIA on PoCL: each instruction of their inline PTX becomes a call into `instructions.cl`.

The kernels' own text is what runs, down to the order of an instruction's operands. A whole group meets at each warp
instruction, so a missing barrier may go unseen, and `wgmma` ends at once, so its waits are not tested.
"""

import re
from functools import cache
from pathlib import Path

from dualnet_opencl.codegen.launch import Launch
from dualnet_opencl.device import hopper
from opencl.cases import as_a_gpu
from opencl.nvidia import clang

_STRING = r'"(?:[^"\\]|\\.)*"'
_ASM = re.compile(rf'\basm\b(?: volatile)?\s*\(((?:\s*{_STRING})+)((?:{_STRING}|[^";])*)\)\s*;')
_FUNCTION = re.compile(r"always_inline\)\)[^(){};]*?(\w+)\s*\(")
_KERNEL = re.compile(r"\bkernel __attribute__[^{]*\{")
_DECLARED_MEMORY = re.compile(r"\.shared \.align (\d+) \.b8 (\w+)\[(\d+)\]")
# A warp that skips matrix instructions would miss the barriers in them. It stores nothing either way.
_IDLE_WARP = "if (!busy) continue;"


def install(monkeypatch):
    """Make the OpenCL device pass for a Hopper card."""
    as_a_gpu(monkeypatch, ptx=90, warpgroups=True)
    source = Launch.source

    def acted(launch):
        return (translate("".join(source(launch))),)

    monkeypatch.setattr(Launch, "source", acted)


@cache
def translate(source):
    text = clang.run(source, "-x", "c", "-E", "-P", "-undef", "-Dcl_khr_fp64").replace(_IDLE_WARP, "")
    text = re.sub(r"#pragma unroll.*", _rolled, text)
    functions = "|".join(set(_FUNCTION.findall(text)))
    text = re.sub(rf"\b({functions})\s*\((?:\s*void\s*(?=\)))?", r"\1(machine, ", text)
    text = re.sub(rf"({_FUNCTION.pattern})machine", r"\1Machine *machine", text).replace("machine, )", "machine)")
    text = _ASM.sub(_statement, text)
    group = re.search(r"#define GROUP \d+\n", source)[0]
    instructions = Path(__file__).with_name("instructions.cl").read_text()
    return group + instructions + _KERNEL.sub(r"\g<0> START_MACHINE", text)


def _rolled(pragma):
    """Each copy of a barrier costs compile time. But PoCL miscompiles a loop that only some work-items break out of."""
    loop, depth = pragma.string[pragma.end() :], 0
    for sign in re.finditer(r"[(){};]", loop):
        depth += (sign[0] in "({") - (sign[0] in ")}")
        if not depth and sign[0] != ")":
            break
    return pragma[0] if "break;" in loop[: sign.end()] else "#pragma unroll 1"


def _statement(asm):
    """Operands become 64-bit variables, which hold a float as its bits."""
    template = "".join(piece[1:-1] for piece in re.findall(_STRING, asm[1])).replace("\\n", " ")
    operands = re.findall(r'"([=+]?)([rflnh])"\s*\((.*?)\)\s*(?=,\s*"|:\s*[":]|$)', asm[2].strip(), re.DOTALL)
    declared, before, after = "", "", ""
    for index, (mode, kind, value) in enumerate(operands):
        bits = {"f": f"as_uint((float)({value}))", "l": f"(ulong)({value})"}.get(kind, f"(uint)({value})")
        before += f"ulong _{index} = {0 if mode == '=' else bits}; "
        after += f"{value} = {f'as_float((uint)_{index})' if kind == 'f' else f'_{index}'}; " if mode else ""
    for line in filter(None, (line.strip() for line in template.replace(hopper.MARK, "").split(";"))):
        if memory := _DECLARED_MEMORY.fullmatch(line):
            declared = "DECLARE_MEMORY({1}, {2}, {0}) ".format(*memory.groups())
        elif line != "}":
            before += _instruction(line.removeprefix("{"))
    return f"{declared}{{ {before}{after}}}"


def _instruction(line):
    """`a.b x, y` calls `a_b(machine, operands, 2)`, which leaves its results in the first operands."""
    opcode, _, rest = line.replace("%", "_").partition(" ")
    if opcode.startswith("@"):
        return f"if ({opcode[1:]}) {_instruction(rest)}"
    if opcode == ".reg":
        return f"ulong {rest.partition(' ')[2]}; "
    operands = re.findall(r"-?\w+", rest)
    results = re.findall(r"\w+", re.match(r"\{.*?\}|[a-z_]\w*|", rest)[0])
    name = re.sub(r"\W+", "_", re.sub(r"m64n\d+", "m64", opcode))
    call = f"ulong o[] = {{{', '.join(operands) or 0}}}; {name}(machine, o, {len(operands)}); "
    return f"{{ {call}{''.join(f'{result} = o[{index}]; ' for index, result in enumerate(results))}}} "

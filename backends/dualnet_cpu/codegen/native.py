"""Outer loops and routines: compiled once, kept as object code in the disk cache, and loaded without numba."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable
from functools import cache, partial
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from dualnet.ir.sizes import pinned
from dualnet.support import cache as disk
from dualnet.support.locks import aside, fork_proof_lock, importing
from dualnet_cpu.codegen.emitter import Emitter
from dualnet_cpu.host.target import Target, host_target

_PACKAGE = Path(__file__).parents[1]
_compiling = fork_proof_lock()


class Native:
    """A function that has machine code for each tuple of compile-time parameters."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.addresses: dict[Hashable, int] = {}

    def source(self, target: Target, name: str, parameters: tuple[Any, ...]) -> str:
        raise NotImplementedError

    def address(self, *parameters: Hashable) -> int:
        """Each parameter needs a `repr` that tells it from every other."""
        if parameters not in self.addresses:
            next(aside([partial(self._load_once, pinned(parameters))]))  # Ctrl-C would leave llvmlite's lock closed
        return self.addresses[parameters]

    def optimised(self, target: Target, name: str, parameters: tuple[Any, ...]) -> llvm.ModuleRef:
        generator = target.code_generator()
        module = llvm.parse_assembly(self.source(target, name, parameters), llvm.create_context())
        module.triple, module.data_layout = target.triple, str(generator.target_data)
        for symbol in (*module.functions, *module.global_variables):
            if symbol.name != name and not symbol.is_declaration:
                symbol.linkage = "internal"
        module.verify()
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
        passes = llvm.create_pass_builder(generator, tuning)
        passes.getModulePassManager().run(module, passes)
        return module

    def assembly(self, *parameters: Hashable, target: Target | None = None) -> str:
        """The code as text, for a kernel's author to read."""
        target = target or host_target()
        return target.code_generator().emit_assembly(self.optimised(target, self.function.__name__, parameters))

    def _load_once(self, parameters: tuple[Any, ...]) -> None:
        with _compiling:
            self.addresses[parameters] = self.addresses.get(parameters) or self._load(parameters)

    def _load(self, parameters: tuple[Any, ...]) -> int:
        target, function = host_target(), self.function
        source = Path(function.__code__.co_filename)
        own = _file_digest(source) if source.parent == _PACKAGE / "kernels" else _folder_digest(source.parent)
        sources = own, [_folder_digest(_PACKAGE / folder) for folder in ("host", "codegen", "kernels/common")]
        key = disk.digest(sources, llvmlite.__version__, target, function.__module__, function.__qualname__, parameters)
        name = f"{function.__name__}_{key[:20]}"
        code = disk.load("cpu", key)
        if code is None:
            code = target.code_generator().emit_object(self.optimised(target, name, parameters))
            disk.store("cpu", key, code)
        engine = _engine()
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        return engine.get_function_address(name)


class routine(Native):
    """Marks `function(emitter, *parameters)`, which emits an inner loop with explicit vectors."""

    def source(self, target: Target, name: str, parameters: tuple[Any, ...]) -> str:
        emitter = Emitter(target, name)
        self.function(emitter, *parameters)
        return emitter.finish()


class outer_loop(Native):
    """Marks a function of int64s or named tuples for numba. It may use `primitives`, but no arrays or exceptions."""

    def source(self, target: Target, name: str, parameters: tuple[Any, ...]) -> str:
        with importing:
            from dualnet_cpu.codegen.numba_bridge import translate

        return translate(self.function, name)


@cache
def _engine() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly("", llvm.create_context()), host_target().code_generator())


@cache
def _file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@cache
def _folder_digest(folder: Path) -> str:
    return disk.digest([_file_digest(path) for path in sorted(folder.glob("*.py"))])

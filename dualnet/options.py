"""The options of a network."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from dualnet.errors import InputError
from dualnet.limits import Limits

PRECISIONS = ("f32", "f32_f16", "f16")
STORAGES = ("buffer", "image_buffer", "texture_2d", "texture_3d", "texture_array")
_CHOICES = {
    "precision": PRECISIONS,
    "storage": STORAGES,
    "crosscheck": ("first", "always", "off"),
    "tuning": ("off", "use_cache", "tune_and_cache"),
}
_MAX_THREADS = 1024


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `Network` and `load`, which the manual's reference describes."""

    backend: str = "auto"
    device: Any = None
    threads: int | None = None
    precision: str = "f32"
    storage: str = "buffer"
    outputs: Sequence[str] | None = None
    signature: str | None = None
    sizes: Mapping[str, int] = field(default_factory=dict)
    initializers: Mapping[str, np.ndarray] = field(default_factory=dict)
    optimize: bool = True
    crosscheck: str = "first"
    strict: bool = False
    keep_f32: Sequence[str] = ()
    debug: bool = False
    dump_dir: str | os.PathLike[str] | None = None
    tuning: str = "off"
    tuning_file: str | os.PathLike[str] | None = None
    tuning_seconds: float = 120
    kernels: Mapping[str, str] = field(default_factory=dict)
    custom_ops: Sequence[Any] = ()
    seed: int = 0
    limits: Limits = field(default_factory=Limits)

    @classmethod
    def parse(cls, keywords: Mapping[str, Any]) -> Options:
        known = [option.name for option in fields(cls)]
        for name in keywords:
            if name not in known:
                raise InputError(f"unknown option {name!r}; the options are {', '.join(known)}")
        return cls(**keywords)

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            self._require(name, getattr(self, name) in choices, f"one of {', '.join(choices)}")
        self._require("backend", isinstance(self.backend, str), "a backend's name")
        self._require("signature", isinstance(self.signature, str | None), "the key of a TFLite signature")
        threads_fit = isinstance(self.threads, Integral) and 1 <= int(self.threads) <= _MAX_THREADS
        self._require("threads", self.threads is None or threads_fit, f"a whole number from 1 to {_MAX_THREADS}")
        self._require("seed", isinstance(self.seed, Integral) and 0 <= self.seed < 1 << 32, "a 32-bit whole number")
        self._require("tuning_seconds", isinstance(self.tuning_seconds, Real) and self.tuning_seconds > 0, "positive")
        self._require("kernels", isinstance(self.kernels, Mapping), "a mapping from node names to kernel names")
        self._require("sizes", _maps_names_to(self.sizes, _is_size), "a mapping from the names of sizes to numbers")
        are_arrays = _maps_names_to(self.initializers, lambda array: isinstance(array, np.ndarray))
        self._require("initializers", are_arrays, "a mapping from names to arrays")
        self._require("limits", isinstance(self.limits, Limits), "a dualnet.Limits")
        for name in ("optimize", "strict", "debug"):
            self._require(name, isinstance(getattr(self, name), bool | np.bool_), "True or False")
        custom_ops = tuple(self.custom_ops) if isinstance(self.custom_ops, Iterable) else (self.custom_ops,)
        self._require("custom_ops", all(hasattr(op, "bind") for op in custom_ops), "a list of dualnet.CustomOp")
        self._require("custom_ops", len({op.name for op in custom_ops}) == len(custom_ops), "ops of different names")
        object.__setattr__(self, "custom_ops", custom_ops)
        object.__setattr__(self, "kernels", dict(self.kernels))
        object.__setattr__(self, "sizes", {name: int(size) for name, size in self.sizes.items()})
        object.__setattr__(self, "initializers", {name: _frozen(x) for name, x in self.initializers.items()})
        object.__setattr__(self, "keep_f32", self._names("keep_f32"))
        if self.outputs is not None:
            object.__setattr__(self, "outputs", self._names("outputs"))
            self._require("outputs", bool(self.outputs), "at least one name")

    def on(self, backend: str) -> Options:
        return replace(self, backend=backend)

    def on_cpu(self) -> Options:
        """These options for the CPU in a device's place, without those that only made sense there."""
        return replace(self, backend="cpu", device=None, storage="buffer")

    def random_state(self, run: int) -> np.ndarray:
        return np.array([self.seed, run % (1 << 32)], np.uint32)

    def _names(self, option: str) -> tuple[str, ...]:
        given = getattr(self, option)
        names = tuple(given) if hasattr(given, "__iter__") and not isinstance(given, str) else (given,)
        self._require(option, all(isinstance(name, str) for name in names), "a list of names")
        return tuple(dict.fromkeys(names))

    def _require(self, option: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise InputError(f"the option {option} must be {wanted}, not {getattr(self, option)!r}")


def _maps_names_to(given: Any, fits: Callable[[Any], bool]) -> bool:
    return isinstance(given, Mapping) and all(isinstance(name, str) and name and fits(x) for name, x in given.items())


def _is_size(size: Any) -> bool:
    return isinstance(size, Integral) and int(size) >= 0


def _frozen(array: np.ndarray) -> np.ndarray:
    """A view of a whole `bytes`, which the user's later changes do not reach."""
    is_whole = type(array.base) is bytes and array.flags.c_contiguous and len(array.base) == array.nbytes
    return array if is_whole and not array.flags.writeable else np.ndarray(array.shape, array.dtype, array.tobytes())

"""Fourier transforms by Stockham's method, with a launch for each pass. It may use `codegen`, but no other family."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from dualnet.backend.spectra import arrangements, passes_of, spectra_of, twiddles
from dualnet.backend.strides import Buffer, View, dense_strides
from dualnet.ir.expr import compute_dtype
from dualnet.ir.graph import Node
from dualnet.ops.fourier import Fourier, ShortTimeFourier
from dualnet.schedule import Task
from dualnet_opencl.codegen.launch import Launch
from dualnet_opencl.codegen.tensors import temporary
from dualnet_opencl.device.target import Target
from dualnet_opencl.kernels.registry import Variant, family

_LARGEST_JOINED_RADIX = 20  # a launch costs more than a longer sum
_EACH_AXIS = [[0], [1], [2], [3]]


@family(Fourier, ShortTimeFourier)
def offer(node: Node, target: Target) -> Iterator[Variant]:
    if (radices := passes_of(node, _LARGEST_JOINED_RADIX)) is not None:
        reads, writes = arrangements(node)
        yield Variant(name="fourier", reads=reads, writes=writes, emit=partial(_passes, radices))


def _passes(radices: list[int], task: Task, target: Target) -> Iterator[Launch]:
    s = spectra_of(task)
    (outer, length, inner, parts), dtype = s.x.shape, compute_dtype(s.x.dtype)
    roots = Buffer("constant", 2 * length * dtype.itemsize, constant=twiddles(length, dtype))
    spares = [temporary((outer, inner, length, 2), dtype).transposed((0, 2, 1, 3)) for _ in range(2)]
    source, done = s.x, 1
    for number, radix in enumerate(radices):
        is_last, window = number == len(radices) - 1, s.window if number == 0 else None
        result = s.y if is_last else spares[number % 2]
        launch = Launch("fourier_pass", target, stable_alignment=False)
        launch.computes_in(dtype, 2)
        launch.define(PARTS=source.shape[3], WINDOWED=window is not None)
        launch.read("input", source, _EACH_AXIS)
        launch.write("output", result, _EACH_AXIS)
        launch.pointer("roots", View(roots, dtype, (length, 2), dense_strides((length, 2))))
        if window:
            launch.read("window", window, [[0]])
        launch.sizes(length=length, apart=length // radix, turn=length // (radix * done), inverse=s.inverse)
        launch.sizes(divisor=length if s.inverse and is_last else 1, has_real_bins=is_last and parts == 1)
        launch.divisors(bins=result.shape[1], inner=inner, done=done, radix=radix)
        yield launch.over(outer * inner * result.shape[1])
        source, done = result, done * radix

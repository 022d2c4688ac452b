"""The families of CPU kernels, a module of `kernels` each."""

from collections.abc import Callable, Iterable

from dualnet.backend.families import Families
from dualnet.ir.graph import Node
from dualnet_cpu.kernels.common.launch import CpuKernel, Machine

FAMILIES = Families[Callable[[Node, Machine], Iterable[CpuKernel]]]("dualnet_cpu.kernels")
family = FAMILIES.register

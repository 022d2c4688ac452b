"""The families of CPU kernels, a module of `kernels` each."""

from collections.abc import Callable, Iterable

from dualnet.families import Families
from dualnet.graph import Node
from dualnet_cpu.launch import CpuKernel, Machine

FAMILIES = Families[Callable[[Node, Machine], Iterable[CpuKernel]]]("dualnet_cpu.kernels")
family = FAMILIES.register

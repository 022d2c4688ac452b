"""The CPU backend: channels-last kernels, compiled for the very CPU that runs them. It uses only the core.

A kernel has two halves. Its *outer loop* is a Python function that numba compiles: it turns a job's number into
addresses and bounds. Its *routines* are the inner loops, emitted with explicit vectors through `codegen.emitter`. Sizes
and strides reach both as arguments, so a new shape compiles nothing. They may be free: see `dualnet.ir.sizes`.

To add a family, put a module into `kernels`; `gather` is the shortest example, and `window` a typical one:

- A function marked `@family(SomeOp)` yields a `CpuKernel` for each way to compute a node. It says how it needs its
  tensors laid out, and its `launches(task)` returns a `Launch` for each phase, or a `HostLaunch` to call Python.
- An `@outer_loop` takes `(arguments, job, scratch)`. It uses `codegen.primitives` to `read` its record and `call`
  routines by the addresses in it. For a plain grid of rows and columns, `sweep` is a ready-made one.
- A `@routine` takes an emitter and compile-time parameters. `routine.address(*parameters)` compiles or loads it, and
  `routine.assembly(*parameters)` shows its code.
- A `sink` applies a fused epilogue and stores the result with whatever strides and type the output has.
"""

from dualnet_cpu.backend import Cpu

__all__ = ["Cpu"]

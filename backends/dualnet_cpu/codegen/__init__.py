"""From Python functions to machine code: numba for drivers, and explicit vectors over llvmlite for routines."""

"""From Python to machine code: numba for outer loops, and explicit vectors for routines. It may use `host`."""

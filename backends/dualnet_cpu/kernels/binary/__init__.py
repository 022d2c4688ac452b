"""Kernels on packed bits. They may use `common`."""

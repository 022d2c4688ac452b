"""Kernels for which the order along an axis matters. They may use `codegen` and the copy of `elementwise`."""

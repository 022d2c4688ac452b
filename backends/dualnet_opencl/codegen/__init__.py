"""Writes a launch: the OpenCL C around a kernel, and its arguments. It may use `device`."""

"""Kernels that choose among elements: the best, the true, or the boxes that do not overlap."""

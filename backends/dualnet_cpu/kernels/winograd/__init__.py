"""Winograd's convolution for 3x3 windows: F(4x4) takes a quarter of the products, and F(2x2) four ninths.

A job transforms a block of input patches, multiplies each of a patch's points by one panel of transformed weights, and
transforms the products back while they are in cache. Where threads share out the weights instead of the patches, a
phase of its own transforms the input once for all.

A patch that `dualnet.backend.winograd` finds too uneven is summed directly, tap by tap.
"""

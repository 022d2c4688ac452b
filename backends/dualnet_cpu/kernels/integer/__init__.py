"""Kernels for tensors of 8-bit codes.

A convolution or a matrix product takes three steps for each block of rows. `staging` copies the rows into scratch
space, `sums` multiplies them by `panels` of weights, and `finishing` passes the int32 sums through the epilogue. Only
the last depends on the epilogue, so the large routines are compiled once. `methods` says which instructions serve.
`winograd` puts the transforms of `patches` around the same sums.
"""

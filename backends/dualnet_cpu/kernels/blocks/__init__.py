"""Products with weights of a few bits in blocks, and rows gathered from them. It may use `common`, but no other family.

`panels` packs the weights, `staging` prepares some rows of the input, `sums` multiplies the two, and `product` shares
that work out and applies the epilogue. `lookup` reads the same panels, so tied embeddings are held once.
"""

"""Attention. `few` serves a decoder's step, which is bound by reading the cache, and `many` a prompt or an encoder."""

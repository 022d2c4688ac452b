"""Writing tokens with a decoder. It may use `network`, and all that lies below it."""

from dualnet.generation.generator import Generator

__all__ = ["Generator"]

"""Reads TensorFlow Lite files, without TensorFlow. It may use what the frontends share, but no other format."""

from dualnet.frontends.tflite.reader import read

__all__ = ["read"]

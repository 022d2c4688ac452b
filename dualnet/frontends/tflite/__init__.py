"""Reads TensorFlow Lite files, without TensorFlow."""

from dualnet.frontends.tflite.reader import read

__all__ = ["read"]

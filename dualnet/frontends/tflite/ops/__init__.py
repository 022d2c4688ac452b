"""A function for each operator; importing a family registers it. They may use `registry` and `frontends.ops`."""

from dualnet.frontends.tflite.ops import (  # noqa: F401
    detection,
    elementwise,
    images,
    indexing,
    larq,
    layers,
    mediapipe,
    recurrent,
    reductions,
    sampling,
    shapes,
    single_steps,
    spectra,
)
from dualnet.frontends.tflite.registry import LOWERINGS

__all__ = ["LOWERINGS"]

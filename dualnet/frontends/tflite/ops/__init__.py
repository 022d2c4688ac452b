"""One function for each operator, in a file for each family. Importing a file registers its operators."""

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
    spectra,
)
from dualnet.frontends.tflite.registry import LOWERINGS

__all__ = ["LOWERINGS"]

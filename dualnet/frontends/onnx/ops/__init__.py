"""How each ONNX op lowers to core ops. Importing a family enters its ops into the registry."""

from dualnet.frontends.onnx.ops import (  # noqa: F401
    control,
    detection,
    elementwise,
    indexing,
    microsoft,
    normalization,
    products,
    quantized,
    random,
    recurrent,
    reductions,
    resize,
    sampling,
    sequences,
    shapes,
    signal,
    transformers,
    windows,
)

"""How ONNX ops lower to core ops; importing a family registers it. They may use `registry` and `frontends.ops`."""

from dualnet.frontends.onnx.ops import (  # noqa: F401
    attention,
    control,
    decoders,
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

"""How each ONNX op lowers to core ops. Importing a family enters its ops into the registry."""

from dualnet.frontends.onnx.ops import elementwise, indexing, normalization, products, reductions, shapes, windows

__all__ = ["elementwise", "indexing", "normalization", "products", "reductions", "shapes", "windows"]

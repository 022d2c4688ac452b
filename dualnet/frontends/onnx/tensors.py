"""Turns a model's tensors into constants, after checking that their data is all there."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np

from dualnet.errors import InputError, ModelError, UnsupportedError, describe_shape
from dualnet.frontends.onnx import proto
from dualnet.frontends.onnx.datatypes import NARROW, Narrow, native
from dualnet.frontends.onnx.wire import Span, unpack_varints
from dualnet.frontends.source import Source, open_source
from dualnet.frontends.strangers import identify, is_failed_download
from dualnet.ir.constant import Constant
from dualnet.limits import Limits
from dualnet.support.integers import ceil_div
from dualnet.support.locks import importing

_READ_AT_ONCE = 16 << 10
"""Tensors of up to so many bytes stay in memory. Others are read each time, so that only a packed copy is kept."""


class TensorReader:
    def __init__(self, model_path: Path | None, limits: Limits) -> None:
        self._model_path, self._limits = model_path, limits
        self._side_files: dict[Path, Source] = {}
        self._constants: dict[proto.Tensor | proto.SparseTensor, Constant] = {}

    def constant(self, tensor: proto.Tensor | proto.SparseTensor) -> Constant:
        """Values of a narrow type come widened."""
        if tensor not in self._constants:
            shape, narrow = tuple(tensor.dims), NARROW.get(tensor.data_type)
            dtype = narrow.held_as if narrow else native(tensor.data_type)
            if min(shape, default=0) < 0:
                raise ModelError(f"its shape {shape} has a negative size")
            self._limits.check_tensor(shape, dtype)
            flat = self._dense(tensor, dtype, narrow) if isinstance(tensor, proto.Tensor) else self._sparse(tensor)
            constant = Constant(shape, dtype, lambda: flat().reshape(shape))
            if math.prod(shape) * dtype.itemsize <= _READ_AT_ONCE:
                constant = Constant.of(constant.array())  # known by content, so that equal constants merge
            self._constants[tensor] = constant
        return self._constants[tensor]

    def _dense(self, tensor: proto.Tensor, dtype: np.dtype, narrow: Narrow | None) -> Callable[[], np.ndarray]:
        if tensor.segment:
            raise UnsupportedError("a tensor in segments")
        count = math.prod(tensor.dims)
        size = ceil_div(count * narrow.bits, 8) if narrow else count * dtype.itemsize
        span = self._external(tensor, size) if tensor.is_external else tensor.raw or _listed(tensor, dtype, narrow)
        if span.stop - span.start != size:
            raise ModelError(
                f"{describe_shape(tuple(tensor.dims))} values of {narrow.name if narrow else dtype} take {size:,} "
                f"bytes, but it has {span.stop - span.start:,}"
            )
        return partial(_widen, span, narrow, count) if narrow else partial(_view, span, dtype)

    def _sparse(self, tensor: proto.SparseTensor) -> Callable[[], np.ndarray]:
        if tensor.values is None or tensor.indices is None:
            raise ModelError("a sparse tensor needs values and indices")
        values, indices = self.constant(tensor.values).array(), self.constant(tensor.indices).array()
        size = math.prod(tensor.dims)
        bounds = np.array(tensor.dims if indices.ndim == 2 else size)
        if values.ndim != 1 or indices.dtype.kind != "i" or indices.shape != values.shape + bounds.shape:
            raise ModelError("a sparse tensor needs one whole-number index for each value")
        if (indices < 0).any() or (indices >= bounds).any():
            raise ModelError("an index of the sparse tensor is outside its shape")

        def expand() -> np.ndarray:
            dense = np.zeros(bounds, values.dtype)
            dense[tuple(indices.T) if indices.ndim == 2 else indices] = values
            return dense

        return expand

    def _external(self, tensor: proto.Tensor, size: int) -> Span:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        source = self._side_file(entries.get("location", ""))
        try:
            start, length = int(entries.get("offset") or 0), int(entries.get("length") or 0) or size
        except ValueError:
            raise ModelError("its offset and length in the side file must be whole numbers") from None
        if not 0 <= start <= start + length <= source.size:
            raise ModelError(f"it needs bytes {start:,} to {start + length:,} of {source}, which has {source.size:,}")
        return Span(source, start, start + length)

    def _side_file(self, location: str) -> Source:
        if self._model_path is None:
            raise ModelError(f"it lies in the side file {location!r}, so the model must be loaded by its path")
        try:
            path = beside(self._model_path, location)
            if path not in self._side_files:
                if is_failed_download(source := open_source(path)):
                    raise InputError(f"it is {identify(source)}")
                self._side_files[path] = source
        except (InputError, OSError, RuntimeError) as error:  # resolving a loop of links raises either of the last two
            raise ModelError(f"its side file {location!r} is unusable: {error}") from None
        return self._side_files[path]


def beside(model: Path, location: str) -> Path:
    """The file that `location` names, if it is in the model's folder or below it."""
    relative = PurePosixPath(location.replace("\\", "/"))
    if not relative.parts or "\0" in location:
        raise ModelError(f"{location!r} is no name for a side file")
    if not relative.is_absolute():
        home = model.resolve().parent
        folder = model.parent.resolve() if (model.parent / relative).exists() else home
        path = (folder / relative).resolve()
        if path.is_relative_to(folder) or _is_in_hub_cache(folder / relative, path):
            return path
    raise ModelError(f"its side file {location!r} is outside the model's folder")


def _is_in_hub_cache(link: Path, target: Path) -> bool:
    """The Hugging Face cache links a snapshot's files to its repository's blobs, or to blobs that all of them share."""
    repository = next((parent.parent for parent in link.parent.resolve().parents if parent.name == "snapshots"), None)
    if repository is None or not link.is_symlink():
        return False
    return any(target.is_relative_to((home / "blobs").resolve()) for home in (repository, repository.parent))


def _listed(tensor: proto.Tensor, dtype: np.dtype, narrow: Narrow | None) -> Span:
    """The raw form of values that are stored as a list of numbers."""
    fixed = {"float32": tensor.floats, "float64": tensor.doubles}.get(narrow.name if narrow else dtype.name)
    if fixed is not None and len(fixed) == 1:
        return fixed[0]
    varints = {"int64": tensor.int64s, "uint32": tensor.uint64s, "uint64": tensor.uint64s}.get(
        dtype.name, tensor.int32s
    )
    spans = varints if fixed is None else fixed
    content = b"".join(span.source.read(span.start, span.stop).tobytes() for span in spans)
    if fixed is None:
        width = ceil_div(narrow.bits, 8) if narrow else dtype.itemsize
        content = unpack_varints(np.frombuffer(content, np.uint8)).astype(f"<u{width}").tobytes()
    return Span(Source(content), 0, len(content))


def _view(span: Span, dtype: np.dtype) -> np.ndarray:
    raw = span.source.read(span.start, span.stop)
    return raw != 0 if dtype.kind == "b" else np.require(raw.view(dtype.newbyteorder("<")), dtype, "A")


def _widen(span: Span, narrow: Narrow, count: int) -> np.ndarray:
    codes = _view(span, np.dtype(np.uint16 if narrow.bits == 16 else np.uint8))
    if narrow.bits < 8:
        fields = (
            np.arange(256, dtype="u1")[:, None] >> np.arange(0, 8, narrow.bits, dtype="u1") & (1 << narrow.bits) - 1
        )
        meanings = _decoded(fields, narrow)  # of each byte, since looking them up takes no room beside the result
        return meanings.view(f"V{meanings[0].nbytes}")[:, 0][codes].view(narrow.held_as)[:count]
    return _decoded(codes, narrow)


def _decoded(codes: np.ndarray, narrow: Narrow) -> np.ndarray:
    with importing:
        import ml_dtypes

    return codes.view(getattr(ml_dtypes, narrow.name)).astype(narrow.held_as)

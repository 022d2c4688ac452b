"""Recognises the files that are mistaken for models, so that an error can say what they are."""

from __future__ import annotations

import re

from dualnet.frontends.source import Source

_EXPORT = "Export it to ONNX or TFLite first"
_SIGNATURES = (
    (rb"\Z", "empty"),
    (rb"PK\x03\x04.{0,200}\.pkl", "a PyTorch checkpoint. Export it with torch.onnx.export first"),
    (rb"\x80[\x02-\x05]", "a Python pickle, such as an old PyTorch checkpoint. Export it with torch.onnx.export first"),
    (rb"PK\x03\x04.{0,200}metadata\.json", f"a Keras archive. {_EXPORT}"),
    (rb"(\0\0)?PK\x03\x04", "a ZIP archive. If it holds a model, unpack it first"),
    (rb"\x1f\x8b", "compressed with gzip. Unpack it first"),
    (rb"\x89HDF", f"an HDF5 file, such as a Keras model. {_EXPORT}"),
    (rb"GGUF", "a GGUF file, which holds weights but no graph"),
    (rb".{4}\0{4}\{\"", "a safetensors file, which holds weights but no graph"),
    (rb".{4}ORTM", "in ONNX Runtime's own ORT format. Use the ONNX file that it was made from"),
    (rb"\x93NUMPY", "a NumPy array"),
    (rb"\x08\x01\x12|\n.{1,3}\n.{1,200}\x12.(Placeholder|Const)", f"a TensorFlow graph. {_EXPORT}"),
    (rb"\x89PNG|\xff\xd8\xff", "an image"),
)
_LFS_POINTER = "a Git LFS pointer, not the file that it stands for. Fetch that with `git lfs pull`"
_HTML_PAGE = "an HTML page. Download the raw file instead"
_TEXTS = (
    (r"version \S*git-lfs", _LFS_POINTER),
    (r"(<!--.*?-->\s*|<\?xml.*?>\s*)*<(!doctype html|html|head|body)", _HTML_PAGE),
    (r"<", "an XML file"),
    (r"[{\[]", "a JSON file"),
    (r"", "a text file"),
)
_HEAD_BYTES = 512


def is_failed_download(source: Source) -> bool:
    return identify(source) in (_LFS_POINTER, _HTML_PAGE)


def identify(source: Source) -> str | None:
    """What a file is, in words that follow "it is", judged by its first bytes."""
    head = source.read(0, min(source.size, _HEAD_BYTES)).tobytes()
    for pattern, description in _SIGNATURES:
        if re.match(pattern, head, re.DOTALL):
            return description
    encoding = "utf-16" if head[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    text = " ".join(head.decode(encoding, "replace").split())
    if not text.isprintable():
        return None
    return next(description for pattern, description in _TEXTS if re.match(pattern, text, re.IGNORECASE))

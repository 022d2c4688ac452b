"""A failing step in a file: an `.npz` archive of its tensors and a JSON description, with no pickle and no code."""

from __future__ import annotations

import io
import json
import math
import zipfile
from dataclasses import dataclass
from typing import Any

import numpy as np

from dualnet.check.walk import Seen
from dualnet.errors import DualnetError, InputError, LimitError, ModelError
from dualnet.ir.constant import Constant
from dualnet.ir.graph import Graph, Node, Type, Value, make_node
from dualnet.ir.layout import DTYPE_NAMES
from dualnet.limits import Limits
from dualnet.ops import codec
from dualnet.options import PRECISIONS, STORAGES, Options
from dualnet.support.version import VERSION as DUALNET_VERSION

FORMAT, VERSION = "dualnet-reproducer", 1
ZIP_MAGIC = b"PK\x03\x04"
_DESCRIPTION = "step.json"
_DESCRIPTION_BYTES = 1 << 24
_WORDS = ("backend", "device", "driver", "kernel", "precision", "storage", "reason")


@dataclass(frozen=True)
class Reproducer:
    description: dict[str, Any]
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]
    """What the step gave where it failed."""

    @classmethod
    def of(cls, seen: Seen, options: Options, reason: str) -> Reproducer:
        node, device = seen.node, seen.stage.backend.device
        description = {
            "format": FORMAT,
            "version": VERSION,
            "dualnet": DUALNET_VERSION,
            "backend": seen.stage.backend.name,
            "device": device.name,
            "driver": device.driver,
            "kernel": seen.kernel.name,
            "precision": options.precision,
            "storage": seen.kernel.storage,
            "reason": reason,
            "nodes": list(node.sources),
            "op": codec.encode(node.op),
            "constant": [value.constant is not None for value in node.inputs],
            "outputs": len(node.outputs),
        }
        return cls(description, [np.array(array) for array in seen.inputs()], [np.array(x) for x in seen.outputs])

    def to_bytes(self) -> bytes:
        file = io.BytesIO()
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(_DESCRIPTION, json.dumps(self.description, indent=1))
            for role, arrays in (("input", self.inputs), ("output", self.outputs)):
                for index, array in enumerate(arrays):
                    with archive.open(f"{role}{index}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, np.asarray(array, order="C"), (1, 0), allow_pickle=False)
        return file.getvalue()


def read(content: bytes, options: Options) -> tuple[Reproducer, Graph]:
    """The reproducer, and its step as a graph that is safe to hand to a backend."""
    try:
        reproducer = _unpack(content, options.limits)
        node = _node(reproducer, options)
        graph = Graph([value for value in node.inputs if not value.constant], [node], list(node.outputs))
        graph.verify()
    except (InputError, LimitError):
        raise
    except Exception as error:  # a damaged archive or description can fail in any way, at any depth
        cause = error if isinstance(error, DualnetError) else f"{type(error).__name__}: {error}"
        raise ModelError(f"this is not a sound dualnet reproducer ({cause})") from error
    return reproducer, graph


def _unpack(content: bytes, limits: Limits) -> Reproducer:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if _DESCRIPTION not in archive.namelist():
            raise ModelError(f"it is a zip archive with no {_DESCRIPTION}")
        limits.check("memory", sum(member.file_size for member in archive.infolist()), "the reproducer's byte size")
        with archive.open(_DESCRIPTION) as member:
            description = json.loads(member.read(_DESCRIPTION_BYTES))
        if description["format"] != FORMAT:
            raise ModelError(f"its format is not {FORMAT}")
        if description["version"] != VERSION:
            found = description["version"]
            raise InputError(f"the reproducer has version {found!r}, and this dualnet reads version {VERSION}")
        words = [*(description[key] for key in _WORDS), description["nodes"][0], *description["nodes"]]
        if not all(isinstance(word, str) for word in words) or not isinstance(description["nodes"], list):
            raise ModelError("a name in it is not text")
        if description["precision"] not in PRECISIONS or description["storage"] not in STORAGES:
            raise ModelError("its precision or storage is unknown")
        inputs = [_array(archive, f"input{index}.npy", limits) for index in range(len(description["constant"]))]
        outputs = [_array(archive, f"output{index}.npy", limits) for index in range(description["outputs"])]
    return Reproducer(description, inputs, outputs)


def _array(archive: zipfile.ZipFile, name: str, limits: Limits) -> np.ndarray:
    """`numpy.load` would allocate whatever the header claims."""
    with archive.open(name) as member:
        np.lib.format.read_magic(member)
        shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(member)
        if fortran_order or dtype not in DTYPE_NAMES or min(shape, default=0) < 0:
            raise ModelError(f"{name} is not a plain array")
        limits.check_tensor(shape, dtype)
        return np.frombuffer(member.read(math.prod(shape) * dtype.itemsize + 1), dtype).reshape(shape).copy()


def _node(reproducer: Reproducer, options: Options) -> Node:
    description = reproducer.description
    inputs = [
        Value(array.shape, array.dtype, constant=Constant.stored(array) if constant else None)
        for array, constant in zip(reproducer.inputs, description["constant"], strict=True)
    ]
    op = codec.decode(description["op"], options.custom_ops)
    codec.check_expressions(op, inputs)
    types = [Type(array.shape, array.dtype) for array in reproducer.outputs]
    node = make_node(op, inputs, types, tuple(description["nodes"]))
    for index, value in enumerate(node.outputs):
        value.name = f"output {index}"
    return node

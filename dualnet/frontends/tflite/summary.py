"""Summarises a TFLite file."""

from __future__ import annotations

import math
from collections import Counter

from dualnet.errors import InputError
from dualnet.frontends.summary import Declared, Summary, Weight
from dualnet.frontends.tflite.model import parse
from dualnet.options import Options


def summarize(content: bytes, options: Options) -> Summary:
    model = parse(content, options.limits)
    inputs, outputs = ([(x.name, x) for x in side] for side in (model.subgraphs[0].inputs, model.subgraphs[0].outputs))
    if (key := options.signature) is not None:
        if key not in model.signatures:
            raise InputError(f"the model has no signature {key!r}; it has {list(model.signatures)}")
        inputs, outputs = list(model.signatures[key].inputs.items()), list(model.signatures[key].outputs.items())
    stored = {id(x.data): x for graph in model.subgraphs for x in graph.tensors if x.data.size}  # buffers are shared
    return Summary(
        {"format": "TFLite", "description": model.description, "signatures": ", ".join(model.signatures)},
        [Declared(name, x.type, x.signature) for name, x in inputs],
        [Declared(name, x.type, x.signature) for name, x in outputs],
        Counter(operator.kind for graph in model.subgraphs for operator in graph.operators),
        [Weight(x.type, math.prod(x.shape), x.data.size) for x in stored.values()],
    )

"""The demo's networks, built with `Topology`."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dualnet.frontends.topology import Topology

REPOSITORY = "timm/resnet18.a1_in1k"
SIZE = 224
_LABEL_REPOSITORY = "microsoft/resnet-50"  # its configuration names the ImageNet classes, and timm's does not
_MEAN, _DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
_COLOURS = {
    "black": (0, 0, 0),
    "grey": (0.5, 0.5, 0.5),
    "white": (1, 1, 1),
    "red": (0.9, 0.1, 0.1),
    "orange": (1, 0.6, 0.1),
    "brown": (0.5, 0.3, 0.15),
    "tan": (0.75, 0.6, 0.45),
    "yellow": (1, 0.9, 0.2),
    "green": (0.2, 0.6, 0.2),
    "blue": (0.2, 0.4, 0.9),
    "purple": (0.5, 0.2, 0.6),
}
_SHARPNESS = 50


class Classifier(NamedTuple):
    """The input `pixels` runs from 0 to 1, and the one output has a probability for each label."""

    topology: Topology
    labels: Sequence[str]


def resnet18() -> Classifier:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    weights = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    names = json.loads(Path(hf_hub_download(_LABEL_REPOSITORY, "config.json")).read_bytes())["id2label"]
    return Classifier(_resnet18(weights), [names[str(index)].partition(",")[0] for index in range(len(names))])


def _resnet18(weights: Mapping[str, np.ndarray]) -> Topology:
    t = Topology()

    def layer(x: str, conv: str, norm: str, stride: int = 1) -> str:
        kernel = weights[f"{conv}.weight"]
        y = t.convolution(x, kernel, stride=stride, pad=kernel.shape[-1] // 2, id=conv)
        mean, variance, gamma, beta = (
            weights[f"{norm}.{n}"] for n in ("running_mean", "running_var", "weight", "bias")
        )
        return t.batch_norm(y, mean, variance, gamma, beta, id=norm)

    x = t.scale(t.input("pixels", (1, 3, SIZE, SIZE)), 1 / _DEVIATION, -_MEAN / _DEVIATION)
    x = t.pooling(t.activation(layer(x, "conv1", "bn1", 2), "relu"), "max", 3, 2, 1, output_size=SIZE // 4)
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = t.activation(layer(x, f"{block}.conv1", f"{block}.bn1", 2 if shrinks else 1), "relu")
        shortcut = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if shrinks else x
        x = t.activation(t.eltwise([layer(y, f"{block}.conv2", f"{block}.bn2"), shortcut], "sum"), "relu")
    head = weights["fc.weight"][:, :, None, None]
    t.softmax(t.fully_connected(t.pooling(x, "average"), head, weights["fc.bias"]), id="probabilities")
    return t


def colours() -> Classifier:
    """Each patch votes for the nearest colour: `-|x - c|**2` is linear in `x`, but for a term that softmax ignores."""
    palette, t = np.array(list(_COLOURS.values()), np.float32), Topology()
    weights = np.tile(2 * _SHARPNESS * palette[:, :, None, None] / 16, (1, 1, 4, 4))
    nearness = t.convolution(
        t.input("pixels", (1, 3, SIZE, SIZE)), weights, -_SHARPNESS * (palette**2).sum(1), stride=4
    )
    t.pooling(t.softmax(nearness, "f"), "average", id="shares")
    return Classifier(t, list(_COLOURS))

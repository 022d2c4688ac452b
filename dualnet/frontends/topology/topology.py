"""The builder that users call. It only records: layouts and parameters are checked when a network is built."""

from __future__ import annotations

import copy
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, TypedDict, Unpack

from numpy.typing import ArrayLike

from dualnet.errors import ModelError, blaming
from dualnet.frontends.topology import boxes, layers, pointwise, region_pooling, shaping
from dualnet.frontends.topology.primitive import Data, Primitive
from dualnet.ir.layout import Layout
from dualnet.ir.tensor import Tensor
from dualnet.ops.custom import CustomOp

Source = str | Tensor | ArrayLike
"""A primitive's id, or the content of a constant."""
Pair = int | Sequence[int]
"""`(y, x)`, or one number for both."""
Pad = Pair | Sequence[Sequence[int]]
"""A pair for both sides of the image, or a pair before and a pair after."""
_OPTIONAL = ("bias", "gamma", "beta", "slopes")
_FAMILIES = (boxes, layers, pointwise, region_pooling, shaping)
_LOWERINGS = {name: f for family in _FAMILIES for name, f in vars(family).items() if inspect.getmodule(f) is family}


class Common(TypedDict, total=False):
    """The keywords that every primitive takes."""

    id: str | None
    padding: Any
    fill: float


class Topology:
    """A graph of primitives, which name their inputs by id and may be added in any order.

    Each method adds one primitive and returns its id. Each also takes `id=`, and `padding=(lower, upper)` and `fill=`
    for the margins of its output's buffer. An array or a `Tensor` in place of an id becomes a constant.
    Shapes are `(b, f, y, x)`, and weights `(out, in, ky, kx)`.
    """

    __module__ = "dualnet"  # for pickles

    def __init__(self) -> None:
        self._primitives: dict[str, Primitive] = {}

    def __getstate__(self) -> dict[str, Any]:
        """It also serves `copy.copy`, whose result shares the arrays but gains no later primitive."""
        return vars(self) | {"_primitives": {id: each.stored() for id, each in self._primitives.items()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _primitives={})
        for id, stored in state["_primitives"].items():
            fields = stored if isinstance(stored, dict) else vars(stored)  # the first release stored the record itself
            self._primitives[id] = Primitive.restored(fields, _LOWERINGS.get(fields["kind"]))

    def __repr__(self) -> str:
        return f"<Topology of {len({primitive.id for primitive in self._primitives.values()})} primitives>"

    def input(self, id: str, layout_or_shape: Layout | Sequence[int], *, padding: Any = None, fill: float = 0) -> str:
        """Data that arrives with each run. A shape stands for unpadded f32 in format bfyx."""
        with blaming("input", id):
            layout = layout_or_shape if isinstance(layout_or_shape, Layout) else Layout(layout_or_shape)
            if padding is not None:
                layout = Layout(layout.shape, layout.dtype, layout.format, padding, fill)
        return self._keep(Primitive("input", (id,), layout))

    def data(self, array_or_tensor: Tensor | ArrayLike, **common: Unpack[Common]) -> str:
        """A constant. An array is copied, and float64 becomes f32; a `Tensor` keeps its layout."""
        primitive = self._start("data", **common)
        with blaming("data", primitive.id):
            return self._keep(replace(primitive, source=Data.of(array_or_tensor, literal=False)))

    def reorder(
        self,
        x: Source,
        dtype: Any = None,
        format: str | None = None,
        mean: Source | None = None,
        mean_mode: str = "subtract",
        **common: Unpack[Common],
    ) -> str:
        """The same values in another type, format or padding, after a mean is applied by subtract, mul or div."""
        return self._add(shaping.reorder, common, [x], {"mean": mean}, dtype=dtype, format=format, mean_mode=mean_mode)

    def reshape(self, x: Source, shape: Sequence[int], **common: Unpack[Common]) -> str:
        """Keeps the order of memory in the input's format. A size of 0 copies the input's, and -1 takes the rest."""
        return self._add(shaping.reshape, common, [x], shape=shape)

    def crop(
        self, x: Source, shape: Sequence[int], offset: Sequence[int] = (0, 0, 0, 0), **common: Unpack[Common]
    ) -> str:
        """`x[offset : offset + shape]` on every axis."""
        return self._add(shaping.crop, common, [x], shape=shape, offset=offset)

    def concatenation(self, inputs: Iterable[Source], axis: str | int = "f", **common: Unpack[Common]) -> str:
        """Joins its inputs along b, f, y or x."""
        return self._add(shaping.concatenation, common, inputs, axis=axis)

    def convolution(
        self,
        x: Source,
        weights: Source,
        bias: Source | None = None,
        stride: Pair = 1,
        pad: Pad = 0,
        dilation: Pair = 1,
        groups: int = 1,
        **common: Unpack[Common],
    ) -> str:
        """Cross-correlation with weights `(out, in / groups, ky, kx)`, and zeros outside the image."""
        operands = {"weights": weights, "bias": bias}
        return self._add(
            layers.convolution, common, [x], operands, stride=stride, pad=pad, dilation=dilation, groups=groups
        )

    def deconvolution(
        self,
        x: Source,
        weights: Source,
        bias: Source | None = None,
        stride: Pair = 1,
        pad: Pad = 0,
        groups: int = 1,
        output_size: Pair | None = None,
        **common: Unpack[Common],
    ) -> str:
        """The transpose of a convolution. Weights are still `(out, in / groups, ky, kx)`."""
        parameters = {"stride": stride, "pad": pad, "groups": groups, "output_size": output_size}
        return self._add(layers.deconvolution, common, [x], {"weights": weights, "bias": bias}, **parameters)

    def binary_convolution(
        self,
        x: Source,
        weights: Source,
        stride: Pair = 1,
        pad: Pad = 0,
        dilation: Pair = 1,
        groups: int = 1,
        pad_value: int = 0,
        dtype: Any = "f32",
        output_size: Pair | None = None,
        **common: Unpack[Common],
    ) -> str:
        """An exact convolution of +1 and -1, on packed bits. Outside the image it reads `pad_value`: -1, 0 or 1."""
        window = {"stride": stride, "pad": pad, "dilation": dilation, "output_size": output_size}
        parameters = {"groups": groups, "pad_value": pad_value, "dtype": dtype, **window}
        return self._add(layers.binary_convolution, common, [x], {"weights": weights}, **parameters)

    def fully_connected(self, x: Source, weights: Source, bias: Source | None = None, **common: Unpack[Common]) -> str:
        """Gives `(b, out, 1, 1)` from weights `(out, f, y, x)`, which may be flattened in that order."""
        return self._add(layers.fully_connected, common, [x], {"weights": weights, "bias": bias})

    def pooling(
        self,
        x: Source,
        mode: str,
        window: Pair | None = None,
        stride: Pair = 1,
        pad: Pad = 0,
        output_size: Pair | None = None,
        **common: Unpack[Common],
    ) -> Any:
        """Mode max, average or average_no_padding, over the whole image if there is no window. Sizes round up.

        Mode max_with_argmax returns two ids: the maxima, and the flat bfyx index of each, as `<id>_argmax`.
        """
        parameters = {"mode": mode, "window": window, "stride": stride, "pad": pad, "output_size": output_size}
        primitive = self._record(layers.pooling, common, [x], {}, parameters)
        if not isinstance(mode, str) or mode != layers.WITH_ARGMAX:
            return self._keep(primitive)
        ids = primitive.id, f"{primitive.id}_argmax"
        self._keep(replace(primitive, ids=ids))
        return ids

    def lrn(
        self,
        x: Source,
        size: int,
        k: float,
        alpha: float,
        beta: float,
        region: str = "across",
        **common: Unpack[Common],
    ) -> str:
        """`x * (k + alpha * mean square) ** -beta`, over `size` features or, for region within, pixels squared."""
        return self._add(layers.lrn, common, [x], size=size, k=k, alpha=alpha, beta=beta, region=region)

    def softmax(self, x: Source, axis: str | int = "fyx", **common: Unpack[Common]) -> str:
        """Normalises over f, y, x, fyx or all. The default gives one distribution for each item of the batch."""
        return self._add(layers.softmax, common, [x], axis=axis)

    def batch_norm(
        self,
        x: Source,
        mean: Source,
        variance: Source,
        gamma: Source | None = None,
        beta: Source | None = None,
        eps: float = 1e-5,
        **common: Unpack[Common],
    ) -> str:
        """`(x - mean) / sqrt(variance + eps) * gamma + beta`, with one value of each for each feature."""
        operands = {"mean": mean, "variance": variance, "gamma": gamma, "beta": beta}
        return self._add(pointwise.batch_norm, common, [x], operands, eps=eps)

    def scale(self, x: Source, factor: Source, bias: Source | None = None, **common: Unpack[Common]) -> str:
        """`x * factor + bias`. Each axis of those is 1 or the input's size."""
        return self._add(pointwise.scale, common, [x], {"factor": factor, "bias": bias})

    def eltwise(
        self, inputs: Iterable[Source], mode: str, coefficients: Sequence[float] | None = None, **common: Unpack[Common]
    ) -> str:
        """Combines two or more inputs from left to right, broadcasting axes of size 1."""
        return self._add(pointwise.eltwise, common, inputs, mode=mode, coefficients=coefficients)

    def activation(
        self, x: Source, function: str, a: Source | None = None, b: float | None = None, **common: Unpack[Common]
    ) -> str:
        """One function of each value. For relu_negative_slope, `a` may hold a slope for each feature."""
        slopes, a = (None, a) if isinstance(a, Real) else (a, None)
        return self._add(pointwise.activation, common, [x], {"slopes": slopes}, function=function, parameters=(a, b))

    def prior_box(
        self,
        x: Source,
        image_size: Pair,
        min_sizes: Sequence[float],
        max_sizes: Sequence[float] = (),
        aspect_ratios: Sequence[float] = (),
        flip: bool = True,
        clip: bool = False,
        variance: float | Sequence[float] = 0.1,
        step: float | Sequence[float] = 0,
        offset: float = 0.5,
        **common: Unpack[Common],
    ) -> str:
        """The default boxes of an SSD detector and their variances, for the cells of `x`. They are a constant."""
        sizes = {"image_size": image_size, "min_sizes": min_sizes, "max_sizes": max_sizes, "step": step}
        others = {"aspect_ratios": aspect_ratios, "flip": flip, "clip": clip, "variance": variance, "offset": offset}
        return self._add(boxes.prior_box, common, [x], {}, **sizes, **others)

    def roi_pooling(
        self,
        x: Source,
        regions: Source,
        size: Pair,
        spatial_scale: float = 1,
        mode: str = "max",
        **common: Unpack[Common],
    ) -> str:
        """Pools each region `(batch, x1, y1, x2, y2)` to `size`, by mode max or bilinear."""
        parameters = {"size": size, "spatial_scale": spatial_scale, "mode": mode}
        return self._add(region_pooling.roi_pooling, common, [x], {"regions": regions}, **parameters)

    def psroi_pooling(
        self, x: Source, regions: Source, group_size: int, spatial_scale: float = 1, **common: Unpack[Common]
    ) -> str:
        """Averages each region in `group_size` squared bins, each of which has features of its own."""
        parameters = {"group_size": group_size, "spatial_scale": spatial_scale}
        return self._add(region_pooling.psroi_pooling, common, [x], {"regions": regions}, **parameters)

    def proposal(
        self,
        scores: Source,
        deltas: Source,
        image_info: Source,
        ratios: Sequence[float],
        scales: Sequence[float],
        base_size: int = 16,
        feature_stride: int = 16,
        min_size: float = 16,
        pre_nms_topn: int = 6000,
        post_nms_topn: int = 300,
        iou_threshold: float = 0.7,
        **common: Unpack[Common],
    ) -> str:
        """The regions that a Faster R-CNN proposes: `post_nms_topn` rows an image, with batch -1 in unused ones."""
        anchors = {"ratios": ratios, "scales": scales, "base_size": base_size, "feature_stride": feature_stride}
        counts = {"pre_nms_topn": pre_nms_topn, "post_nms_topn": post_nms_topn}
        operands = {"deltas": deltas, "image_info": image_info}
        parameters = {"min_size": min_size, "iou_threshold": iou_threshold, **anchors, **counts}
        return self._add(boxes.proposal, common, [scores], operands, **parameters)

    def custom(
        self,
        op: CustomOp,
        inputs: Iterable[Source],
        attributes: Mapping[str, Any] | None = None,
        **common: Unpack[Common],
    ) -> str:
        """A user's own op, on its inputs in logical order, with values for the attributes that it declares."""
        primitive = self._record(layers.custom, common, inputs, {}, {"attributes": dict(attributes or {})})
        return self._keep(replace(primitive, parameters={"op": op, **primitive.parameters}))

    def _add(
        self,
        lower: Callable[..., Any],
        common: Common,
        inputs: Iterable[Source],
        others: Mapping[str, Source | None] | None = None,
        /,
        **parameters: Any,
    ) -> str:
        return self._keep(self._record(lower, common, inputs, others or {}, parameters))

    def _start(
        self, kind: str, id: str | None = None, padding: Any = None, fill: float = 0, **unknown: Any
    ) -> Primitive:
        if id is None:
            numbered = (f"{kind}#{number}" for number in itertools.count(len(self._primitives)))
            id = next(name for name in numbered if name not in self._primitives)
        with blaming(kind, id):
            if unknown:
                raise ModelError(f"it has no parameter {next(iter(unknown))!r}")
        return Primitive(kind, (id,), padding=copy.deepcopy(padding), fill=fill)

    def _record(
        self,
        lower: Callable[..., Any],
        common: Common,
        inputs: Iterable[Source],
        others: Mapping[str, Source | None],
        parameters: Mapping[str, Any],
    ) -> Primitive:
        """Everything is copied, so that what the caller does to its lists and arrays later changes nothing."""
        primitive = self._start(lower.__name__, **common)
        with blaming(primitive.kind, primitive.id):
            if isinstance(inputs, str | Tensor) or not isinstance(inputs, Iterable):
                raise ModelError(f"its inputs must be a list, not {inputs!r}")
            operands: list[tuple[str, str | Data | None]] = []
            for role, given in [*(("input", x) for x in inputs), *others.items()]:
                if given is None and role not in _OPTIONAL and (primitive.kind, role) != ("reorder", "mean"):
                    raise ModelError(f"its {role} is None, but must be an id, an array or a Tensor")
                operands.append(
                    (role, given if given is None or isinstance(given, str) else Data.of(given, literal=True))
                )
        return replace(primitive, lower=lower, operands=tuple(operands), parameters=copy.deepcopy(parameters))

    def _keep(self, primitive: Primitive) -> str:
        for id in primitive.ids:
            if not isinstance(id, str) or not id:
                raise ModelError(f"{primitive.kind}: an id must be a string that is not empty, not {id!r}")
            with blaming(primitive.kind, id):
                if id in self._primitives:
                    raise ModelError(f"this id is taken by an earlier {self._primitives[id].kind}")
        self._primitives.update(dict.fromkeys(primitive.ids, primitive))
        return primitive.id


def primitives_of(topology: Topology) -> Mapping[str, Primitive]:
    """Each primitive under the id of each of its outputs, in the order of adding."""
    return dict(topology._primitives)

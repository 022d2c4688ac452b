"""Cases for the core ops that only imported models reach. Each is a few nodes, built without a frontend."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from dualnet.conformance.case import Case, Sample, fed, fixed
from dualnet.ir.graph import Op, Value
from dualnet.ops.blocks import BlockGather, BlockMatMul, OnBlocks
from dualnet.ops.builder import Builder
from dualnet.ops.fourier import Fourier, ShortTimeFourier
from dualnet.ops.indexing import FlatIndex, GatherElements
from dualnet.ops.integer import IntegerConv, IntegerLayer, IntegerMatMul, integer_layer
from dualnet.ops.log_sum_exp import LogSoftmax
from dualnet.ops.ordering import Cumulative, TopK
from dualnet.ops.quantization import Dequantize, Extremes, Lookup, Quantize
from dualnet.ops.roi_align import RoiAlign
from dualnet.ops.sampling import Sample as Sampling
from dualnet.ops.scatter import Scatter
from dualnet.ops.selection import Positions, Tally
from dualnet.ops.suppression import Suppress
from dualnet.ops.tied import GatherWeights
from dualnet.ops.window import Window

_TIES = (np.nan, 1, -0.0, np.inf, 0, 1, -np.inf, -1, np.nan, 0.5, 1, -2, 0)
_HUGE = np.array([1 << 62, -(1 << 62), (1 << 62) + 1, 0, -1, 1 << 32, 1 << 62])

Layer = Callable[[Builder, Value], Value]


def _case(op: Op, label: str, *inputs: Sample, exact: bool = True, first: Layer = lambda _, x: x) -> Case:
    """`first` stands between the first input and the op."""

    def lower(b: Builder, x: Value, *others: Value) -> list[Value]:
        return b.add_many(op, first(b, x), *others)

    return Case(type(op).__name__, label, {"inputs": list(inputs)}, exact, lower)


def _backward(b: Builder, x: Value) -> Value:
    return b.narrow(x, -1, x.shape[-1] - 1, x.shape[-1], -1)


def _channels_first(b: Builder, x: Value) -> Value:
    return b.transpose(x, (0, x.rank - 1, *range(1, x.rank - 1)))


def _indices(size: int, *shape: int, dtype: str = "i64") -> Sample:
    return fed(*shape, dtype=dtype, between=(-size - 0.9, size))


def _ordering() -> Iterator[Case]:
    yield _case(TopK(1, 5), "few", fed(3, 70))
    yield _case(TopK(1, 20), "many_of_a_long_line", fed(1, 2100))
    yield _case(TopK(1, 7, largest=False), "inner_axis", fed(2, 9, 3))
    for k, largest in ((4, True), (4, False), (30, True), (75, False)):
        yield _case(TopK(0, k, largest), f"ties_{k}_{'largest' if largest else 'smallest'}", fed(75, values=_TIES))
    yield _case(TopK(1, 11), "i64", fed(2, 45, dtype="i64", values=_HUGE))
    yield _case(TopK(1, 11), "u8", fed(2, 45, dtype="u8", between=(0, 256)))

    yield _case(LogSoftmax(1), "rows", fed(3, 37, between=(-30, 30)), exact=False)
    yield _case(LogSoftmax(1), "extremes", fed(13, 2, 3, values=_TIES), exact=False)

    yield _case(Cumulative(1, "sum"), "along", fed(3, 131), exact=False)
    yield _case(Cumulative(1, "sum"), "across", fed(2, 67, 11), exact=False)
    yield _case(Cumulative(1, "sum"), "backward", fed(3, 19), exact=False, first=_backward)
    yield _case(Cumulative(1, "sum"), "extremes", fed(2, 9, values=_TIES[::-1]))
    yield _case(Cumulative(1, "prod"), "product", fed(2, 70, between=(0.8, 1.2)), exact=False)
    yield _case(Cumulative(0, "sum"), "wrapping", fed(150, dtype="i64", values=_HUGE))


def _positions() -> Iterator[Case]:
    def case(label: str, pattern: list[int], *shape: int) -> Case:
        def lower(b: Builder, mask: Value) -> list[Value]:
            ends = b.add(Cumulative(0, "sum"), b.add(Tally(), mask))
            return [b.add(Positions(int(np.resize(pattern, shape).sum())), mask, ends), ends]

        return Case("Positions", label, {"inputs": [fed(*shape, dtype="bool", values=pattern)]}, True, lower)

    yield case("sparse", [0] * 96 + [1, 1] + [0] * 200 + [1], 3, 29, 101)
    yield case("full", [1], 70)


def _suppression() -> Iterator[Case]:
    whole = partial(np.random.default_rng(0).integers, 0)  # many overlaps are exactly at the threshold
    boxes, scores = fed(2, 75, 4, values=whole(7, 600)), fed(2, 3, 75, values=whole(20, 450) / 10 - 0.5)
    yield _case(Suppress(75, 0.5), "every_box", boxes, scores)
    yield _case(Suppress(6, 0.25, least=0), "few_above_zero", boxes, scores)
    yield _case(Suppress(9, 0.5, least=5), "none", boxes, scores)
    yield _case(Suppress(40, 0.5, candidates=50, inclusive=True), "inclusive", boxes, scores)
    yield _case(Suppress(45, 0), "extremes", fed(1, 40, 4, values=(*_TIES, 3, 2)), fed(1, 2, 40, values=_TIES))


def _indexing() -> Iterator[Case]:
    yield _case(GatherElements(1), "last_axis", fed(3, 19), _indices(19, 3, 70))
    yield _case(GatherElements(1), "inner_axis", fed(2, 5, 3, 2, dtype="i8"), _indices(5, 2, 7, 3, 2, dtype="i32"))
    yield _case(FlatIndex((3, 5)), "pairs", _indices(3, 2, 7, 2))

    for mode in ("none", "add", "max"):
        yield _case(Scatter(mode), f"{mode}_rows", fed(7, 19), _indices(7, 23), fed(23, 19), exact=mode != "add")
    for mode in ("none", "mul", "mean"):
        inputs = fed(2, 5, 3), _indices(5, 2, 9, 3), fed(2, 9, 3)
        yield _case(Scatter(mode, 1), f"{mode}_elements", *inputs, exact=mode == "none")
    repeated = fed(9, 11, dtype="i64", values=np.repeat([3, 0, -1, 3, 1, 3, 0, 2, 1], 11))
    yield _case(Scatter("add", 0), "repeated_indices", fixed(4, 11), repeated, fed(9, 11), exact=False)
    yield _case(Scatter("min"), "extremes", fed(9, values=_TIES), _indices(9, 14), fed(14, values=_TIES[::-1]))
    yield _case(Scatter("add"), "bool", *(fed(5, dtype="bool", values=(0, 0, 1)), _indices(5, 5)), fed(5, dtype="bool"))


def _sampling() -> Iterator[Case]:
    points: dict[str, Any] = {"between": (-1.7, 1.7)}
    for mode, padding, corners in (
        ("linear", "zeros", False),
        ("linear", "reflection", True),
        ("nearest", "reflection", False),
        ("cubic", "border", True),
    ):
        op = Sampling(mode, padding, corners, normalised=True)
        yield _case(op, f"{mode}_{padding}", fed(2, 3, 5, 7), fed(2, 19, 2, **points), exact=mode == "nearest")
    linear = partial(_case, Sampling("linear"), exact=False)
    yield linear("many_channels", fed(1, 4, 3, 19), fed(1, 270, 2, between=(-2, 5)), first=_channels_first)
    yield linear("volume", fed(1, 2, 3, 4, 2), fed(1, 9, 3, between=(-1, 4)))
    yield linear("extremes", fed(1, 2, 3, 3, values=_TIES), fed(1, 13, 2, values=(*_TIES, 1e30, 2)))

    regions = fed(5, 4, values=(0, 0, 17, 13, 3.3, 2.1, 9, 4, -6.5, -5, 30, 30, 5, 5, 5.2, 5.1, 9, 7, 3, 2))
    inputs = fed(2, 19, 7, 9), regions, fed(5, dtype="i64", values=(0, 1, 1))
    yield _case(RoiAlign("avg", (2, 3), 2, 0.5, True), "average", *inputs, exact=False)
    yield _case(RoiAlign("avg", (3, 2), 0, 0.5, True), "by_size", *inputs, exact=False)
    yield _case(RoiAlign("max", (2, 2), 0, 0.4, False), "max", *inputs, exact=False)


def _fourier() -> Iterator[Case]:
    case = partial(_case, exact=False)
    yield case(Fourier(1), "fours_and_two", fed(11, 32, 2))
    yield case(Fourier(1, inverse=True), "inverse_odd_radices", fed(2, 45, 2, 2))
    yield case(Fourier(1, bins=15), "real", fed(3, 28, 1))
    yield case(Fourier(0), "one_line", fed(12, 2))
    yield case(Fourier(1), "large_prime", fed(2, 101, 1))
    yield case(ShortTimeFourier(7, 11), "overlapping", fed(2, 90, 1), fixed(20))


def _in_blocks(op: OnBlocks, label: str, x: Sample, scales: str = "f32", zeros: str = "") -> Case:
    codes, shape = fixed(37, op.row_bytes, dtype="u8", between=(0, 256)), (37, op.blocks)
    points = [fixed(*shape, dtype=zeros, between=(0, 1 << op.bits))] if zeros else []
    return _case(op, label, x, codes, fixed(*shape, dtype=scales, between=(-0.1, 0.1)), *points, exact=False)


def _packed_weights() -> Iterator[Case]:
    yield _in_blocks(BlockMatMul(4, 32, 96), "one_row", fed(1, 96))
    yield _in_blocks(BlockMatMul(4, 16, 41), "ragged", fed(2, 7, 41), zeros="u8")
    yield _in_blocks(BlockMatMul(8, 64, 128), "f16", fed(19, 128, dtype="f16"), scales="f16", zeros="f16")
    whole = fed(3, 96, values=(127, -3, 0, 64, -127, 9, -100))  # which rounding to 8 bits leaves as they are
    yield _in_blocks(BlockMatMul(4, 32, 96, may_round=True), "may_round", whole)
    yield _in_blocks(BlockGather(4, 16, 41), "ragged", _indices(37, 2, 3), zeros="u8")
    yield _in_blocks(BlockGather(2, 32, 64, lenient=True), "lenient", _indices(70, 9, dtype="i32"))
    for axis in (0, 1):
        yield _case(GatherWeights(axis), f"axis_{axis}", fixed(21, 37), _indices(21, 2, 3))


def _integers() -> Iterator[Case]:
    def codes(*shape: int, dtype: str = "u8", constant: bool = False) -> Sample:
        return fed(*shape, dtype=dtype, between=(-128.9, 128) if dtype == "i8" else (0, 256), constant=constant)

    def layer(op: Op, label: str, x: Sample, weights: Sample, zeros: Sample | None = None) -> Case:
        zeros = zeros or fixed(1, dtype="i8", values=0)

        def lower(b: Builder, *inputs: Value) -> list[Value]:
            assert isinstance(op, IntegerLayer)
            return [integer_layer(b, op, *inputs)]

        inputs = [x, weights, codes(1, dtype=x.layout.dtype), zeros]
        return Case(type(op).__name__, label, {"inputs": inputs}, True, lower)

    weights, window = partial(codes, dtype="i8", constant=True), Window((3, 3), (2, 1), (1, 1), (1, 1), (1, 0))
    yield layer(IntegerConv(window), "3x3", codes(2, 17, 6, 7), weights(21, 17, 3, 3))
    yield layer(IntegerConv(window, 19), "depthwise", codes(1, 19, 5, 11, dtype="i8"), weights(19, 1, 3, 3))
    unsigned = weights(10, 3, 3, 3, dtype="u8"), weights(10, dtype="u8")
    yield layer(IntegerConv(window, 2), "zero_points", codes(1, 6, 5, 5), *unsigned)
    yield layer(IntegerMatMul(), "weights", codes(7, 70), weights(70, 37))
    yield layer(
        IntegerMatMul(), "saturating", fed(3, 64, dtype="u8", values=255), fixed(64, 9, dtype="i8", values=-128)
    )
    yield layer(IntegerMatMul(), "activations", codes(2, 5, 9, dtype="i8"), codes(2, 9, 11), codes(1))

    ties, scale = (*np.arange(-9, 9) / 4, 63.75, -64.25, 1e10, -np.inf, np.nan), fixed(1, values=0.5)
    for dtype in ("u8", "i8"):
        yield _case(Quantize(), dtype, fed(3, 37, values=ties), scale, codes(3, 1, dtype=dtype, constant=True))
        yield _case(Dequantize(), dtype, codes(3, 37, dtype=dtype), fixed(37), codes(1, dtype=dtype))
    yield _case(Lookup(), "i8", codes(3, 101, dtype="i8"), codes(256, constant=True))
    yield _case(Extremes(), "positive", fed(5, 77, between=(1, 2)))
    yield _case(Extremes(), "nan", fed(5, 77, values=_TIES))


_FAMILIES = (_ordering, _positions, _suppression, _indexing, _sampling, _fourier, _packed_weights, _integers)
OP_CASES: tuple[Case, ...] = tuple(case for family in _FAMILIES for case in family())

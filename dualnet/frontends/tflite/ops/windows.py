"""TensorFlow's rules for sliding windows, and the views that put channels where the core ops have them."""

from __future__ import annotations

from collections.abc import Sequence

from dualnet.errors import require
from dualnet.frontends.tflite.registry import Node, require_rank
from dualnet.ir.graph import Shape, Value
from dualnet.ops.builder import Builder
from dualnet.ops.window import Window
from dualnet.support.integers import ceil_div


def channels_first(b: Builder, x: Value, rank: int = 4) -> Value:
    """Only the strides change. Kernels take channels-last memory, so no element moves."""
    require_rank(x, rank)
    return b.transpose(x, (0, rank - 1, *range(1, rank - 1)))


def channels_last(b: Builder, x: Value) -> Value:
    return b.transpose(x, (0, *range(2, x.rank), 1))


def per_axis(node: Node, option: str, rank: int = 2) -> tuple[int, ...]:
    """An option such as `stride` along depth, height and width. It is 1 if the operator has no such option."""
    values = tuple(node.options.get(f"{option}_{axis}", 1) for axis in "dhw"[-rank:])
    require(min(values) > 0, f"its {option} must be positive, but is {values}")
    return values


def sliding(node: Node, image: Shape, size: Sequence[int]) -> Window:
    """With "same" padding there are `ceil(image / stride)` positions, and an odd margin is larger at the end."""
    stride, dilation = per_axis(node, "stride", len(size)), per_axis(node, "dilation", len(size))
    margins = [
        max((ceil_div(length, step) - 1) * step + (count - 1) * gap + 1 - length, 0) if node["padding"] == "same" else 0
        for length, count, step, gap in zip(image, size, stride, dilation, strict=True)
    ]
    return Window(tuple(size), stride, dilation, tuple(m // 2 for m in margins), tuple(m - m // 2 for m in margins))


def check_padded_size(b: Builder, x: Value, window: Window) -> None:
    """Margins come from a few bytes of options, and a kernel may allocate them."""
    padded = map(sum, zip(x.shape[2:], window.before, window.after, strict=True))
    b.limits.check_tensor((*x.shape[:2], *padded), x.dtype)


def pooling_window(node: Node, image: Shape) -> tuple[Window, Shape]:
    """The window and the output's size. Pooling ignores cells outside the image, so those never inside are cut."""
    whole = sliding(node, image, per_axis(node, "filter"))
    counts = whole.positions(image)
    axes = []
    for length, count, step, size, before, after in zip(
        image, counts, whole.stride, whole.size, whole.before, whole.after, strict=True
    ):
        early, late = max(before - max(count - 1, 0) * step, 0), max(size - before - length, 0)
        axes.append((size - early - late, step, 1, before - early, after - late))
    return Window(*zip(*axes, strict=True)), counts

"""Kernels that slide a window over an image, and what they share. They may use `codegen`, but no other family."""

from __future__ import annotations

from dualnet.ir.graph import Shape
from dualnet.ops.window import Window
from dualnet.support.integers import ceil_div
from dualnet_opencl.codegen.launch import Launch


def describe_window(launch: Launch, window: Window, image: Shape) -> None:
    """The sizes `height`, `width`, and `window_y`, `stride_y`, `dilation_y` and `before_y` with their twins for x."""
    launch.sizes(height=image[0], width=image[1])
    fields = {"window": window.size, "stride": window.stride, "dilation": window.dilation, "before": window.before}
    launch.sizes(**{f"{name}_{axis}": n for name, pair in fields.items() for axis, n in zip("yx", pair, strict=True)})


def over_pixels(launch: Launch, shape: Shape, lanes: int, run: int = 1) -> Launch:
    """A work-item for `lanes` features of `run` pixels of a row, for `my_pixel` in `pixel.cl`."""
    batch, features, height, width = shape
    vectors, runs = ceil_div(features, lanes), ceil_div(width, run)
    launch.divisors(vectors=vectors, runs=runs, out_height=height)
    return launch.over(batch * height * runs * vectors)

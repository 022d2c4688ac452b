"""Where the elements of a tensor lie in each image storage. One element holds four features of one pixel."""

from __future__ import annotations

import math
from typing import NamedTuple

from dualnet.backend.strides import Arrangement, Strides
from dualnet.ir.expr import F16, F32
from dualnet.ir.graph import Shape, Value
from dualnet.support.integers import ceil_div
from dualnet_opencl.device.target import Target

IMAGE_TYPES = {
    "image_buffer": "image1d_buffer_t",
    "texture_2d": "image2d_t",
    "texture_3d": "image3d_t",
    "texture_array": "image2d_array_t",
}


class Geometry(NamedTuple):
    """Kernels address an image as they do a buffer, by one number. Its bit fields are the image's coordinates."""

    extent: tuple[int, ...]
    strides: Strides
    """What a step along each axis adds to that number. The step along the features is a slice of four."""
    row_shift: int = 0
    layer_shift: int = 0


def geometry(shape: Shape, storage: str) -> Geometry:
    """A matrix counts as a batch of single pixels."""
    batch, features, height, width = (*shape, 1, 1)[:4]
    slices, columns = ceil_div(features, 4), width * batch
    row_shift = (columns - 1).bit_length()
    if storage == "image_buffer":
        return Geometry((slices * height * columns,), (1, height * columns, columns, batch)[: len(shape)])
    if storage == "texture_2d":
        strides = (1, 1 << row_shift, slices << row_shift, batch)
        return Geometry((columns, height * slices), strides[: len(shape)], row_shift)
    layer_shift = row_shift + (height - 1).bit_length()
    strides = (1, 1 << layer_shift, 1 << row_shift, batch)
    return Geometry((columns, height, slices), strides[: len(shape)], row_shift, layer_shift)


def in_image(value: Value, target: Target) -> Arrangement | None:
    """The demand that a tensor lie in the network's image storage, unless it fits no image."""
    if target.storage == "buffer" or value.constant or value.rank not in (2, 4) or value.dtype not in (F16, F32):
        return None
    extent = geometry(value.shape, target.storage).extent
    fits = all(size <= limit for size, limit in zip(extent, target.image_limits[target.storage], strict=True))
    addressable = sum((size - 1).bit_length() for size in extent) < 31
    if not fits or not addressable or math.prod(extent) * 4 * value.dtype.itemsize > target.max_buffer_bytes:
        return None
    return Arrangement(((0, *range(2, value.rank), 1),), target.storage)

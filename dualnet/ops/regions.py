"""Pooling over regions of interest."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from dualnet.errors import ModelError
from dualnet.ir.expr import F64, I32
from dualnet.ir.graph import Op, Type, Value


@dataclass(frozen=True)
class PoolBins(Op):
    """Pools a grid of rectangles for each of R regions of a (batch, features, y, x) image.

    The other inputs are int32: each region's image (R), the first and one past the last row of each row of bins
    (R, rows, 2), and the same for columns. All are clipped to the input. Maps compute them, so that how a region's
    corners are rounded is written once and kernels only see whole numbers.

    A bin holds the maximum of its cells. If `position_sensitive`, it holds their mean instead, and bin (i, j) of
    output feature c reads feature `(c * rows + i) * columns + j`. An empty bin holds 0.
    """

    position_sensitive: bool = False

    def infer(self, x: Value, images: Value, rows: Value, columns: Value) -> Type:
        if x.rank != 4 or x.dtype.kind != "f" or not x.size:
            raise ModelError(f"pooling over regions needs a float image of four axes, not {x}")
        edges_fit = all(edges.rank == 3 and edges.shape[::2] == (images.size, 2) for edges in (rows, columns))
        if images.rank != 1 or not edges_fit or any(table.dtype != I32 for table in (images, rows, columns)):
            raise ModelError(f"the tables {images}, {rows} and {columns} do not describe bins")
        grid = rows.shape[1], columns.shape[1]
        features, left_over = divmod(x.shape[1], grid[0] * grid[1] if self.position_sensitive else 1)
        if left_over:
            raise ModelError(f"{x.shape[1]} features do not divide among {grid[0]}x{grid[1]} bins")
        return Type((images.size, features, *grid), x.dtype)

    def reference(self, x: np.ndarray, images: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        rows, columns, grid = rows.clip(0), columns.clip(0), (rows.shape[1], columns.shape[1])
        bins = grid[0] * grid[1] if self.position_sensitive else 1
        result = np.zeros((len(images), x.shape[1] // bins, *grid))
        for region, image in enumerate(images.clip(0, len(x) - 1)):
            for i, j in itertools.product(*map(range, grid)):
                cells = x[image, :, slice(*rows[region, i]), slice(*columns[region, j])]
                if cells.size and self.position_sensitive:
                    result[region, :, i, j] = cells[i * grid[1] + j :: bins].mean((1, 2), F64)
                elif cells.size:
                    result[region, :, i, j] = cells.max((1, 2))
        return result

    def terms(self, *inputs: Value) -> int:
        return inputs[0].shape[2] * inputs[0].shape[3] if self.position_sensitive else 1

    @property
    def label(self) -> str:
        return f"PoolBins({'mean' if self.position_sensitive else 'max'})"

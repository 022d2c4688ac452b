"""LiteRT has only the transposed convolution, so the others are compared with their definitions in NumPy."""

import struct

import numpy as np
import pytest

from frontends.tflite.files import File, check, fed, result, run, single
from graphs import assert_close, random

SAME, VALID = 1, 2
MATRIX = np.float32([[[0.8, -0.5, 7, 2.3], [0.4, 0.9, 7, -1.1], [0, 0, 1, 0], [0, 0, 0, 1]]])


def transposed(padding, size, image, output):
    inputs = [fed((1, *image, 3)), random((2, size, size, 3)), random((2,))]
    return single("Convolution2DTransposeBias", inputs, struct.pack("3i", padding, 2, 2), result(shape=(1, *output, 2)))


@pytest.mark.parametrize(
    ("padding", "size", "image", "output"),
    [(SAME, 2, (4, 6), (8, 12)), (SAME, 4, (4, 6), (8, 12)), (SAME, 3, (3, 5), (6, 10)), (VALID, 3, (3, 4), (7, 9))],
)
def test_transposed_convolution_matches_litert(padding, size, image, output):
    check(transposed(padding, size, image, output), delegate=True)


def test_transposed_convolution_follows_a_new_input_size():
    file = transposed(SAME, 4, (4, 6), (8, 12))
    (want,), declared = run(file), file.main.table.tensors
    declared[0].shape, declared[0].shapeSignature, declared[-1].shape = [1, 1, 1, 3], [1, -1, -1, 3], [1, 2, 2, 2]
    assert_close(*run(file), want)


def pool_and_unpool():
    graph, settings = File().main, struct.pack("10i", VALID, 3, 2, 3, 2, *[0] * 5)
    pooled = graph.op("MaxPoolingWithArgmax2D", [fed((2, 4, 6, 3))], settings, ["float32"] * 2)
    return graph.gives(*pooled, graph.op("MaxUnpooling2D", pooled, settings))


def test_pooling_with_indices_and_back():
    x = random((2, 4, 6, 3))
    windows = x.reshape(2, 2, 2, 2, 3, 3).transpose(0, 1, 3, 5, 2, 4).reshape(2, 2, 2, 3, 6)
    best, indices, restored = run(pool_and_unpool())
    assert_close(best, windows.max(-1))
    assert_close(indices, np.float32(windows.argmax(-1) + 0.1))
    assert_close(restored, np.where(x == best.repeat(2, 1).repeat(3, 2), x, 0))


def test_transform_landmarks():
    points = random((1, 5, 3))
    want = points.copy()
    want[..., :2] = points[..., :2] @ MATRIX[0, :2, :2].T + MATRIX[0, :2, 3]
    assert_close(*run(single("TransformLandmarks", [fed(points), fed(MATRIX)], version=2)), want)


def transform_tensor():
    settings = {"output_height": 6, "output_width": 7}
    return single("TransformTensorBilinear", [fed((1, 5, 8, 2)), fed(MATRIX)], settings, version=2)


def test_transform_tensor():
    image, want = random((1, 5, 8, 2)), np.zeros((1, 6, 7, 2), np.float32)
    for row, column in np.ndindex(6, 7):
        x, y = MATRIX[0, :2] @ [column + 0.5, row + 0.5, 0, 1] - 0.5
        if 0 <= x <= 7 and 0 <= y <= 4:
            tents = (np.maximum(1 - abs(np.arange(length) - at), 0) for length, at in ((5, y), (8, x)))
            want[0, row, column] = np.einsum("y,x,yxc", *tents, image[0])
    assert 0.2 < (want == 0).mean() < 0.8
    assert_close(*run(transform_tensor()), want, 1e-5)


def turned_rectangle():
    """Its corners, then a stray point. It is 8 by 4 about (30, 20), and its first two corners are a long side."""
    turn = np.exp(0.4j)
    places = np.array([-4 - 2j, 4 - 2j, 4 + 2j, -4 + 2j, 90]) * turn + (30 + 20j)
    settings = {"left_rotation_idx": 0, "right_rotation_idx": 1, "subset_idxs": [0, 1, 2, 3]}
    settings |= {"output_height": 10, "output_width": 16, "scale_x": 1.5, "scale_y": 2.0}
    points = np.stack([places.real, places.imag, np.ones(5)], 1)[None].astype(np.float32)
    return single("Landmarks2TransformMatrix", [fed(points)], settings, version=2), turn


def test_the_matrix_maps_the_crop_onto_the_scaled_box_of_the_landmarks():
    file, turn = turned_rectangle()
    ((matrix,),) = run(file)
    for pixel, corner in [((0, 0), -6 - 4j), ((16, 0), 6 - 4j), ((16, 10), 6 + 4j)]:
        assert complex(*(matrix @ [*pixel, 0, 1])[:2]) == pytest.approx(corner * turn + (30 + 20j), abs=1e-4)
    np.testing.assert_array_equal(matrix[2:], np.eye(4)[2:])

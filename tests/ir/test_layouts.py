"""Layouts and tensors, against offsets worked out by hand."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dualnet as dn
from dualnet.ir.layout import DTYPES, PLAIN_FORMATS

SHAPE, LOWER, UPPER = (2, 3, 4, 5), (1, 0, 2, 1), (0, 2, 1, 3)


def returned(layout, values, backend):
    """The tensor that a network makes of an array, given the layout."""
    t = dn.Topology()
    x = t.input("x", dn.Layout(layout.shape, values.dtype))
    t.reorder(x, layout.dtype, layout.format, padding=layout.padding, fill=layout.fill, id="out")
    return dn.Network(t, backend=backend).execute({"x": values})["out"]


@pytest.mark.parametrize(
    ("format", "dtype"), [*zip(PLAIN_FORMATS * 2, ("f32", "f16", "i8", "u8", "i32", "i64"), strict=False)]
)
def test_each_element_lies_at_its_padded_offset(format, dtype, backend):
    layout, values = (
        dn.Layout(SHAPE, dtype, format, (LOWER, UPPER), 125),
        np.arange(120, dtype=DTYPES[dtype]).reshape(SHAPE),
    )
    expected = np.full(3 * 5 * 7 * 9, 125, values.dtype)
    for index in np.ndindex(SHAPE):
        offset = 0
        for axis in map("bfyx".index, format):
            offset = offset * (3, 5, 7, 9)[axis] + LOWER[axis] + index[axis]
        expected[offset] = values[index]
    assert (layout.size, layout.buffer_shape, layout.nbytes) == (120, (3, 5, 7, 9), expected.nbytes)
    assert_array_equal(returned(layout, values, backend).memory(), expected, strict=True)
    assert_array_equal(dn.Tensor(layout, expected).numpy(), values, strict=True)


def test_bits_lie_in_slices_of_32_features_or_in_one_stream(backend):
    values = np.full((1, 40, 1, 2), -1, np.float32)
    values[0, 0, 0, 0] = values[0, 31, 0, 1] = values[0, 33, 0, 1] = 1
    sliced, stream = (returned(dn.Layout(values.shape, "bin", f), values, backend) for f in ("b_fs_yx_32fp", "bfyx"))
    assert sliced.memory().tolist() == [1, 1 << 31, 0, 1 << 1]
    assert stream.memory().tolist() == [1, 1 << 31, 1 << 3]  # flat indices 0, 63 and 67
    assert_array_equal(sliced.numpy(), values.astype(np.int8), strict=True)
    assert_array_equal(stream.numpy(), values)


def test_one_list_pads_both_sides_and_no_margin_is_no_padding():
    assert dn.Layout(SHAPE, padding=[0, 0, 1, 2]).padding == ((0, 0, 1, 2), (0, 0, 1, 2))
    assert dn.Layout(SHAPE, np.float32, padding=[0, 0, 0, 0], fill=3) == dn.Layout(list(SHAPE))


def test_a_fill_of_nan_leaves_a_layout_equal_to_itself():
    layout = dn.Layout(SHAPE, padding=LOWER, fill=np.nan)
    assert pickle.loads(pickle.dumps(layout)) in {dn.Layout(SHAPE, padding=LOWER, fill=float("nan"))}
    assert layout != dn.Layout(SHAPE, padding=LOWER)


def test_a_tensor_shares_memory_with_nobody():
    memory = np.arange(4, dtype=np.float32)
    tensor = dn.Tensor(dn.Layout((1, 1, 2, 2)), memory)
    for array in (memory, tensor.memory(), tensor.numpy(), np.asarray(tensor)):
        array[...] = -1
    assert tensor.memory().tolist() == pickle.loads(pickle.dumps(tensor)).memory().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dn.Layout((1, -1, 2, 2)), "negative sizes"),
        (lambda: dn.Layout((1, 1.5)), "whole numbers"),
        (lambda: dn.Layout(SHAPE, "f8"), "unknown data type 'f8'"),
        (lambda: dn.Layout(SHAPE, None), "unknown data type None"),
        (lambda: dn.Layout(SHAPE, format="nhwc"), "unknown format"),
        (lambda: dn.Layout((2, 3), format="byxf"), "need four axes"),
        (lambda: dn.Layout(SHAPE, "bin", "byxf"), "type bin needs format"),
        (lambda: dn.Layout(SHAPE, "f32", "b_fs_yx_32fp"), "needs type bin"),
        (lambda: dn.Layout(SHAPE, padding=(1, 1)), "four counts"),
        (lambda: dn.Layout(SHAPE, padding=(0, 0, -1, 0)), "four counts"),
        (lambda: dn.Layout(SHAPE, "u8", padding=LOWER, fill=-1), "cannot hold the fill"),
        (lambda: dn.Tensor(dn.Layout(SHAPE, padding=LOWER), np.zeros(120)), "needs a buffer of 672"),
        (lambda: dn.Tensor(dn.Layout((2,), "i8"), [1, 300]), "cannot hold"),
        (lambda: dn.Tensor(SHAPE, np.zeros(120)), "needs a Layout"),
    ],
)
def test_an_impossible_layout_or_tensor_is_refused(make, message):
    with pytest.raises(dn.DualnetError, match=message):
        make()

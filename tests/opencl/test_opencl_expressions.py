"""Each scalar op on the awkward values of each type. One kernel holds all ops of a type, and a third input picks."""

import numpy as np
import pytest

from dualnet.ir.expr import SCALAR_OPS, call, convert, where
from dualnet.ir.layout import DTYPES
from graphs import compute

FLOATS = [0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 0.3, 7, -90, 90, 1e-20, 65519, 65520, 3e9, -1e19, 2e19]
TWO_ARGUMENTS = {"add", "sub", "mul", "div", "mod", "pow", "atan2", "min", "max", "eq", "ne", "lt", "le"}
TWO_ARGUMENTS |= {"and", "or", "xor", "shl", "shr"}


def awkward(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        return convert(np.array([*FLOATS, np.inf, -np.inf, np.nan]), dtype)
    bounds = np.iinfo(dtype)
    return np.array([n for n in (bounds.min, -7, -1, 0, 1, 2, 9, 33, 65, bounds.max) if n >= bounds.min], dtype)


@pytest.mark.parametrize("name", [name for name in DTYPES if name != "f16"])
def test_every_op(name):
    dtype = DTYPES[name]
    ops = [op for op, definition in SCALAR_OPS.items() if dtype.kind in definition.kinds]

    def chosen(choice, a, b):
        result = a
        for index, op in enumerate(ops):
            value = call(op, a, b) if op in TWO_ARGUMENTS else call(op, a)
            result = where(call("eq", choice, index), value.cast(dtype), result)
        return result

    values = awkward(dtype)
    arrays = np.arange(len(ops), dtype=np.int32)[:, None, None], values[:, None], values
    got, want = (compute(lambda b, *x: b.map(chosen, *x), *arrays, backend=side) for side in ("opencl", "reference"))
    for op, ours, theirs in zip(ops, got, want, strict=True):
        if dtype.kind == "f":  # OpenCL allows its functions up to 16 roundings
            tiny = np.finfo(dtype)
            np.testing.assert_allclose(ours, theirs, rtol=16 * tiny.eps, atol=tiny.smallest_normal, err_msg=op)
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=op)


@pytest.mark.parametrize(
    ("source", "target", "values", "expected"),
    [
        ("f32", "i8", [np.nan, 300, -300, -1.9, 1.9], [0, 127, -128, -1, 1]),
        ("f32", "u64", [np.nan, -1, np.inf, 2**40], [0, 0, 2**64 - 1, 2**40]),
        ("f64", "i32", [np.nan, 1e10, -1e10, -2.5], [0, 2**31 - 1, -(2**31), -2]),
        ("f32", "bool", [np.nan, 0, -0.0, 0.1], [True, False, False, True]),
        ("f32", "f16", [65519, 65520, 2049, 2051, 6e-8], [65504, np.inf, 2048, 2052, 2.0**-24]),
        ("i64", "u8", [-1, 256, 2**40 + 3], [255, 0, 3]),
        ("i64", "bool", [256, 2**40, 0], [True, True, False]),
        ("u64", "f32", [2**64 - 1, 2**24 + 1], [2.0**64, 2**24]),
    ],
)
def test_casts(source, target, values, expected):
    got = compute(lambda b, x: b.cast(x, DTYPES[target]), np.array(values, DTYPES[source]), backend="opencl")
    np.testing.assert_array_equal(got, np.array(expected, DTYPES[target]), strict=True)


@pytest.mark.parametrize(("dtype", "literal"), [(np.int8, -3), (np.int64, -(2**40) - 1), (np.float64, 1 + 2.0**-40)])
def test_literals_keep_all_their_bits(dtype, literal):
    x = np.arange(5, dtype=dtype)
    got = compute(lambda b, x: b.map(lambda v: v * 2 + literal, x), x, backend="opencl")
    np.testing.assert_array_equal(got, x * 2 + dtype(literal))


def test_quantising_rounds_its_ties_as_numpy_does():
    """A division that is off by one rounding would move these across the ties."""
    scale = np.float32(0.0173)
    x = (np.arange(-500, 500, dtype=np.float32) + 0.5) * scale
    got = compute(lambda b, x: b.map(lambda v: call("rint", v / float(scale)), x), x, backend="opencl")
    np.testing.assert_array_equal(got, np.rint(x / scale))

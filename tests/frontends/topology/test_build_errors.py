"""An ill-formed graph is refused when it is built, with the primitive's id and the cause."""

import re

import numpy as np
import pytest

import dualnet as dn
from dualnet.conformance.cases import PRIMITIVE_CASES

W = np.ones((6, 4, 3, 3))
ROIS = np.zeros((1, 5, 1, 1))
RPN = {"scores": "x", "deltas": np.zeros((2, 8, 5, 6)), "image_info": [80, 96, 1], "ratios": [1], "scales": [1, 2]}
FAULTS = [
    ("activation", {"x": "y", "function": "relu"}, "no primitive has the id 'y'"),
    ("activation", {"x": "bitz", "function": "relu"}, "did you mean 'bits'?"),
    ("activation", {"x": "bad", "function": "relu"}, "cycle: 'bad' reads 'bad'"),
    ("activation", {"x": "x", "function": "gelu"}, "unknown function 'gelu'"),
    ("activation", {"x": "x", "function": "clamp", "a": 0}, "needs the parameter b"),
    ("activation", {"x": "x", "function": "clamp", "a": 2, "b": 1}, "a <= b"),
    ("activation", {"x": "x", "function": "elu", "a": [1, 2, 3, 4]}, "a must be one number"),
    ("activation", {"x": "ints", "function": "exp"}, "reordered to a float type"),
    ("activation", {"x": "ints", "function": "linear", "a": 0.5}, "int8 cannot hold"),
    ("activation", {"x": "bits", "function": "relu"}, "reordered to a number type"),
    ("activation", {"x": "x", "function": "relu", "slope": 1}, "no parameter 'slope'"),
    ("activation", {"x": "x", "function": "relu", "padding": 1}, "four counts"),
    ("activation", {"x": "ints", "function": "relu", "padding": [1] * 4, "fill": 0.5}, "cannot hold the fill"),
    ("reorder", {"x": "x", "dtype": "bin", "format": "byxf"}, "type bin needs format"),
    ("reorder", {"x": "x", "mean": [1, 2, 3]}, "4 values on one axis"),
    ("reorder", {"x": "x", "mean": 1, "mean_mode": "add"}, "unknown mean_mode"),
    ("reshape", {"x": "x", "shape": (-1, -1, 1, 1)}, "cannot reshape"),
    ("reshape", {"x": "x", "shape": (1, 1, 1, 7)}, "cannot reshape 2x4x5x6 into 1x1x1x7"),
    ("reshape", {"x": "bits", "shape": (1, -1, 1, 1)}, "blocked format"),
    ("crop", {"x": "x", "shape": (1, 1, 3, 3), "offset": (0, 0, 3, 0)}, "leave the input"),
    ("crop", {"x": "x", "shape": (3, 3)}, "shape needs 4 numbers"),
    ("concatenation", {"inputs": []}, "at least one input"),
    ("concatenation", {"inputs": "x"}, "must be a list"),
    ("concatenation", {"inputs": ["x", "ints"]}, "input 'ints' must be of type f32"),
    ("concatenation", {"inputs": ["x", W]}, "must be of shape 2x?x5x6"),
    ("concatenation", {"inputs": ["x"], "axis": "z"}, "unknown axis 'z'"),
    ("convolution", {"x": "x", "weights": W[:, :3]}, "expect 3 input channels, but the input has 4"),
    ("convolution", {"x": "x", "weights": W, "dilation": 3}, "larger than the padded input"),
    ("convolution", {"x": "x", "weights": W[:, :1], "groups": 4}, "do not divide into 4 groups"),
    ("convolution", {"x": "x", "weights": W, "bias": np.ones((1, 2, 3, 1))}, "6 values on one axis"),
    ("convolution", {"x": "x", "weights": W, "stride": 0}, "stride takes"),
    ("convolution", {"x": "x", "weights": W, "pad": -1}, "pad takes"),
    ("convolution", {"x": "x", "weights": W[0]}, "of shape (out, in / groups, ky, kx)"),
    ("convolution", {"x": "x", "weights": None}, "its weights is None"),
    ("convolution", {"x": "x", "weights": [[1], [1, 2]]}, "not an array"),
    ("deconvolution", {"x": "x", "weights": W, "pad": 4}, "output size must be"),
    ("binary_convolution", {"x": "bits", "weights": W, "pad_value": 2}, "pad_value must be -1, 0 or 1"),
    ("binary_convolution", {"x": "bits", "weights": W, "output_size": 3}, "the window gives 2x6x3x4"),
    ("binary_convolution", {"x": "bits", "weights": W * 0}, "an array of +1 and -1"),
    ("binary_convolution", {"x": "x", "weights": W}, "input 'x' must be of type bin"),
    ("fully_connected", {"x": "x", "weights": np.ones((3, 4, 6, 5))}, "of shape ?x4x5x6 or ?x120x1x1"),
    ("pooling", {"x": "x", "mode": "max", "window": 2, "pad": 2}, "smaller than the window"),
    ("pooling", {"x": "x", "mode": "max", "window": 2, "stride": 2, "output_size": 4}, "only 3x3 windows"),
    ("pooling", {"x": "x", "mode": "max", "pad": 1}, "takes no pad"),
    ("pooling", {"x": "ints", "mode": "average"}, "reordered to a float type"),
    ("lrn", {"x": "x", "size": 4, "k": 1, "alpha": 1, "beta": 1}, "size must be odd"),
    ("softmax", {"x": "x", "axis": "fy"}, "unknown axis 'fy'"),
    ("batch_norm", {"x": "x", "mean": [0] * 4, "variance": [1] * 4, "gamma": [1] * 4}, "both or neither"),
    ("scale", {"x": "x", "factor": np.ones((1, 2, 1, 1))}, "of size 1 or the input's (2x4x5x6)"),
    ("scale", {"x": "ints", "factor": 0.5}, "of type int8"),
    ("eltwise", {"inputs": ["x"], "mode": "sum"}, "two or more inputs"),
    ("eltwise", {"inputs": ["x", W], "mode": "sum"}, "do not broadcast"),
    ("eltwise", {"inputs": ["ints", "x"], "mode": "sum"}, "input 'x' must be of type int8"),
    ("eltwise", {"inputs": ["ints", "ints"], "mode": "floor_mod"}, "reordered to a float type"),
    ("eltwise", {"inputs": ["x", "x"], "mode": "prod", "coefficients": [1, 2]}, "go with mode 'sum'"),
    ("prior_box", {"x": "x", "image_size": 9, "min_sizes": [1, 2], "max_sizes": [3]}, "one for each"),
    ("prior_box", {"x": "x", "image_size": 9, "min_sizes": [1], "variance": [1, 2]}, "1 or 4 numbers"),
    ("roi_pooling", {"x": "x", "regions": ROIS[:, :4], "size": 2}, "of shape (R, 5, 1, 1)"),
    ("psroi_pooling", {"x": "x", "regions": ROIS, "group_size": 3}, "4 features do not divide among 3x3 bins"),
    ("proposal", RPN | {"scales": [1]}, "of 2 features"),
    ("proposal", RPN | {"deltas": "x"}, "of shape 2x8x5x6"),
    ("proposal", RPN | {"image_info": [80, 96]}, "(height, width, zoom)"),
    ("custom", {"op": np.tanh, "inputs": ["x"]}, "must be a dualnet.CustomOp"),
]


def with_inputs():
    t = dn.Topology()
    t.input("x", (2, 4, 5, 6))
    t.input("ints", dn.Layout((2, 4, 5, 6), "i8"))
    t.input("bits", dn.Layout((2, 4, 5, 6), "bin", "b_fs_yx_32fp"))
    return t


@pytest.mark.parametrize(("primitive", "arguments", "cause"), FAULTS, ids=[f"{x[0]}: {x[2]}" for x in FAULTS])
def test_the_error_names_the_primitive_and_the_cause(primitive, arguments, cause):
    t = with_inputs()
    with pytest.raises(dn.DualnetError, match=f"^{primitive} 'bad': .*{re.escape(cause)}") as caught:
        getattr(t, primitive)(**arguments, id="bad")
        dn.Network(t, backend="reference", outputs=["x"])  # even a primitive that is trimmed must be well-formed
    assert caught.value.node == "bad"


def test_ids_are_unique_strings():
    t = with_inputs()
    t.softmax("x", id="pool_argmax")
    with pytest.raises(dn.DualnetError, match="softmax 'x': this id is taken by an earlier input"):
        t.softmax("ints", id="x")
    with pytest.raises(dn.DualnetError, match="'pool_argmax': this id is taken"):
        t.pooling("x", "max_with_argmax", id="pool")
    with pytest.raises(dn.DualnetError, match="an id must be a string"):
        t.softmax("x", id="")
    assert list(dn.Network(t, backend="reference").outputs) == ["ints", "bits", "pool_argmax"]


def test_a_cycle_is_spelled_out():
    t = with_inputs()
    t.softmax("a", id="after")
    t.eltwise(["x", "b"], "sum", id="a")
    t.softmax("a", id="b")
    with pytest.raises(dn.DualnetError, match="cycle: 'a' reads 'b' reads 'a'"):
        dn.Network(t, backend="reference")


def test_there_must_be_something_to_return():
    with pytest.raises(dn.DualnetError, match="the topology is empty"):
        dn.Network(dn.Topology(), backend="reference")
    with pytest.raises(dn.DualnetError, match="no primitive has the id 'int'; did you mean 'ints'"):
        dn.Network(with_inputs(), backend="reference", outputs=["int"])


NONSENSE = [
    None,
    "what",
    -3,
    0,
    2.5,
    np.nan,
    np.inf,
    2**31 - 1,
    10**30,
    [],
    [1, [2]],
    {"a": 1},
    np.zeros((2, 0, 1, 1)),
    1j,
]


@pytest.mark.parametrize(
    "case", {case.primitive: case for case in PRIMITIVE_CASES}.values(), ids=lambda case: case.primitive
)
def test_nonsense_in_any_argument_raises_nothing_but_our_error(case):
    arguments = case.fill_in(lambda name, sample, values: values)
    method = getattr(dn.Topology, case.primitive)
    for name in [*method.__code__.co_varnames[1 : method.__code__.co_argcount], "padding", "fill"]:
        for nonsense in NONSENSE:
            t = dn.Topology()
            try:
                method(t, **arguments | {name: nonsense}, id="bad")
                dn.Network(t, backend="reference", limits=dn.Limits(memory=1 << 24)).run()
            except dn.DualnetError as error:
                assert error.node == "bad", (name, nonsense)
            except Exception as error:
                pytest.fail(f"{name}={nonsense!r} raised {error!r}")

"""The fixed test vectors, at their stated tolerances."""

import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import dualnet as dn
from dualnet.ir.layout import DTYPES, to_memory
from frontends.topology.vectors import VECTORS


def each(section):
    return pytest.mark.parametrize("case", VECTORS[section]["cases"], ids=lambda case: case["id"])


def network(topology, backend, **options):
    return dn.Network(topology, backend=backend, **{"strict": True, "crosscheck": "off", **options})


def signs(words, count):
    """Bit `n % 32` of word `n // 32` along the last axis, as +1 or -1."""
    index = np.arange(count)
    return (words[..., index // 32] >> (index % 32).astype(np.uint32) & 1).astype(np.float32) * 2 - 1


def run_binary_convolution(case, input_words, weight_words, backend):
    t, layout = dn.Topology(), dn.Layout(case["input"], "bin", "b_fs_yx_32fp")
    weights = t.data(dn.Tensor(dn.Layout(case["weights"], "bin"), weight_words))
    settings = {name: case[name] for name in ("stride", "pad", "pad_value", "groups")}
    t.binary_convolution(
        t.input("x", layout), weights, **settings, dtype=case["out_dtype"], output_size=case["output"], id="out"
    )
    results = network(t, backend).execute({"x": dn.Tensor(layout, input_words)})
    assert list(results) == ["out"]
    assert results["out"].layout == dn.Layout(case["output"], case["out_dtype"])
    return results["out"]


@each("binary_convolution_random")
def test_binary_convolution_of_random_words(case, native_backend):
    (batch, features, height, width), shape = case["input"], case["weights"]
    rng, size = np.random.default_rng(shape), np.prod(shape)
    input_words = rng.integers(0, 1 << 32, (batch, -(-features // 32), height, width), np.uint32)
    weight_words = rng.integers(0, 1 << 32, -(-size // 32), np.uint32)

    image = signs(input_words.transpose(0, 2, 3, 1), features)
    image = np.pad(image, [(0, 0), *((p, p) for p in case["pad"]), (0, 0)], constant_values=case["pad_value"])
    patches = sliding_window_view(image, shape[2:], (1, 2))[:, :: case["stride"][0], :: case["stride"][1]]
    sums = np.tensordot(patches, signs(weight_words, size).reshape(shape), ((3, 4, 5), (1, 2, 3)))  # small, so exact

    got = run_binary_convolution(case, input_words, weight_words, native_backend)
    assert_array_equal(got.numpy(), sums.transpose(0, 3, 1, 2).astype(DTYPES[case["out_dtype"]]))


@each("binary_convolution_literal")
def test_binary_convolution_of_fixed_words(case, backend):
    for words in (case["weights_words_u32"], np.array(case["weights_words_u16"], "<u2").view("<u4")):
        got = run_binary_convolution(case, case["input_words_u32"], words, backend)
        assert got.memory().tolist() == case["expected"]


@each("reshape")
def test_reshape_keeps_memory_order(case, backend):
    layout, order = dn.Layout(case["input"], case["dtype"], case["format"]), ["bfyx".index(c) for c in case["format"]]
    t = dn.Topology()
    source = t.input("x", layout)
    if case["in_pad"]:
        source = t.reorder(source, padding=case["in_pad"])
    t.reshape(source, case["target"], padding=case["out_pad"], id="out")
    net = network(t, backend, outputs=[source, "out"])

    counter = np.arange(1, layout.size + 1)
    for pattern in [counter, counter % 2039] if case.get("large") else [counter]:
        with np.errstate(over="ignore"):
            memory = pattern.astype(DTYPES[case["dtype"]])
        results = net.execute({"x": dn.Tensor(layout, memory)})
        assert list(results) == [source, "out"]
        assert results["out"].layout == dn.Layout(case["target"], case["dtype"], case["format"], case["out_pad"])
        assert results["out"].layout.buffer_shape == tuple(case["buffer"])
        for id, shape, padding in ((source, case["input"], case["in_pad"]), ("out", case["target"], case["out_pad"])):
            margins = [(padding[0][axis], padding[1][axis]) if padding else (0, 0) for axis in order]
            expected = np.pad(memory.reshape([shape[axis] for axis in order]), margins)
            assert np.array_equal(results[id].memory(), expected.ravel())


def tensor_of(entry):
    return dn.Tensor(dn.Layout(entry["shape"], entry["dtype"], entry["format"]), entry["memory"])


def build(nodes):
    t, feeds = dn.Topology(), {}
    for node in nodes:
        rest = {name: value for name, value in node.items() if name not in ("op", "inputs")}
        if node["op"] == "input":
            feeds[t.input(node["id"], tensor_of(node).layout)] = tensor_of(node)
        elif node["op"] == "data":
            t.data(tensor_of(node), id=node["id"])
        elif node["op"] == "activation":
            t.activation(*node["inputs"], node["func"], id=node["id"])
        elif node["op"] == "concatenation":
            t.concatenation(node["inputs"], **rest)
        else:
            getattr(t, node["op"])(*node["inputs"], **rest)
    return t, feeds


@each("graphs")
@pytest.mark.parametrize("optimize", [True, False])
def test_whole_graphs(case, backend, optimize):
    t, feeds = build(case["nodes"])
    for expected, outputs in ((case["expected"], None), (folded := case.get("folds_to"), folded and list(folded))):
        if expected:
            net = network(t, backend, optimize=optimize, outputs=outputs)
            results = net.execute(feeds)
            assert list(results) == list(expected)
            for id, entry in expected.items():
                assert results[id].layout == tensor_of(entry).layout
                assert_allclose(results[id].memory(), entry["memory"], rtol=0, atol=case["atol"])
    computed = {id for step in network(t, backend, optimize=optimize).explain(feeds).steps for id in step.nodes}
    assert computed.isdisjoint(folded or ())


@each("fully_connected")
def test_fully_connected_on_every_storage_and_precision(case, backend):
    count = case["weights_shape"][0]
    shapes = {"input": case["input_shape"], "weights": case["weights_shape"], "bias": (count,)}
    x, weights, bias = (np.resize(np.float32(case[name]), shape) for name, shape in shapes.items())
    t = dn.Topology()
    t.fully_connected(t.input("x", x.shape), weights, bias, id="out")
    expected = np.resize(np.float32(case["expected"]), (1, count, 1, 1))

    device = network(t, backend).device
    for storage, precision in itertools.product(device.storages, device.precisions):
        net = network(t, backend, storage=storage, precision=precision)
        got = net.run({"x": x})["out"]
        assert got.dtype == np.float32
        assert storage in [step.storage for step in net.explain().steps if "MatMul" in step.op]
        assert_allclose(got, expected, rtol=0, atol=case["atol"][precision], err_msg=f"{storage}, {precision}")


@each("weights_ioo4i4")
def test_weights_are_packed_as_ioo4i4(case, backend):
    weights = np.float32(case["weights"]).reshape(case["weights_shape"])
    t = dn.Topology()
    t.reorder(t.input("w", weights.shape), format="ioo4i4", id="packed")
    packed = network(t, backend).execute({"w": weights})["packed"]
    assert packed.memory().tolist() == to_memory(packed.layout, weights).ravel().tolist() == case["expected"]
    assert_array_equal(packed.numpy(), weights)

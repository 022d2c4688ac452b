import numpy as np
import pytest

import dualnet as dn
from frontends.tflite.cases import ints
from frontends.tflite.files import File, Tensor, check, constant, fed, options, run, single, table
from graphs import assert_close, random


def dense_level(size):
    return table("DimensionMetadata", format=0, denseSize=size)


def sparse_level(segments, indices, vector="Int32Vector"):
    code = ["Int32Vector", "Uint16Vector", "Uint8Vector"].index(vector) + 1
    return table(
        "DimensionMetadata",
        format=1,
        arraySegmentsType=code,
        arraySegments=table(vector, values=segments),
        arrayIndicesType=code,
        arrayIndices=table(vector, values=indices),
    )


def sparse_file(shape, count, order, levels, blocked=None, dtype=np.float32):
    weights = constant(np.arange(1, count + 1).astype(dtype))
    weights.shape = shape
    weights.fields["sparsity"] = table("SparsityParameters", traversalOrder=order, blockMap=blocked, dimMetadata=levels)
    graph = File().main
    dense = graph.op("DENSIFY", [weights], out=np.dtype(dtype).name)
    dense = graph.op("DEQUANTIZE", [dense]) if dtype == np.float16 else dense
    return graph.gives(graph.op("ADD", [fed(shape), dense], options("Add")))


SPARSE = {
    "rows": ((3, 4), 3, [0, 1], [dense_level(3), sparse_level([0, 2, 2, 3], [0, 3, 1])]),
    "columns": ((3, 2), 3, [1, 0], [dense_level(2), sparse_level([0, 2, 3], [0, 2, 1], "Uint8Vector")]),
    "both": ((3, 4), 3, [0, 1], [sparse_level([0, 2], [0, 2]), sparse_level([0, 2, 3], [0, 3, 1], "Uint16Vector")]),
    "halves": ((2, 4), 3, [0, 1], [dense_level(2), sparse_level([0, 1, 3], [2, 0, 1])], None, np.float16),
    "blocks": (
        (4, 6),
        18,
        [0, 1, 2, 3],
        [dense_level(2), sparse_level([0, 1, 3], [1, 0, 1]), dense_level(2), dense_level(3)],
        [0, 1],
    ),
    "runs": ((2, 8), 8, [0, 1, 2], [dense_level(2), sparse_level([0, 1, 2], [1, 0]), dense_level(4)], [1]),
}


@pytest.mark.parametrize("name", SPARSE)
def test_sparse_weights_match_litert(name):
    check(sparse_file(*SPARSE[name]))


@pytest.mark.parametrize(
    ("count", "level", "fault"),
    [
        (3, sparse_level([0, 2, 2, 3], [0, 4, 1]), "outside its shape"),
        (3, sparse_level([0, 2, 1, 3], [0, 3, 1]), "overlap"),
        (3, sparse_level([0, 3], [0, 3, 1]), "number of segments"),
        (2, sparse_level([0, 2, 2, 3], [0, 3, 1]), "needs 12 bytes"),
        (2, dense_level(4), "fewer values"),
    ],
)
def test_damaged_sparse_weights_are_refused(count, level, fault):
    with pytest.raises(dn.DualnetError, match=fault):
        run(sparse_file((3, 4), count, [0, 1], [dense_level(3), level]))


def packed(values, bits):
    """Two's complement fields, the first in the lowest bits."""
    number = sum((int(value) % (1 << bits)) << (bits * place) for place, value in enumerate(values.flat))
    return number.to_bytes(-(-values.size * bits // 8), "little")


def assert_layer_has_weights(stored, real):
    x = random((3, real.shape[1]))
    (got,) = run(single("FULLY_CONNECTED", [fed(x), stored, None], options("FullyConnected")))
    assert_close(got, (x @ real.astype(np.float64).T).astype(np.float32))


@pytest.mark.parametrize(
    ("type", "bits", "low"), [("int8", 8, -128), ("int4", 4, -8), ("uint4", 4, 0), ("int2", 2, -2)]
)
def test_integer_weights_beside_float_activations(type, bits, low):
    values, scale, zero = ints((5, 7), low, low + (1 << bits)), np.linspace(0.1, 0.5, 5), np.arange(5) % 2
    stored = Tensor(type, values.shape, data=packed(values, bits), scale=scale, zero=zero)
    assert_layer_has_weights(stored, (values - zero[:, None]) * scale[:, None])


def test_four_bit_fields_are_in_the_order_that_litert_reads():
    values = ints((3, 5), -8, 8)
    check(single("DEQUANTIZE", [Tensor("int4", values.shape, data=packed(values, 4), scale=0.5)], version=6))


def test_bfloat16_weights():
    real = ints((5, 6)).astype(np.float32) / 8
    assert_layer_has_weights(Tensor("bfloat16", real.shape, data=real.view(np.uint16)[:, 1::2].tobytes()), real)


@pytest.mark.parametrize(("block", "last_op"), [(4, "Gather"), (16, "BlockGather")])
def test_weights_quantised_in_blocks(block, last_op):
    values, scales, graph = ints((3, 2 * block), -8, 8), random((3, 2), np.float16), File().main
    details = table("BlockwiseQuantization", scales=graph.add(scales), zeroPoints=-1, blockSize=block)
    quantization = table("QuantizationParameters", detailsType=2, details=details)
    stored = Tensor("int4", values.shape, data=packed(values, 4), fields={"quantization": quantization})
    file = graph.gives(graph.op("EMBEDDING_LOOKUP", [fed(np.array([2, 0], np.int32)), stored]))
    assert_close(*run(file), (values * scales.astype(np.float32).repeat(block, 1))[[2, 0]].astype(np.float32))
    assert dn.load(file.content(), backend="reference").explain(file.feeds).steps[-1].op == last_op


def test_weights_behind_the_tables():
    weights = random((4,), seed=1)
    file = single("ADD", [fed((4,)), weights], options("Add"))
    buffer = file.model.buffers[file.main.table.tensors[1].buffer]
    buffer.data, buffer.offset, buffer.size = None, 4097, weights.nbytes  # not even aligned
    net = dn.load(file.content().ljust(4097, b"\0") + weights.tobytes(), backend="reference")
    assert_close(*net.run(file.feeds).values(), random((4,)) + weights)
    with pytest.raises(dn.DualnetError, match="truncated"):
        dn.load(file.content(), backend="reference")

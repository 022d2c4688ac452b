"""Ops that are easily misread, against their formulas in float64.

Nothing here depends on the installed onnx's bodies or cases, so `make test-oldest` runs it under the oldest one too.
"""

import numpy as np
import pytest
from onnx import TensorProto, helper

import dualnet as dn
from dualnet.errors import UnsupportedError
from frontends.onnx.build import agree, describe, floats, ints, model, node, run, single, sweep
from graphs import assert_close, random


def softmax(scores):
    """A row without keys has no weights."""
    powers = np.exp(scores)
    return powers / np.maximum(powers.sum(-1, keepdims=True), 1e-300)


def flat(x):
    return x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1)


ATTENTIONS = sweep(
    40,
    shared=[1, 2, 4],
    past=[0, 3],
    causal=[0, 1],
    mask=[None, "bool", "float", "short"],
    cap=[0.0, 2.0],
    scale=[None, 0.3],
    shown=[0, 1, 2, 3],
    rank=[3, 4],
)


@pytest.mark.parametrize("case", ATTENTIONS, ids=describe)
def test_attention(case):
    shared, past, count, kind = case["shared"], case["past"], case["past"] + 5, case["mask"]
    q, k, v = random((2, 4, 3, 8)), random((2, 4 // shared, count, 8)), random((2, 4 // shared, count, 6))
    mask = kind and random((2, 1, 3, count - (kind == "short")), np.bool_ if kind == "bool" else np.float32)
    bias = np.full((2, 1, 3, count), -np.inf if kind else 0.0)
    if kind:
        mask[1, 0, 1] = False if kind == "bool" else -np.inf
        bias[..., : mask.shape[-1]] = np.where(mask, 0, -np.inf) if kind == "bool" else mask
    bias += np.where(np.tri(3, count, past if case["causal"] else count), 0, -np.inf)
    scores = q.astype(np.float64) @ k.repeat(shared, 1).swapaxes(2, 3) * (case["scale"] or 8**-0.5)
    capped = np.tanh(scores / 2) * 2 if case["cap"] else scores
    stages = [scores, capped, capped + bias, softmax(capped + bias)]
    y = stages[3] @ v.repeat(shared, 1)

    new, old = [q, k[:, :, past:], v[:, :, past:]], [k[:, :, :past], v[:, :, :past]] if past else []
    attributes = {"is_causal": case["causal"], "softcap": case["cap"], "qk_matmul_output_mode": case["shown"]}
    attributes |= {"scale": case["scale"]} if case["scale"] else {}
    if case["rank"] == 3:
        new, y, attributes = map(flat, new), flat(y), attributes | {"q_num_heads": 4, "kv_num_heads": 4 // shared}
    operands, expected = [*new, mask, *old], [y, k, v, stages[case["shown"]]]
    for outputs in (1, 4):
        results = run(*single("Attention", *operands, fed=6, outputs=outputs, opset=24, **attributes))
        for got, want in zip(results, expected[:outputs], strict=True):
            assert_close(got, want.astype(np.float32))


@pytest.mark.parametrize("case", sweep(12, interleaved=[0, 1], turned=[0, 4], rank=[3, 4], ids=[0, 1]), ids=describe)
def test_rotary_embedding(case):
    x, turned, positions = random((2, 3, 5, 8)), case["turned"] or 8, np.arange(10).reshape(2, 5) * 3 % 7
    angles = random((7, turned // 2))
    parts = np.s_[..., 0:turned:2], np.s_[..., 1:turned:2]
    real, imaginary = parts if case["interleaved"] else (np.s_[..., : turned // 2], np.s_[..., turned // 2 : turned])
    product, y = (x[real] + 1j * x[imaginary]) * np.exp(1j * angles[positions][:, None].astype(np.float64)), x.copy()
    y[real], y[imaginary] = product.real, product.imag
    tables = [f(angles if case["ids"] else angles[positions]) for f in (np.cos, np.sin)] + [positions] * case["ids"]
    x, y = (flat(x), flat(y)) if case["rank"] == 3 else (x, y)
    attributes = {"interleaved": case["interleaved"], "rotary_embedding_dim": case["turned"], "num_heads": 3}
    assert_close(run(*single("RotaryEmbedding", x, *tables, fed=4, opset=23, **attributes))[0], y)


@pytest.mark.parametrize("size", [(1, 1, 3, 4), (2, 3, 1, 5), (1, 1, 1, 1), (1, 2, 2, 3, 4), (3, 1, 2, 1, 2)])
@pytest.mark.parametrize("aligned", [0, 1])
def test_affine_grid(size, aligned):
    theta = random((size[0], len(size) - 2, len(size) - 1))
    axes = [np.linspace(-1, 1, n) if aligned else (2 * np.arange(n) + 1) / n - 1 for n in size[2:]]
    places = np.stack([*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(size[2:])], -1)
    (got,) = run(*single("AffineGrid", theta, ints(*size), align_corners=aligned))
    assert_close(got, np.einsum("nij,...j->n...i", theta, places).astype(np.float32))


@pytest.mark.parametrize(("length", "count"), [(1, 5), (1, 1), (4, 4), (3, 5), (5, 3)])
@pytest.mark.parametrize("padded", [0, 2])
def test_unidirectional_attention(length, count, padded):
    q, (k, v), mask = random((2, length, 8)), random((2, 2, count, 8)), np.ones((2, count), np.int32)
    q *= not padded  # or else the penalty of 10,000 rounds the scores
    mask[0, :padded] = 0
    operands = q, k, v, None, mask if padded else None
    agree(*single("com.microsoft.MultiHeadAttention", *operands, fed=5, num_heads=2, unidirectional=1))


def test_a_fused_sum_of_halves_may_exceed_a_half(backend):
    x, skip = np.float16([[[40000, -300, 8, 900]]]), np.float16([[[30000, 20, -5, 100]]])
    total = x.astype(np.float64) + skip
    total -= total.mean()
    (got,) = run(*single("com.microsoft.SkipLayerNormalization", x, skip, np.ones(4, np.float16), fed=2), backend)
    assert_close(got, (total / np.sqrt((total**2).mean())).astype(np.float16), 1e-3)


def test_embeddings_of_halves_may_add_up_to_more_than_a_half():
    words, places, gain = (
        np.float16([[40000, -300, 8, 900]]),
        np.float16([[30000, 20, -5, 100]]),
        np.ones(4, np.float16),
    )
    total = words.astype(np.float64) + places
    layer = single("com.microsoft.EmbedLayerNormalization", np.int32([[0]]), None, words, places, None, gain, 0 * gain)
    assert_close(run(*layer)[0][0], ((total - total.mean()) / total.std()).astype(np.float16), 1e-3)


@pytest.mark.parametrize("op", ["Gemm", "com.microsoft.FusedMatMul"])
def test_a_product_of_halves_may_exceed_a_half_before_it_is_scaled(op):
    x, weights = random((3, 8), np.float16) * 300, random((8, 4), np.float16) * 300
    want = (x.astype(np.float64) @ weights / 1024).astype(np.float16)
    assert_close(run(*single(op, x, weights, alpha=1 / 1024))[0], want, 1e-3)


@pytest.mark.parametrize("mode", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
@pytest.mark.parametrize("coordinates", ["half_pixel", "asymmetric", "align_corners"])
def test_nearest_resize_decides_ties_by_the_exact_ratio(mode, coordinates):
    for before, after in ((20, 6), (14, 19), (10, 15), (22, 13), (6, 20), (49, 14), (3, 147), (26, 11)):
        at = np.arange(after)
        top, bottom = {
            "half_pixel": ((2 * at + 1) * before - after, 2 * after),
            "asymmetric": (2 * at * before, 2 * after),
            "align_corners": (2 * at * (before - 1), 2 * (after - 1)),
        }[coordinates]
        shifts = {"floor": 0, "ceil": bottom - 1, "round_prefer_ceil": bottom // 2}
        nearest = (top + shifts.get(mode, bottom // 2 - 1)) // bottom
        attributes = {"nearest_mode": mode, "coordinate_transformation_mode": coordinates}
        (got,) = run(*single("Resize", floats(*range(before)), None, None, ints(after), **attributes))
        np.testing.assert_array_equal(got, nearest.clip(0, before - 1))


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_loops_counter_has_the_shape_that_its_body_declares(shape):
    declare, x = helper.make_tensor_value_info, random((3, 2))
    inputs = [declare("turn", TensorProto.INT64, shape), declare("go", TensorProto.BOOL, ())]
    outputs = [declare("on", TensorProto.BOOL, ()), declare("item", TensorProto.FLOAT, None)]
    body = helper.make_graph([node("Identity", "go", "on"), node("Gather", "x,turn", "item")], "body", inputs, outputs)
    loop = model([node("Loop", "count,", body=body)], {"x": x}, constants={"count": np.int64(3)})
    np.testing.assert_array_equal(run(loop, {"x": x})[0], x.reshape(3, *shape, 2), strict=True)


@pytest.mark.parametrize("size", [20, 21, 600, 1024, 1202])
@pytest.mark.parametrize("onesided", [0, 1])
def test_the_first_and_middle_bins_of_a_real_signal_are_real(backend, size, onesided):
    x, window = random((1, 2 * size)) - 1, np.hanning(size).astype(np.float32)
    frames = np.lib.stride_tricks.sliding_window_view(x.astype(np.float64), size, 1)[:, :: size // 2] * window
    want = (np.fft.rfft if onesided else np.fft.fft)(frames)
    (got,) = run(*single("STFT", x, np.int64(size // 2), window, onesided=onesided), backend)
    assert_close(got, np.stack([want.real, want.imag], -1).astype(np.float32), 1e-5)
    imaginary = got[:, :, [0] if size % 2 else [0, size // 2], 1]
    assert not imaginary.any()
    assert not np.signbit(imaginary).any()


@pytest.mark.parametrize(
    ("op", "opset", "operands", "attributes"),
    [
        ("Add", 6, 2, {"broadcast": 1}),
        ("Reshape", 4, 1, {"shape": [4]}),
        ("Cast", 5, 1, {"to": "FLOAT"}),
        ("Concat", 3, 2, {}),
        ("Upsample", 6, 1, {"width_scale": 2.0, "height_scale": 2.0}),
        ("Attention", 22, 3, {}),
        ("SoftmaxCrossEntropyLoss", 11, 2, {}),
    ],
)
def test_an_op_that_is_refused_for_its_opset_says_so(op, opset, operands, attributes):
    with pytest.raises(UnsupportedError, match=rf"{op} of opset {opset} \(the oldest known is"):
        dn.load(single(op, *random((operands, 1, 1, 2, 2)), opset=opset, **attributes)[0])

"""The com.microsoft ops of decoders, against ONNX Runtime."""

import numpy as np
import pytest

import dualnet as dn
from frontends.onnx.build import agree, assert_all_close, describe, load, model, node, peer, run, single, sweep
from graphs import random

HEADS, GROUPS, DEPTH = 4, 2, 32
ANGLES = random((40, DEPTH // 2)) * 3
STEPS = {  # new tokens, the rows of the past, and each sequence's length after the step
    "prompt": (6, 0, [6, 6]),
    "padded prompt": (6, 0, [6, 3]),
    "prompt into a roomy cache": (6, 11, [6, 4]),
    "token": (1, 9, [10, 10]),
    "padded token": (1, 9, [10, 4]),
    "token into a roomy cache": (1, 20, [7, 10]),
    "next piece": (5, 9, [14]),
}


def cases(count, **choices):
    return pytest.mark.parametrize("case", sweep(count, **choices), ids=describe)


def grouped(step, packed=False, turned=0, positions=False, bias=False, dtype="f", **attributes):
    new, past, lengths = STEPS[step]
    batch, total = len(lengths), max(lengths)
    parts = [random((batch, new, count * DEPTH), dtype, seed) for seed, count in enumerate((HEADS, GROUPS, GROUPS))]
    inputs = [np.concatenate(parts, 2), None, None] if packed else parts
    inputs += [random((batch, GROUPS, past, DEPTH), dtype, seed) for seed in (3, 4)]
    inputs += [np.int32(lengths) - 1, np.int32(total)]
    inputs += [f(ANGLES[:, : turned // 2]).astype(dtype) if turned else None for f in (np.cos, np.sin)]
    inputs += [np.arange(batch * new).reshape(batch, new) * 2 + 3 if positions and turned else None]
    inputs += [random((batch, 1, new, total), dtype) if bias else None]
    attributes |= {"num_heads": HEADS, "kv_num_heads": GROUPS, "do_rotary": int(turned > 0)}
    return single("com.microsoft.GroupQueryAttention", *inputs, fed=7, outputs=3, **attributes)


@cases(
    60,
    step=list(STEPS),
    packed=[False, True],
    turned=[0, 16, 32],
    rotary_interleaved=[0, 1],
    positions=[False, True],
    bias=[False, True],
    local_window_size=[-1, 1, 3],
    softcap=[0.0, 1.5],
    scale=[0.0, 0.4],
)
def test_group_query_attention(case):
    proto, feeds = grouped(**case)
    got, want = run(proto, feeds), peer(proto, feeds)
    for sequence, length in enumerate(STEPS[case["step"]][2] if case["local_window_size"] > 0 else ()):
        got[0][sequence, length:] = want[0][sequence, length:] = 0  # the peer's own kernels differ on such padding
    assert_all_close(got, want)


@pytest.mark.parametrize("step", ["padded prompt", "padded token"])
def test_group_query_attention_is_one_step_beside_its_lengths_and_angles(step):
    proto, feeds = grouped(step, packed=True, turned=32)
    with load(proto, "cpu", strict=True) as net:
        got, steps = list(net.run(feeds).values()), net.explain(feeds).steps
    assert_all_close(got, peer(proto, feeds))
    assert [step.op for step in steps if "f32" in step.result] == ["Gather", "Gather", "Attention"]


@pytest.mark.parametrize(
    ("lengths", "message"), [([10, 11], "does not fit its key-value cache"), ([10], "2 sequences")]
)
def test_lengths_that_do_not_suit_the_cache_are_an_error(lengths, message):
    proto, feeds = grouped("token")
    with pytest.raises(dn.DualnetError, match=message):
        run(proto, feeds | {"x5": np.int32(lengths) - 1})


@pytest.mark.parametrize("capacity", [4, 7])
def test_a_cache_of_the_windows_size_evicts_as_onnx_runtimes_does(capacity):
    attributes = {"num_heads": HEADS, "kv_num_heads": GROUPS, "local_window_size": 4, "sliding_window_cache": 1}
    caches, total = [np.zeros((1, GROUPS, capacity, DEPTH), "f")] * 2, 0
    for new in (9, 1, 1, 1, 1, 3, 10):
        total += new
        inputs = random((1, new, (HEADS + 2 * GROUPS) * DEPTH), seed=total), None, None, *caches
        inputs += np.int32([total - 1]), np.int32(total), np.cos(ANGLES), np.sin(ANGLES)
        step = single("com.microsoft.GroupQueryAttention", *inputs, fed=7, outputs=3, do_rotary=1, **attributes)
        held = (
            total if total <= capacity else capacity - (capacity - total) % (capacity - 3)
        )  # the rest is not specified
        (y, *caches), (want, *theirs) = run(*step, "cpu", strict=True), peer(*step)
        assert_all_close([y, *(x[:, :, :held] for x in caches)], [want, *(x[:, :, :held] for x in theirs)])


def test_a_cache_of_a_fixed_size_in_the_standards_ops():
    nodes = [node("TensorScatter", f"past_{x},{x},places", f"all_{x}") for x in "kv"]
    nodes.append(node("Attention", "q,all_k,all_v,,,,lengths", is_causal=1))
    feeds = {x: random((2, HEADS if x == "q" else GROUPS, 2, DEPTH), seed=ord(x)) for x in "qkv"}
    feeds |= {f"past_{x}": random((2, GROUPS, 70, DEPTH), seed=ord(x)) for x in "kv"}
    feeds |= {"places": np.array([65, 3]), "lengths": np.array([67, 5])}
    agree(model(nodes, feeds, "y,all_k,all_v", opset=24), feeds, "cpu", strict=True)


def key_mask(form, length, count):
    flags = random((2, length, count), np.bool_).astype(np.int32)
    flags[:, :, 0] = 1
    return {
        None: None,
        "ends": np.int32([count, 2]),
        "ends and starts": np.int32([count, count - 1, 1, 0]),
        "keys": flags[:, 0],
        "pairs": flags,
    }[form]


@cases(
    30,
    length=[1, 3],
    past=[None, 0, 4],
    mask=[None, "ends", "ends and starts", "keys", "pairs"],
    bias=[False, True],
    unidirectional=[0, 1],
)
def test_attention_with_a_past(case):
    length, count = case["length"], case["length"] + (case["past"] or 0)
    past = None if case["past"] is None else random((2, 2, 2, case["past"], 4))
    bias = random((1, 2, length, count)) if case["bias"] and past is None else None
    inputs = (
        random((2, length, 6)),
        random((6, 24)) / 3,
        random((24,)),
        key_mask(case["mask"], length, count),
        past,
        bias,
    )
    attributes = {"num_heads": 2, "unidirectional": case["unidirectional"]}
    agree(*single("com.microsoft.Attention", *inputs, fed=6, outputs=2, **attributes))


@cases(
    40,
    length=[1, 3],
    keys=["own", "past", "cross", "split"],
    mask=[None, "ends", "keys", "pairs"],
    bias=[False, True],
    offsets=[False, True],
    unidirectional=[0, 1],
)
def test_multi_head_attention(case):
    length, kind = case["length"], case["keys"]
    new = length if kind in ("own", "past") else 5
    count = new + 4 * (kind == "past")
    k, v = (random((2, 2, new, 4) if kind == "split" else (2, new, 8), seed=seed) for seed in (1, 2))
    past = [random((2, 2, 4, 4), seed=seed) if kind == "past" else None for seed in (3, 4)]
    offsets, bias = random((24,)) if case["offsets"] else None, random((2, 1, length, count)) if case["bias"] else None
    inputs = random((2, length, 8)), k, v, offsets, key_mask(case["mask"], length, count), bias, *past
    attributes = {"num_heads": 2, "unidirectional": case["unidirectional"] * (new == length)}
    agree(
        *single("com.microsoft.MultiHeadAttention", *inputs, fed=8, outputs=1 if kind == "split" else 3, **attributes)
    )


def test_forms_that_only_a_gpu_takes_in_onnx_runtime():
    """Each must give what the plain form gives there."""
    parts, flags = [random((2, 3, 2, 4), seed=seed) for seed in range(3)], key_mask("pairs", 5, 5)
    q, k, v = (part.reshape(2, 3, 8) for part in parts)

    def attention(*inputs):
        return single("com.microsoft.MultiHeadAttention", *inputs, fed=5, num_heads=2)

    for form, plain in [
        ([np.stack(parts, 3)], [q, k, v]),
        ([q, np.stack(parts[1:], 3)], [q, k, v]),
        ([q, k, v, None, np.int32([3, 2, 0, 3, 6, 0, 3, 6])], [q, k, v, None, np.int32([3, 2])]),
        ([q, k, v, None, flags[:, None]], [q, k, v, None, flags[:, :3, :3]]),
    ]:
        assert_all_close(run(*attention(*form)), peer(*attention(*plain)))


@cases(12, rank=[3, 4], turned=[0, 16], interleaved=[0, 1], first=[False, True])
def test_rotary_embedding(case):
    x = random((2, 5, 3 * DEPTH) if case["rank"] == 3 else (2, 3, 5, DEPTH))
    positions = np.array([7]) if case["first"] else np.arange(10).reshape(2, 5) * 3
    tables = [f(ANGLES[:, : (case["turned"] or DEPTH) // 2]) for f in (np.cos, np.sin)]
    attributes = {"rotary_embedding_dim": case["turned"], "num_heads": 3 * bool(case["turned"])}
    agree(
        *single(
            "com.microsoft.RotaryEmbedding", x, positions, *tables, fed=2, interleaved=case["interleaved"], **attributes
        )
    )


@pytest.mark.parametrize("bias", [None, random((8,))])
def test_skip_rms_norm(bias):
    inputs = random((2, 3, 8)), random((2, 3, 8), seed=1), random((8,), seed=2), bias
    agree(*single("com.microsoft.SkipSimplifiedLayerNormalization", *inputs, fed=2, outputs=4, epsilon=0.1))

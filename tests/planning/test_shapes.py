"""A network meets new shapes without reloading, and keeps a bounded set of plans."""

import gc

import numpy as np

from dualnet.ir.constant import Constant
from dualnet.planning.segments import MAX_PLANS
from frontends.onnx.build import ints, load, model, node, single
from graphs import assert_close, random

W = random((24, 24)) / 5


def attention_model():
    """With the shape arithmetic that exporters leave."""
    nodes = [
        node("MatMul", "x,w", "h"),
        node("Shape", "h", "shape"),
        node("Slice", "shape,zero,two", "leading"),
        node("Concat", "leading,heads", "split", axis=0),
        node("Reshape", "h,split", "parts"),
        node("Transpose", "parts", "q", perm=[0, 2, 1, 3]),
        node("Transpose", "parts", "k", perm=[0, 2, 3, 1]),
        node("MatMul", "q,k", "scores"),
        node("Softmax", "scores", "shares"),
        node("MatMul", "shares,q"),
    ]
    return model(nodes, {"x": W}, "y", {"w": W, "zero": ints(0), "two": ints(2), "heads": ints(3, 8)})


def attention(x):
    q = (x.astype(np.float64) @ W).reshape(*x.shape[:2], 3, 8).swapaxes(1, 2)
    powers = np.exp(q @ q.swapaxes(2, 3))
    return np.float32(powers / powers.sum(3, keepdims=True) @ q)


def test_changing_shapes_stay_right_on_real_kernels(backend):
    with load(attention_model(), backend, strict=True) as net:
        for shape in [(1, 5), (3, 1), (2, 33), (0, 4), (1, 0), (1, 5)]:
            x = random((*shape, 24))
            assert_close(net.run({"x": x})["y"], attention(x), 1e-5)


def test_a_new_plan_reads_no_weights_again(native_backend, monkeypatch):
    with load(attention_model(), native_backend) as net:
        net.run({"x": random((2, 20, 24))})
        shapes, array = [], Constant.array
        monkeypatch.setattr(Constant, "array", lambda self: shapes.append(self.shape) or array(self))
        net.run({"x": random((1, 21, 24))})
    assert shapes
    assert W.shape not in shapes


def test_plans_are_reused_and_old_ones_are_freed(plans):
    with load(attention_model()) as net:
        for length in range(1, 3 * MAX_PLANS):
            for repeated in (length, 1):
                net.run({"x": random((1, repeated, 24))})
        gc.collect()
        assert len(plans) == 3 * MAX_PLANS - 1
        assert sum(plan() is not None for plan in plans) <= MAX_PLANS + 16  # the hot path keeps a few


def test_a_fed_shape_is_followed(backend, plans):
    proto, _ = single("Reshape", W, ints(0, 0), fed=2)
    with load(proto, backend) as net:
        for shape in [(2, 288), (288, 2), (2, 288)]:
            assert_close(net.run({"x0": W, "x1": ints(*shape)})["y0"], W.reshape(shape))
    assert len(plans) == (2 if backend == "reference" else 1)


def test_a_model_of_many_segments_keeps_all_their_plans(plans):
    count = 2 * MAX_PLANS
    nodes = [node("Compress", f"x{i},keep", f"x{i + 1}") for i in range(count)]
    with load(model(nodes, {"x0": W}, f"x{count}", {"keep": np.ones(24, bool)})) as net:
        for _ in range(2):
            assert_close(net.run({"x0": W[0]})[f"x{count}"], W[0])
    assert len(plans) == count + 1

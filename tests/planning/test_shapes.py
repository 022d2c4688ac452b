"""A network meets new shapes without reloading, and keeps a bounded set of plans."""

import gc

import numpy as np
import pytest
from onnx import numpy_helper

from dualnet.ir.constant import Constant
from dualnet.planning import runner
from dualnet.planning.segments import MAX_PLANS
from frontends.onnx.build import ints, load, model, node, peer, single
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


def test_the_sum_of_a_repeated_integer_follows_the_sizes(backend):
    fill = numpy_helper.from_array(ints(3))
    nodes = [node("Shape", "x", "s"), node("ConstantOfShape", "s", "c", value=fill), node("ReduceSum", "c,axes", "y")]
    with load(model(nodes, {"x": random((4, 5, 2))}, "y", {"axes": ints(1, 2)}), backend) as net:
        for shape in [(4, 5, 2), (7, 3, 2), (1, 1, 2), (2, 0, 2)]:
            want = np.full(shape, 3).sum((1, 2), keepdims=True)
            np.testing.assert_array_equal(net.run({"x": random(shape)})["y"], want, strict=True)


def test_a_size_that_each_layer_uses_twice_is_planned_at_once(native_backend):
    """There are 2^40 ways from the last layer's length back to the input's."""
    nodes, constants = [], {"zero": ints(0), "end": ints(1 << 62), "two": ints(2), "three": ints(3), "w": W[:9]}
    for layer in range(40):
        nodes += [node("Slice", f"x{layer},zero,end,zero,{step}", f"{step}{layer}") for step in ("two", "three")]
        nodes.append(node("Concat", f"two{layer},w,three{layer}", f"x{layer + 1}", axis=0))
    with load(model(nodes, {"x0": W}, "x40", constants), native_backend) as net:
        for length in (100, 123):
            x = want = random((length, 24))
            for _ in range(40):
                want = np.concatenate([want[::2], W[:9], want[::3]])
            assert_close(net.run({"x0": x})["x40"], want)


def test_a_fed_shape_is_followed(backend, plans):
    proto, _ = single("Reshape", W, ints(0, 0), fed=2)
    with load(proto, backend) as net:
        for shape in [(2, 288), (288, 2), (2, 288)]:
            assert_close(net.run({"x0": W, "x1": ints(*shape)})["y0"], W.reshape(shape))
    assert len(plans) == (2 if backend == "reference" else 1)


def test_a_model_of_many_segments_keeps_all_their_plans(plans):
    count = 2 * MAX_PLANS
    masks = [node("Greater", f"x{i},least", f"keep{i}") for i in range(count)]
    nodes = masks + [node("Compress", f"x{i},keep{i}", f"x{i + 1}") for i in range(count)]
    with load(model(nodes, {"x0": W}, f"x{count}", {"least": np.float32(-99)})) as net:
        for _ in range(2):
            assert_close(net.run({"x0": W.ravel()})[f"x{count}"], W.ravel())
    assert len(plans) == count + 1


def test_one_plan_serves_a_range_and_explain_says_which(native_backend, plans):
    with load(attention_model(), native_backend) as net:
        for shape in [(2, 50), (3, 3), (8, 24), (24, 8), (5, 130)]:
            x = random((*shape, 24))
            assert_close(net.run({"x": x})["y"], attention(x), 1e-5)
        assert len(plans) == (3 if net.device.type == "gpu" else 1)  # a GPU has one for each class of tile
        assert "a plan serves x: a x b x 24 where a >= 2, b >= 2" in str(net.explain({"x": x}))
        assert net.explain({"x": x[:1, :1]}).serves == ("x: 1x1x24",)
        assert all(step.seconds for step in net.profile({"x": x}).steps)
        assert net.crosscheck({"x": x}).ok


def causal_model():
    nodes = [
        node("Shape", "x", "n", end=1),
        node("Concat", "n,n", "square", axis=0),
        node("ConstantOfShape", "square", "zeros"),
        node("Add", "zeros,one", "ones"),
        node("Trilu", "ones", "mask", upper=0),
        node("MatMul", "mask,x"),
    ]
    return model(nodes, {"x": W}, "y", {"one": np.float32(1)})


@pytest.mark.filterwarnings("ignore:tuning stopped")
@pytest.mark.parametrize("options", [{}, {"tuning": "tune_and_cache", "tuning_seconds": 1e-6}], ids=["ranges", "exact"])
def test_memory_follows_the_largest_request_and_not_the_history(options, plans, tmp_path):
    """Tuning plans for exact shapes, so each plan folds a mask of 16 MB."""
    with load(causal_model(), "cpu", **options, **{"tuning_file": tmp_path / "t.json"} if options else {}) as net:
        for length in range(2048, 2036, -1):
            x = np.ones((length, 2), np.float32)
            assert_close(net.run({"x": x})["y"], x.cumsum(0))
        gc.collect()
        kept = [plan() for plan in plans if plan()]
        assert sum(x.nbytes for plan in kept for step in plan.graph.nodes for x in step.inputs if x.constant) < (
            70 << 20 if options else 100
        )


def test_other_image_sizes_need_no_plan_and_so_no_compiler(native_backend, monkeypatch):
    proto = model(
        [
            node("Conv", "x,w", "a", pads=[1] * 4),
            node("MaxPool", "a", "b", kernel_shape=[2, 2], strides=[2, 2]),
            node("Conv", "b,w", "c", pads=[1] * 4),
            node("GlobalAveragePool", "c"),
        ],
        {"x": W},
        constants={"w": random((32, 32, 3, 3)) / 17},
    )
    with load(proto, native_backend) as net:
        net.run({"x": random((2, 32, 6, 6))})
        if net.device.type != "gpu":
            monkeypatch.setattr(runner, "Plan", None)
        for shape in [(3, 32, 7, 90), (2, 32, 33, 33), (4, 32, 120, 17)]:
            want = peer(proto, {"x": random(shape)})[0]
            assert_close(net.run({"x": random(shape)})["y"], want, 1e-4)

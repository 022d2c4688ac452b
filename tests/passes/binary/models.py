"""Binarised ONNX models as exporters spell them, and their answers in float."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import dualnet as dn


class Model:
    """Builds a graph on the input "x". Each method returns its result's name, which is also its node's."""

    def __init__(self, shape, seed=0):
        self.rng = np.random.default_rng(seed)
        self.x = self.rng.integers(-3, 4, shape).astype(np.float32)  # whole numbers, so that zeros are common
        self.nodes, self.constants = [], []

    def __call__(self, op, *inputs, **attributes):
        name = f"{op}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, [self._name(x) for x in inputs], [name], name, **attributes))
        return name

    def _name(self, x):
        if isinstance(x, str):
            return x
        array = np.asarray(x)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def signs(self, *shape):
        return self.rng.choice([-1.0, 1.0], shape)

    def scales(self, *shape):
        """Powers of two of either sign, with which float32 sums are exact in any order."""
        return self.signs(*shape) * 2.0 ** self.rng.integers(-2, 2, shape)

    def step(self, x, level=0.0):
        return self("Where", self("Greater", x, level), 1.0, -1.0)

    def conv(self, x, features, out, size=3, scaled=False, group=1, **attributes):
        weights = self.signs(out, features // group, size, size) * (self.scales(out, 1, 1, 1) if scaled else 1)
        return self("Conv", x, weights, group=group, **attributes)

    def batch_norm(self, x, features):
        """With whole means and no offset for half the features, its results are often exactly zero."""
        offsets = self.rng.integers(-4, 5, features) * self.rng.integers(0, 2, features) / 4
        means, variances = self.rng.integers(-3, 4, features) * 1.0, np.full(features, 3.0)
        return self("BatchNormalization", x, self.scales(features), offsets, means, variances, epsilon=1.0)

    def proto(self, *outputs):
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, self.x.shape)
        results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "binary", [x], results, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)

    def check(self, *outputs, **options):
        """Assert that we give the very answers of ONNX Runtime's float kernels, and return our plan's steps."""
        model, settings = self.proto(*outputs), onnxruntime.SessionOptions()
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        settings.intra_op_num_threads = 1
        wanted = onnxruntime.InferenceSession(model.SerializeToString(), settings).run(None, {"x": self.x})
        with dn.load(model, crosscheck="off", strict=True, **options) as net:
            for got, want in zip(net.run({"x": self.x}).values(), wanted, strict=True):
                np.testing.assert_array_equal(got, want, strict=True)
            return net.explain().steps


def ops(steps):
    """What each step does, without its epilogue and without copies."""
    return [step.op.split("+")[0] for step in steps if step.op != "copy"]


SPELLINGS = {
    "greater": lambda m, x: m.step(x),
    "greater_or_equal": lambda m, x: m("Where", m("GreaterOrEqual", x, 0.0), 1.0, -1.0),
    "less": lambda m, x: m("Where", m("Less", x, 0.0), -1.0, 1.0),
    "less_or_equal_negated": lambda m, x: m("Where", m("LessOrEqual", x, 1.0), 0.5, -0.5),
    "not": lambda m, x: m("Where", m("Not", m("Less", x, 0.0)), 2.0, -2.0),
    "cast": lambda m, x: m("Sub", m("Mul", m("Cast", m("Greater", x, 0.0), to=TensorProto.FLOAT), 2.0), 1.0),
    "zero_or_one": lambda m, x: m("Cast", m("Greater", x, 0.0), to=TensorProto.FLOAT),
    "integers": lambda m, x: m("Cast", m("Where", m("Greater", x, 0.0), 1, -1), to=TensorProto.FLOAT),
    "sign": lambda m, x: m("Sign", x),
    "scaled_sign": lambda m, x: m("Mul", m("Sign", x), -0.25),
    "sign_of_sign": lambda m, x: m("Sign", m("Add", m("Sign", x), 0.1)),
    "clipped_sign": lambda m, x: m("Sign", m("Clip", x, -1.0, 1.0)),
}


def random_chain(seed):
    """A few binary layers of any geometry, with all that may stand between them. Returns the model and its output."""
    rng = np.random.default_rng(seed)
    widths = [3, 8, 17, 32, 40, 64, 70, 96, 128, 136]
    features, image = int(rng.choice(widths)), rng.integers(5, 13, 2)
    m = Model((int(rng.integers(1, 4)), features, *image.tolist()), seed)
    x = "x"
    for _ in range(rng.integers(2, 5)):
        spelling = rng.choice(list(SPELLINGS))
        signs, shortcut = SPELLINGS[spelling](m, x), x
        if rng.random() < 0.15 and image.min() > 2:
            signs, image, shortcut = m("MaxPool", signs, kernel_shape=[2, 2]), image - 1, None
        out = int(rng.choice([features, *rng.choice(widths, 2)]))
        group = int(rng.choice([1, 1, 1, *(g for g in (2, 4) if features % g == out % g == 0 and features >= 4 * g)]))
        size, stride, dilation = int(rng.choice([1, 2, 3, 3])), rng.choice([1, 1, 1, 2], 2), rng.choice([1, 1, 2], 2)
        span = (size - 1) * dilation + 1
        before = rng.integers(0, span + 1)
        after = np.maximum(rng.integers(0, span), span - image - before)
        if keeps_shape := rng.random() < 0.4:
            stride, before, after = np.ones(2, int), span // 2, (span - 1) // 2
        pads = [*before.tolist(), *after.tolist()]
        if rng.random() < 0.5 and spelling in ("greater", "less", "sign", "cast"):
            signs, pads = m("Pad", signs, [0, 0, *pads[:2], 0, 0, *pads[2:]], rng.choice([-1.0, 0.0, 1.0])), [0] * 4
        geometry = {"pads": pads, "strides": stride.tolist(), "dilations": dilation.tolist()}
        x = m.conv(signs, features, out, size, rng.random() < 0.5, group, **geometry)
        image = (image + before + after - span) // stride + 1
        if keeps_shape and shortcut and out == features:
            x = m("Add", x, shortcut)
        if rng.random() < 0.25 and image.min() > 2:
            x, image = m("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), (image - 1) // 2 + 1
        if rng.random() < 0.2:
            x = m("Relu", x)
        features = out
        if rng.random() < 0.6:
            x = m.batch_norm(x, features)
    if rng.random() < 0.4:
        x = m("MatMul", m.step(m("Flatten", x)), m.signs(features * int(image.prod()), 10))
    return m, x

"""Random ONNX graphs of free sizes, with shape arithmetic as exporters write it, and series of requests for them."""

from unittest import mock

import numpy as np

import dualnet as dn
from dualnet.errors import InputError
from dualnet.reference import Reference
from frontends.onnx.build import assert_all_close, declare, ints, load, model, node

EDGES = [0, 1, 1, 2, 2, 3, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 24, 25, 31, 32, 33, 47, 48, 49, 63, 64, 65]
"""Both sides of the tiles' edges, and the graphs' own fixed sizes."""
INT_MAX = np.iinfo(np.int64).max


class _Graph:
    """The current tensor is an image (n, channels, h, w) or a sequence (n, t, channels)."""

    def __init__(self, seed):
        self.rng, self.nodes, self.constants = np.random.default_rng(seed), [], {}
        self.channels, self.is_image = self.pick([3, 8, 16]), self.rng.random() < 0.5
        self.inputs = {"x": ("n", self.channels, "h", "w") if self.is_image else ("n", "t", self.channels)}

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def __call__(self, op, *inputs, **attributes):
        names = [x if isinstance(x, str) else f"c{len(self.nodes)}_{i}" for i, x in enumerate(inputs)]
        self.constants |= {name: x for name, x in zip(names, inputs, strict=True) if not isinstance(x, str)}
        self.nodes.append(node(op, ",".join(names), f"v{len(self.nodes)}", **attributes))
        return self.nodes[-1].output[0]

    def weights(self, *shape):
        return (self.rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)

    def size(self, x, axis):
        if self.rng.random() < 0.5:
            return self("Shape", x, start=axis, end=axis + 1)
        return self("Unsqueeze", self("Gather", self("Shape", x), np.int64(axis)), ints(0))

    def join(self, *sizes):
        return self("Concat", *(size if isinstance(size, str) else ints(size) for size in sizes), axis=0)

    def free_axis(self):
        return self.pick([0, 2, 3] if self.is_image else [0, 1, 1])

    def any_halve(self, x):
        axis = self.free_axis()
        half = self("Div", self("Add", self.size(x, axis), ints(1)), ints(2))
        start, end = self.pick([(ints(0), half), (self("Neg", half), ints(INT_MAX))])
        return self("Slice", x, start, end, ints(axis))

    def any_slice(self, x):
        start, end, step = self.pick([(-1, -INT_MAX, -1), (0, 5, 1), (1, INT_MAX, 2), (-3, INT_MAX, 1), (0, -1, 1)])
        return self("Slice", x, ints(start), ints(end), ints(self.free_axis()), ints(step))

    def any_pad(self, x):
        axis = self.free_axis()
        missing = self("Mod", self("Neg", self.size(x, axis)), ints(4))
        return self("Pad", x, self.join(1, missing), "", ints(axis), mode=self.pick(["constant", "edge"]))

    def any_concat(self, x):
        return self("Concat", x, self("Tanh", x), axis=self.free_axis())

    def any_centre(self, x):
        axis = self.free_axis()
        count = self("Cast", self.size(x, axis), to=1)
        return self("Sub", x, self("Div", self("ReduceSum", x, ints(axis)), self("Add", count, np.float32(1))))

    def any_softmax(self, x):
        return self("Softmax", x, axis=self.free_axis())

    def any_cumsum(self, x):
        return self("CumSum", x, np.int64(self.free_axis()), reverse=self.pick([0, 1]))

    def any_broadcast(self, x):
        """The other input's sizes may be equal, 1, or wrong."""
        name = f"x{len(self.inputs)}"
        self.inputs[name] = ("m", 1, 1, 1)[: 3 + self.is_image]
        return self("Add", x, name)

    def any_choose_rows(self, x):
        rest = ints(*range(1, 3 + self.is_image))
        positive = self("Greater", self("ReduceSum", self("Sign", x), rest, keepdims=0), np.float32(-2.5))
        return self("Gather", x, self("Squeeze", self("NonZero", positive), ints(0)))

    def image_conv(self, x):
        size, groups = self.pick([1, 3, 3]), self.pick([1, 1, self.channels])
        features = self.channels if groups > 1 else self.pick([8, 16, 24])
        if groups > 1 and self.rng.random() < 0.5:
            x = self("Relu", self("Conv", x, self.weights(features, features, 1, 1)))
        padding = self.pick([{"pads": [size // 2] * 4}, {"auto_pad": "SAME_UPPER"}, {}])
        weights, self.channels = self.weights(features, self.channels // groups, size, size), features
        return self("Relu", self("Conv", x, weights, strides=[self.pick([1, 1, 2])] * 2, group=groups, **padding))

    def image_transposed_conv(self, x):
        return self(
            "ConvTranspose", x, self.weights(self.channels, self.channels, *[self.pick([2, 3])] * 2), strides=[2, 2]
        )

    def image_pool(self, x):
        op = self.pick(["MaxPool", "AveragePool"])
        return self(op, x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=self.pick([0, 1]))

    def image_excite(self, x):
        gates = self("GlobalAveragePool", x)
        if width := self.pick([0, 3, 8]):
            hidden = self("Relu", self("Conv", gates, self.weights(width, self.channels, 1, 1), self.weights(width)))
            gates = self("Conv", hidden, self.weights(self.channels, width, 1, 1))
        return self("Conv", self("Mul", x, self("Sigmoid", gates)), self.weights(self.channels, self.channels, 1, 1))

    def image_dense_block(self, x):
        features = [x]
        for _ in range(2):
            gained = self("Mul", self("Concat", *features, axis=1), self.weights(self.channels, 1, 1))
            features.append(self("Conv", self("Relu", gained), self.weights(8, self.channels, 1, 1)))
            self.channels += 8
        return self("Concat", *features, axis=1)

    def image_resize(self, x):
        mode = self.pick(["nearest", "linear"])
        small = self("Resize", x, "", np.float32([1, 1, self.pick([0.5, 0.7, 2]), 1.5]), mode=mode)
        return self("Add", x, self("Resize", small, "", "", self("Shape", x), mode=mode))

    def image_flatten(self, x):
        self.is_image, x = False, self("Slice", x, ints(0, 0), ints(9, 16), ints(2, 3))
        return self("Transpose", self("Reshape", x, self.join(self.size(x, 0), self.channels, -1)), perm=[0, 2, 1])

    def sequence_dense(self, x):
        weights = self.weights(self.pick([8, 16, 24]), self.channels).T
        self.channels = weights.shape[1]
        return self("LayerNormalization", self("MatMul", x, weights), np.ones(self.channels, np.float32))

    def sequence_roll(self, x):
        def dense(x):
            return self("Add", self("MatMul", x, self.weights(16, self.channels).T), self.weights(16))

        y, axis, cut = dense(x), self.free_axis(), ints(self.pick([-2, 1]))
        parts = [self("Slice", y, *ends, ints(axis)) for ends in ((cut, ints(INT_MAX)), (ints(0), cut))]
        rolled, others = self("Concat", *parts, axis=axis), [dense(x) for _ in range(self.pick([0, 2]))]
        self.channels = 16
        return self("Sum", rolled, *(self("Softmax", other) for other in others))

    def sequence_positions(self, x):
        table = self.weights(40, self.channels)
        if self.rng.random() < 0.5:
            return self("Add", x, self("Slice", table, ints(0), self.size(x, 1)))
        return self(
            "Add", x, self("Gather", table, self("Range", np.int64(0), self("Squeeze", self.size(x, 1)), np.int64(1)))
        )

    def sequence_attention(self, x):
        batch, length, heads = self.size(x, 0), self.size(x, 1), 1 + (self.channels % 2 == 0)
        parts = self("Reshape", x, self.join(batch, length, heads, self.channels // heads))
        q, k = (self("Transpose", parts, perm=order) for order in ([0, 2, 1, 3], [0, 2, 3, 1]))
        mask = self("Trilu", self("Expand", np.float32(-1e4), self.join(length, length)), np.int64(1))
        mixed = self("MatMul", self("Softmax", self("Add", self("MatMul", q, k), mask)), q)
        return self("Reshape", self("Transpose", mixed, perm=[0, 2, 1, 3]), ints(0, 0, self.channels))

    def sequence_last(self, x):
        return self("Add", x, self("Gather", x, self.pick([ints(-1), self("Sub", self.size(x, 1), ints(1))]), axis=1))

    def sequence_recurrent(self, x):
        op, gates = self.pick([("RNN", 1), ("GRU", 3), ("LSTM", 4)])
        weights = [self.weights(2, gates * 4, size) * 3 for size in (self.channels, 4)]
        y = self(op, self("Transpose", x, perm=[1, 0, 2]), *weights, hidden_size=4, direction="bidirectional")
        self.channels = 8
        return self("Reshape", self("Transpose", y, perm=[2, 0, 1, 3]), ints(0, 0, 8))

    def sequence_swap(self, x):
        return self("Transpose", x, perm=[1, 0, 2])


def changing_graph(seed):
    """A model, and each input's shape, in which free sizes are names."""
    graph, x = _Graph(seed), "x"
    for _ in range(graph.pick([2, 3, 5])):
        kind = graph.pick(["any", "image" if graph.is_image else "sequence"])
        x = getattr(graph, graph.pick([name for name in vars(_Graph) if name.startswith(kind)]))(x)
    proto = model(graph.nodes, {}, x, graph.constants)
    proto.graph.input.extend(declare(name, np.float32(0), shape) for name, shape in graph.inputs.items())
    return proto, graph.inputs


def requests(shapes, seed, count):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        sizes = {"n": rng.choice([0, 1, 1, 2, 2, 3, 3, 8]), **{name: rng.choice(EDGES) for name in "thw"}}
        sizes["m"] = rng.choice([1, sizes["n"], sizes["n"], 2])
        if rng.random() < 0.2:
            sizes["t"] = sizes["h"] = sizes["w"] = sizes["n"]
        yield {
            name: rng.standard_normal([sizes.get(n, n) for n in shape], np.float32) for name, shape in shapes.items()
        }


def outcome(net, feeds):
    try:
        return list(net.run(feeds).values())
    except dn.DualnetError as error:
        return error


def open_network(content, backend, **options):
    """The backend "ranges" is NumPy with free sizes, which tests tracing and the passes without compiling."""
    with mock.patch.object(Reference, "plans_for_ranges", backend == "ranges"):
        return load(content, backend.replace("ranges", "reference"), **options)


def check_series(proto, series, backend, tolerance=2e-4, **options):
    """One network takes all requests. The reference backend plans each for its exact shapes.

    Returns how many had results to compare. Both must refuse the others.
    """
    compared = 0
    with open_network(proto, backend, **options) as net:
        for feeds in series:
            with load(proto) as fresh:
                got, want = outcome(net, feeds), outcome(fresh, feeds)
            shapes = {name: getattr(x, "shape", None) for name, x in feeds.items()}
            if isinstance(want, InputError) and "range 0 to -1" in str(want):
                continue  # exact plans fold, and so notice, an index into an empty tensor that no result depends on
            if isinstance(want, Exception) or isinstance(got, Exception):
                assert type(got) is type(want), (shapes, str(got)[:300], str(want)[:300])
                continue
            try:
                assert_all_close(got, want, tolerance)
            except AssertionError as error:
                error.add_note(f"at {shapes}")
                raise
            compared += 1
        with open_network(proto, backend, **options) as fresh:  # what came before has left no trace
            if not isinstance(got, Exception):
                np.testing.assert_equal(got, outcome(fresh, feeds))
    return compared


def check_changing_graph(seed, backend, **options):
    proto, shapes = changing_graph(seed)
    check_series(proto, requests(shapes, seed, 12), backend, **options)

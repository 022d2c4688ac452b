"""Each kernel on packed bits against plain NumPy on the signs themselves."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

import dualnet as dn
import graphs
from dualnet.ir.layout import pack_bits
from dualnet.ops import bits
from dualnet.ops.binary import BinaryConv, BinaryConvToBits, PackBits, PoolBits
from dualnet.ops.decompositions import decompose
from dualnet.ops.window import Window
from dualnet.planning.plan import Plan
from dualnet_opencl.device import devices
from opencl.cases import as_a_gpu
from passes.binary.models import Model, ops, random_chain

pytestmark = pytest.mark.usefixtures("guard_regions")


def packed(planes):
    """Booleans (planes, batch, features, y, x) as words, with the planes alternating."""
    words = np.stack([pack_bits(plane, 1) for plane in planes], 2)
    return words.reshape(len(words), -1, *words.shape[3:])


@dataclass(frozen=True)
class Case:
    depth: int
    features: int
    image: tuple = (5, 6)
    size: tuple = (3, 3)
    stride: tuple = (1, 1)
    dilation: tuple = (1, 1)
    before: tuple = (1, 1)
    after: tuple = (1, 1)
    pad_value: int = 0
    groups: int = 1
    planes: int = 1
    batch: int = 2

    def operands(self):
        """Random bits, but the first images and filters are constant patterns, which drive the counters furthest."""
        rng = np.random.default_rng(self.depth)
        x = rng.random((self.planes, self.batch, self.groups * self.depth, *self.image)) < 0.5
        weights = rng.random((self.groups * self.features, self.depth, *self.size)) < 0.5
        x[:, 0, :, : self.image[0] // 2], weights[0], weights[1:2] = True, True, False
        odd = np.arange(self.depth) % 4 == 0  # one bit of each nibble: against its opposite, a look-up's lowest score
        x[:, -1, : self.depth, -1, -1], weights[2:3] = ~odd, odd[:, None, None]
        return x, weights

    def sums(self, x, weights):
        margins = [(0, 0), (0, 0), *zip(self.before, self.after, strict=True)]
        signs = np.pad((2.0 * x - 1).sum(0), margins, constant_values=self.pad_value * self.planes)
        span = [(size - 1) * gap + 1 for size, gap in zip(self.size, self.dilation, strict=True)]
        windows = np.lib.stride_tricks.sliding_window_view(signs, span, (2, 3))
        windows = windows[:, :, :: self.stride[0], :: self.stride[1], :: self.dilation[0], :: self.dilation[1]]
        filters = (2.0 * weights - 1).reshape(self.groups, self.features, self.depth, *self.size)
        grouped = windows.reshape(self.batch, self.groups, self.depth, *windows.shape[2:])
        sums = np.einsum("bgcyxij,gocij->bgoyx", grouped, filters, optimize=True)
        return sums.reshape(self.batch, -1, *sums.shape[3:])

    def check(self, result, **options):
        """Every kernel on offer gives the sums, as "planar" or "interleaved" floats, or as that many planes of bits."""
        x, weights = self.operands()
        window = Window(self.size, self.stride, self.dilation, self.before, self.after)
        conv, want = BinaryConv(window, self.depth, self.groups, self.pad_value, self.planes), self.sums(x, weights)
        words = np.concatenate([packed(part) for part in np.split(x, self.groups, 2)], 1)
        if isinstance(result, int):  # thresholds that some sum meets exactly, or just misses
            levels = np.stack([want[-1, :, -1, -1], want[0, :, 0, 0] + 1][:result]).astype(np.int32)
            want = packed(want >= levels[:, None, :, None, None])
        order = (0, 2, 3, 1) if result == "interleaved" else (0, 1, 2, 3)

        def layer(b, words):
            inputs = words, b.constant(pack_bits(weights, 1))
            if isinstance(result, int):
                return b.add(BinaryConvToBits(conv), *inputs, b.constant(levels))
            return b.transpose(b.add(conv, *inputs), order)

        only = options.pop("only", "binary")
        names = [name for name in offered(layer, words, **options) if name.startswith(only)]
        assert names
        for name in names:
            got = graphs.compute(layer, words, kernels={"node": name}, strict=True, **options)
            np.testing.assert_array_equal(got, want.transpose(order), err_msg=name)


def offered(function, *arrays, **options):
    """The names of all kernels for the convolution in a graph."""
    names, initialise = [], Plan.__init__

    def noting(plan, *arguments, **keywords):
        initialise(plan, *arguments, **keywords)
        for node, choice in plan.choices.items():
            if isinstance(node.op, BinaryConv | BinaryConvToBits):
                names.extend(kernel.name for kernel in choice.backend.kernels(node))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Plan, "__init__", noting)
        graphs.network(function, *arrays, **options)[0].close()
    return names


POINTWISE = {"size": (1, 1), "before": (0, 0), "after": (0, 0)}
CASES = {
    "one bit": Case(1, 1),
    "ragged": Case(17, 37, pad_value=1),
    "whole words": Case(64, 128, pad_value=-1),
    "odd words": Case(96, 96, (9, 17)),
    "two planes": Case(40, 70, planes=2),
    "pointwise": Case(112, 200, (13, 21), **POINTWISE),
    "longest in a byte": Case(200, 70, **POINTWISE),
    "just beyond a byte": Case(208, 70, **POINTWISE),
    "one pixel": Case(784, 10, (1, 1), batch=1, **POINTWISE),
    "strided": Case(24, 33, (11, 14), (2, 5), (2, 3), before=(0, 3), after=(2, 1)),
    "dilated": Case(32, 32, (7, 9), dilation=(2, 3), before=(2, 4), after=(3, 1), pad_value=1),
    "all border": Case(9, 8, (2, 1), (5, 3), before=(6, 1), after=(2, 4)),
    "groups": Case(20, 32, groups=3, planes=2),
    "long rows": Case(512, 64, (6, 3)),
    "longest rows for int16": Case(32000, 3, (2, 3), **POINTWISE),
    "too long for int16": Case(70000, 2, (2, 3), **POINTWISE),
    "many features": Case(8, 1100, (2, 3)),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("result", ["planar", "interleaved", 1, 2])
def test_convolution(case, result, native_backend):
    CASES[case].check(result, backend=native_backend)


@pytest.mark.parametrize("features", [1, 5, 40])
def test_groups_of_any_width(features, native_backend):
    Case(7, features, groups=4).check("planar", backend=native_backend)


@pytest.mark.parametrize("threads", [1, 3, 8])
@pytest.mark.parametrize("case", [Case(64, 64, (30, 31)), Case(512, 512, (7, 7), batch=1)])
def test_any_split_between_threads(case, threads):
    for result in ("planar", 1):
        case.check(result, backend="cpu", threads=threads)


@pytest.mark.parametrize(
    ("case", "result", "only"),
    [
        (CASES["ragged"], "planar", "binary_mma_16"),
        (CASES["odd words"], 2, "binary_mma_16"),
        (replace(CASES["whole words"], size=(2, 2)), 1, "binary_mma_32"),
        (Case(256, 70, size=(1, 2), stride=(2, 3), dilation=(1, 2)), "interleaved", "binary_mma_16"),
    ],
)
def test_tensor_cores(case, result, only, tensor_cores):
    """Acted warps are slow to compile, so these few cases have each width of load. A GPU also runs all those above."""
    case.check(result, backend="opencl", only=only)


@pytest.mark.parametrize(
    ("case", "result", "tile"),
    [
        (Case(64, 64, (9, 11), pad_value=-1, batch=11), 1, "192x64"),
        (Case(40, 70, (11, 14), (2, 5), (2, 3), before=(0, 3), after=(2, 1), planes=2), 2, "192x64"),
        (Case(512, 160, (5, 3), pad_value=-1, batch=15), 1, "192x128"),
        (replace(CASES["odd words"], dilation=(2, 3), pad_value=1, batch=5), 2, "192x128"),
        (Case(256, 150, (7, 7), batch=12), "planar", "256x64"),
        (Case(17, 64, (17, 19), pad_value=-1, batch=3), "planar", "256x64"),
        (Case(128, 70, (6, 7), batch=7), "interleaved", "256x64"),
    ],
)
def test_warpgroups(case, result, tile, tensor_cores, monkeypatch):
    """On so few units a group takes several tiles, of which the last lacks some images."""
    as_a_gpu(monkeypatch, compute_units=2)
    if not devices.target_of(devices.choose(None), "buffer").warpgroups:
        pytest.skip("this card has no wgmma")
    case.check(result, backend="opencl", only=f"binary_wgmma_{tile}")


@pytest.mark.parametrize("features", [60, 128, 500])
def test_packing_words_abreast(features, opencl_device, monkeypatch):
    as_a_gpu(monkeypatch)
    x, low = graphs.random((3, features, 7, 5)), graphs.random((2, features), seed=1)

    def pack(b, x):
        return b.add(PackBits((False, False)), x, b.constant(low), b.constant(low + 1))

    got = graphs.compute(pack, x, backend="opencl", strict=True, kernels={"node": "binary_pack_tiled"})
    bound = low[:, None, :, None, None]
    np.testing.assert_array_equal(got, packed((bound <= x) & (x <= bound + 1)))


@pytest.mark.parametrize("shape", [(2, 70, 5, 7), (1, 32, 40, 53), (3, 5, 1, 1), (1, 1, 3, 3)])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2), (0, 1, 3, 2)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_packing(shape, order, dtype, native_backend):
    rng, specials = np.random.default_rng(0), [-np.inf, -1, -1e-45, -0.0, 0.0, 1e-45, 1, np.inf]
    x = rng.choice([*specials, np.nan, -np.nan, 0.5], shape).astype(dtype)
    low, high = rng.choice(specials, (2, 2, shape[1])).astype(np.float32)
    inside = (low[:, None, :, None, None] <= x) & (x <= high[:, None, :, None, None])

    def pack(b, stored):
        return b.add(PackBits((False, True)), b.transpose(stored, order), b.constant(low), b.constant(high))

    stored = np.ascontiguousarray(x.transpose(np.argsort(order)))
    got = graphs.compute(pack, stored, backend=native_backend, strict=True)
    np.testing.assert_array_equal(got, packed([inside[0], ~inside[1]]))


@pytest.mark.parametrize("words", [1, 6, 16])
def test_pooling(words, native_backend):
    rng = np.random.default_rng(0)
    x = rng.random((2, 32 * words, 7, 9)) < 0.2
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (3, 2), (1, 1)]), (5, 2), (2, 3))
    want = windows[:, :, ::2, ::3, ::2].any((4, 5))
    op = PoolBits(Window((3, 2), (2, 3), (2, 1), (3, 1), (1, 0)), want.shape[2:])
    got = graphs.compute(lambda b, x: b.add(op, x), packed([x]), backend=native_backend, strict=True)
    np.testing.assert_array_equal(got, packed([want]))


@pytest.mark.parametrize(("features", "groups"), [(17, 1), (70, 2), (96, 4), (5, 5)])
@pytest.mark.parametrize("fed_weights", [False, True])
def test_spare_bits_and_unaligned_groups(features, groups, fed_weights, backend):
    case = Case(features // groups, 3, groups=groups)
    x, weights = case.operands()
    noise = np.ones((1, case.batch, -features % 32, *case.image), bool)
    window = Window(case.size, case.stride, case.dilation, case.before, case.after)

    def layer(b, words, mask):
        return bits.binary_convolution(
            b, words, features, mask if fed_weights else b.constant(weights), window, groups, 0
        )

    got = graphs.compute(layer, packed(np.concatenate([x, noise], 2)), weights, backend=backend, strict=True)
    np.testing.assert_array_equal(got, case.sums(x, weights))


def test_a_backend_without_binary_kernels_gets_ordinary_ops():
    case, levels = Case(20, 6, groups=2, planes=2, pad_value=1), np.arange(-12, 12, dtype=np.int32).reshape(2, 12)
    x, weights = case.operands()
    op = BinaryConvToBits(BinaryConv(Window(case.size, (1, 1), (1, 1), (1, 1), (1, 1)), 20, 2, 1, 2))

    def spelled_out(b, op, *inputs):
        with pytest.MonkeyPatch.context() as patch:
            add = b.add
            patch.setattr(b, "add", lambda op, *x: decompose(op, b, *x) if "Bi" in op.label else add(op, *x))
            return b.add(op, *inputs)

    def layer(b, words):
        return spelled_out(b, op, words, b.constant(pack_bits(weights, 1)), b.constant(levels))

    words = np.concatenate([packed(part) for part in np.split(x, 2, 2)], 1)
    net, feeds = graphs.network(layer, words, backend="reference", optimize=False)
    np.testing.assert_array_equal(net.run(feeds)["y0"], packed(case.sums(x, weights) >= levels[:, None, :, None, None]))
    assert not any("Bi" in step.op for step in net.explain().steps)


@pytest.mark.parametrize(
    ("words", "features", "weights", "pad_value", "message"),
    [
        ((1, 1, 4, 4), 40, (2, 40, 1, 1), 0, "40 features need 2 uint32 words"),
        ((1, 2, 4, 4), 40, (2, 30, 1, 1), 0, "expect 30 input channels, but the input has 40"),
        ((1, 2, 4, 4), 40, (2, 40, 1), 0, "four axes"),
        ((1, 2, 4, 4), 40, (2, 40, 1, 1), 0.5, "pad value must be -1, 0 or 1, not 0.5"),
    ],
)
def test_misfits_are_named(words, features, weights, pad_value, message):
    window = Window((1, 1), (1, 1), (1, 1), (0, 0), (0, 0))

    def layer(b, x):
        return bits.binary_convolution(b, x, features, b.constant(np.ones(weights, bool)), window, 1, pad_value)

    with pytest.raises(dn.DualnetError, match=message):
        graphs.compute(layer, np.zeros(words, np.uint32), backend="reference")


@pytest.mark.parametrize("precision", ["f32", "f32_f16"])
def test_a_float_shortcut_fuses(precision, native_backend):
    m, x = Model((2, 32, 6, 6)), "x"
    for _ in range(2):
        x = m("Add", m("Add", m.conv(m("Sign", x), 32, 32, pads=[1] * 4), m.scales(32, 1, 1) * 4), x)
    steps = m.check(x, backend=native_backend, precision=precision)
    assert ops(steps) == ["PackBits", "BinaryConv"] * 2
    assert all("binary" in step.kernel for step in steps if step.op != "copy")


@pytest.mark.parametrize("seed", range(6))
def test_random_chains(seed, native_backend):
    m, result = random_chain(seed)
    m.check(result, backend=native_backend)


def test_bits_are_packed_from_images_too():
    m = Model((2, 8, 7, 7))
    x = m("Conv", "x", m.rng.integers(-1, 2, (38, 8, 3, 3)) * 1.0)
    x = m("Add", m.conv(m("Sign", x), 38, 38, pads=[1] * 4), x)
    steps = m.check(m.conv(m.step(x), 38, 4), backend="opencl", storage="texture_2d")
    assert [step.storage for step in steps if step.op == "PackBits"] == ["texture_2d", "buffer"]


def test_a_layer_that_runs_as_floats_still_stores_halves_for_its_readers():
    """Fed weights make the backend decompose the layer, after the precision has settled every type."""
    signs, weights = (np.random.default_rng(0).random(shape) < 0.5 for shape in ((1, 32, 1, 2), (8, 32, 1, 1)))
    matrix = graphs.random((7, 16))

    def layers(b, words, filters):
        sums = b.add(BinaryConv(Window((1, 1), (1, 1), (1, 1), (0, 0), (0, 0)), 32), words, filters)
        return b.matmul(b.reshape(b.crop(sums, (0, 1, 0, 1), (1, 7, 1, 1)), (1, 7)), b.constant(matrix))

    got = graphs.compute(layers, pack_bits(signs, 1), pack_bits(weights, 1), backend="opencl", precision="f16")
    sums = (2.0 * weights[1:, :, 0, 0] - 1) @ (2.0 * signs[0, :, 0, 1] - 1)
    graphs.assert_close(got, (sums @ matrix).astype(np.float32)[None], 2e-3)

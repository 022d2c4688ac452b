"""Selection, indexing, sampling and Fourier ops at sizes where kernels share out their work, against other engines."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dualnet.errors import InputError
from dualnet.planning.plan import Plan
from frontends.onnx.build import agree, assert_all_close, floats, ints, load, model, node, peer, single
from graphs import assert_close, random

pytestmark = pytest.mark.usefixtures("guard_regions")
RNG = np.random.default_rng(0)
OPTIONS = {"strict": True, "threads": 3}


def boxes(*shape):
    corners = RNG.random((*shape, 2), np.float32) * 200
    return np.concatenate([corners, corners + 10 + RNG.random(corners.shape, np.float32) * 40], -1)


def below(size, *shape):
    return RNG.integers(-size, size, shape)


def run(proto, feeds, backend):
    with load(proto, backend, **OPTIONS) as net:
        results = list(net.run(feeds).values())
        assert {step.backend for step in net.explain(feeds).steps} <= {backend}
    return results


DEFORMED = random((2, 8, 9, 7)), random((6, 4, 3, 2)), random((2, 24, 5, 7)), random((6,)), random((2, 12, 5, 7))
MODELS = {
    "top k of one long line": single("TopK", random((1, 140_001)).round(2), ints(50), outputs=2),
    "top k of rising values": single("TopK", np.sort(random((2, 3000))), ints(300), outputs=2),
    "a whole sort": single("TopK", random((2, 9300)).round(1), ints(9300), largest=0, outputs=2),
    "top k of short lines": single("TopK", random((700, 6)), ints(2), outputs=2),
    "top k of doubles": single("TopK", random((3, 1100), np.float64).round(1), ints(40), outputs=2),
    "non-zero": single("NonZero", random((5, 70, 310)).round().clip(0)),
    "non-zero of zeros": single("NonZero", np.zeros((5, 70), np.float32)),
    "compress": single("Compress", random((4, 5000, 2)), random((4500,), bool), axis=1, fed=2),
    "suppression": single(
        "NonMaxSuppression",
        boxes(2, 1500),
        random((2, 3, 1500)).round(1),
        ints(1 << 62),
        floats(0.4),
        floats(-1),
        fed=2,
    ),
    "scatter rows": single(
        "ScatterND", random((600, 300)), RNG.permutation(600)[:200, None], random((200, 300)), fed=3
    ),
    "scatter by pairs": single(
        "ScatterND", random((9, 7, 5)), below(7, 40, 30, 2), random((40, 30, 5)), reduction="add", fed=3
    ),
    "scatter elements": single(
        "ScatterElements", random((50, 70)), below(50, 1100, 70), random((1100, 70)), reduction="add", fed=3
    ),
    "scatter into a vector": single("ScatterElements", random((900,)), below(900, 9000), random((9000,)), fed=3),
    "scatter into a corner": single(
        "ScatterElements", random((4, 5, 6)), below(5, 3, 2, 4), random((3, 2, 4)), axis=1, reduction="max", fed=3
    ),
    "gather from a corner": single("GatherElements", random((40, 50, 60)), below(50, 30, 70, 9), axis=1, fed=2),
    "cumulative sum": single("CumSum", random((2, 9000)), np.int64(1), exclusive=1, reverse=1),
    "cumulative sum of columns": single("CumSum", random((30, 1300)), np.int64(0)),
    "grid sample": single("GridSample", random((2, 20, 9, 11)), random((2, 30, 21, 2)), fed=2),
    "grid sample of planes": single("GridSample", random((1, 3, 40, 31)), random((1, 50, 33, 2)), fed=2),
    "deformable convolution": single(
        "DeformConv", *DEFORMED, group=2, offset_group=2, strides=[2, 1], pads=[1, 0, 1, 2], dilations=[1, 2], fed=1
    ),
    "roi align": single(
        "RoiAlign", random((2, 70, 20, 25)), boxes(30), below(1, 30) % 2, spatial_scale=0.1, output_width=4, fed=3
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_agrees_with_onnx_runtime_and_stays_on_its_device(name, native_backend):
    for got, want in zip(run(*MODELS[name], native_backend), peer(*MODELS[name]), strict=True):
        assert_close(got, want, 1e-5)


@pytest.mark.parametrize(("length", "dtype"), [(1, "f4"), (400, "f4"), (512, "f8"), (2 * 97, "f4"), (2 * 211, "f4")])
def test_spectrograms_are_numpys_and_their_outer_bins_are_real(length, dtype, native_backend):
    x, window = random((2, 3000, 1), dtype), random((length,), dtype)
    (got,) = run(*single("STFT", x, np.int64(160), window), native_backend)
    want = np.fft.rfft(np.lib.stride_tricks.sliding_window_view(x[..., 0], length, 1)[:, ::160] * window.astype("f8"))
    assert_close(got, np.stack([want.real, want.imag], -1).astype(dtype), 10 * np.finfo(dtype).eps)
    assert not got[:, :, [0, -1], 1].any()


def test_rows_are_gathered_and_scattered_by_expanded_indices(native_backend):
    nodes = [
        node("Expand", "rows,shape", "at"),
        node("GatherElements", "x,at", "picked", axis=1),
        node("ScatterElements", "x,at,picked", axis=1, reduction="add"),
    ]
    feeds = {"x": random((2, 90, 77)), "rows": below(90, 2, 200, 1)}
    agree(model(nodes, feeds, constants={"shape": ints(2, 200, 77)}), feeds, native_backend, **OPTIONS)


def test_sums_of_duplicates_are_taken_in_order(native_backend):
    rows, updates = below(3, 5000, 1), random((5000, 2)) * 10 ** RNG.uniform(-3, 3, (5000, 2)).astype("f4")
    want = np.zeros((3, 2), np.float32)
    (got,) = run(*single("ScatterND", want, rows, updates, reduction="add", fed=3), native_backend)
    np.add.at(want, rows[:, 0], updates)
    assert_array_equal(got, want)


def test_halves_are_summed_as_floats(native_backend):
    ones = np.ones(3000, np.float16)
    proto, feeds = single("ScatterElements", ones[:2], np.zeros(3000, np.int64), ones, reduction="add", fed=3)
    assert run(proto, feeds, native_backend)[0].tolist() == [3000, 1]  # 3001 has no half


X, IMAGE = random((3, 4)), random((2, 3, 4, 5))
BAD_INPUTS = {
    "-4 to 3": single("GatherElements", X, ints([0], [4], [1]), axis=1, fed=2),
    "-3 to 2$": single("ScatterElements", X, ints([0, -4, 0, 0]), X[:1], fed=3),
    "range -3 to 2": single("ScatterND", X, ints([1 << 40]), X[:1], fed=3),
    "-3 to 2, or -4 to 3, of its axis": single("GatherND", X, ints([0, 4]), fed=2),
    "image index is outside the range 0 to 1": single("RoiAlign", IMAGE, boxes(1), ints(2), fed=3),
    "not finite": single("RoiAlign", IMAGE, floats([0, 0, np.nan, 1]), ints(0), fed=3),
    "over 8192 samples": single("RoiAlign", IMAGE, floats([0, 0, 1e9, 1]), ints(0), fed=3),
}


@pytest.mark.parametrize("message", BAD_INPUTS)
def test_a_bad_index_or_region_is_named(message, backend):
    with pytest.raises(InputError, match=message):
        run(*BAD_INPUTS[message], backend)


def sized_models(n):
    return {
        "top k": single("TopK", random((2, n)), ints(3), outputs=2),
        "non-zero": single("NonZero", random((3, n)).round()),
        "suppression": single("NonMaxSuppression", boxes(1, n), random((1, 2, n)), ints(99), floats(0.2), fed=2),
        "gather": single("GatherND", random((n, 5, 3)), below(5, n + 9, 2), fed=2),
        "scatter": single("ScatterElements", random((n, 3)), below(n, n + 9, 3), random((n + 9, 3)), fed=3),
        "cumulative sum": single("CumSum", random((2, n)), np.int64(1)),
        "grid sample": single("GridSample", random((1, 3, n, 5)), random((1, 4, n + 9, 2)), fed=2),
        "roi align": single("RoiAlign", random((1, 3, 40, n)), boxes(n + 9) / 8, np.zeros(n + 9, np.int64), fed=3),
        "spectrogram": single("STFT", random((1, 3 * n, 1)), np.int64(4), random((16,))),
    }


@pytest.mark.parametrize("name", sized_models(20))
def test_other_sizes_and_counts_need_no_new_plan(name, native_backend, monkeypatch):
    proto, feeds = sized_models(20)[name]
    with load(proto, native_backend, strict=True) as net:
        net.run(feeds)
        monkeypatch.setattr(Plan, "__init__", lambda *_, **__: pytest.fail("it planned again"))
        for size in (23, 41):
            feeds = sized_models(size)[name][1]
            assert_all_close(list(net.run(feeds).values()), peer(proto, feeds))

"""A user's own loop over a decoder's file, beside ONNX Runtime's."""

from collections import Counter

import numpy as np
import onnxruntime
import pytest

import dualnet as dn
from decoders import llama
from dualnet.planning.plan import Plan
from graphs import assert_close


def steps(session, mask, count):
    """Yield the feeds and results of a prompt with this mask, and of so many tokens after it."""
    names, rng = [entry.name for entry in session.get_outputs()], np.random.default_rng(0)
    empty = np.zeros((len(mask), llama.GROUPS, 0, llama.DEPTH), "f")
    cache = {entry.name: empty for entry in session.get_inputs() if entry.name.startswith("past")}
    for step in range(count + 1):
        new = 1 if step else mask.shape[1]
        feeds = cache | {"input_ids": rng.integers(llama.WORDS, size=(len(mask), new)), "attention_mask": mask}
        feeds |= {"position_ids": (mask.cumsum(1) - 1).clip(0)[:, -new:], "use_cache_branch": np.array([step > 0])}
        feeds = {entry.name: feeds[entry.name] for entry in session.get_inputs()}
        results = dict(zip(names, session.run(None, feeds), strict=True))
        yield feeds, results
        cache = {name: results[name.replace("past_key_values", "present")] for name in cache}
        mask = np.pad(mask, [(0, 0), (0, 1)], constant_values=1)


def padded(style):
    """On the side that each style expects. The standard's has no mask."""
    mask = np.ones((3, 7), np.int64)
    mask[1, slice(4, None) if style == "genai" else slice(3)] = style == "standard"
    return mask


@pytest.mark.parametrize("style", llama.STYLES)
def test_a_padded_batch_gives_what_onnx_runtime_does(style):
    model, mask = llama.model(style).SerializeToString(), padded(style)
    ours, theirs = (
        dn.InferenceSession(model, backend="cpu", strict=True),
        onnxruntime.InferenceSession(model),
    )
    for (_, got), (_, want) in zip(steps(ours, mask, 3), steps(theirs, mask, 3), strict=True):
        for name in want:
            assert_close(got[name], want[name], 2e-5)


@pytest.mark.parametrize("style", llama.STYLES)
def test_a_layer_neither_copies_nor_repeats_its_cache(style):
    session = dn.InferenceSession(llama.model(style).SerializeToString(), backend="cpu")
    for feeds, _ in steps(session, np.ones((1, 7), np.int64), 1):
        last = [step.op for step in session.network.explain(feeds).steps if "layers.1/" in step.nodes[-1]]
        products = {"MatMul": 4, "MatMul+add": 2, "MatMul+logistic,mul": 1}
        assert Counter(last) == {"Normalize+mul": 2, "Attention": 1, **products}


@pytest.mark.parametrize("style", llama.STYLES)
def test_two_plans_serve_all_lengths(style, monkeypatch):
    built, build = [], Plan.__init__
    monkeypatch.setattr(Plan, "__init__", lambda *given, **named: built.append(build(*given, **named)))
    session = dn.InferenceSession(llama.model(style).SerializeToString(), backend="cpu")
    for length in (9, 5, 60, 130):
        list(steps(session, np.ones((1, length), np.int64), 8))
    assert len(built) == 2


@pytest.mark.parametrize("style", ["genai", "optimum"])
def test_plans_that_are_reused_give_what_onnx_runtime_does(style):
    model = llama.model(style).SerializeToString()
    ours, theirs = dn.InferenceSession(model, backend="cpu"), onnxruntime.InferenceSession(model)
    for shape in [(2, 9), (5, 63), (2, 2), (3, 4), (4, 127), (2, 5)]:
        for feeds, want in steps(theirs, np.ones(shape, np.int64), 2):
            for got, name in zip(ours.run(None, feeds), want, strict=True):
                assert_close(got, want[name], 2e-5)


def test_halves_keep_late_positions_apart():
    model = llama.model("optimum").SerializeToString()
    feeds, _ = next(steps(exact := onnxruntime.InferenceSession(model), np.ones((1, 6), np.int64), 0))
    feeds["position_ids"] += 3000  # where halves count in twos
    halves = dn.InferenceSession(model, backend="cpu", precision="f16", crosscheck="off")
    assert_close(*(session.run(["present.0.key"], feeds)[0] for session in (halves, exact)), 4e-3)


def test_what_a_user_holds_never_changes_and_is_theirs_to_change():
    session = dn.InferenceSession(llama.model("genai").SerializeToString(), backend="cpu")
    held = [
        (feeds, results, {n: x.copy() for n, x in results.items()}) for feeds, results in steps(session, padded(""), 3)
    ]
    feeds = held[1][0]
    session.run(None, feeds | {"input_ids": feeds["input_ids"] // 2})  # another beam from the same past
    for array in held[3][1].values():
        array[...] = 0
    for _, results, before in held[:3]:
        for name, array in results.items():
            np.testing.assert_array_equal(array, before[name])

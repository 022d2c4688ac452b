"""`Generator`, against the tokens that transformers wrote with the same weights."""

import itertools
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from tokenizers import Tokenizer

import dualnet as dn
from decoders import llama
from decoders.llama import PROMPTS, recorded
from dualnet.backend.rooms import room_of
from dualnet.errors import InputError, ModelError
from dualnet.generation import cache, generator
from dualnet.generation.sampling import Sampler
from dualnet.ir.tensor import on_host
from dualnet.network.engine import Engine
from dualnet.planning.runner import Performer
from frontends.onnx.build import node, single
from graphs import random

LONG, SHORT = PROMPTS["long"], PROMPTS["short"]


@pytest.fixture(scope="module")
def writer(folder_of):
    with dn.Generator(folder_of("genai"), backend="cpu") as opened:
        yield opened


@pytest.fixture
def runs(monkeypatch):
    """Each step's count of new tokens, its cache, and its results."""
    seen, run = [], Engine.run_program

    def watched(engine, program, live):
        results = run(engine, program, live)
        if "generator.longer_cache" in program.results:
            seen.append((live["generator.tokens"].size, live["generator.cache"], results))
        return results

    monkeypatch.setattr(Engine, "run_program", watched)
    return seen


@pytest.mark.parametrize(
    ("style", "backend"),
    [*((style, "cpu") for style in llama.STYLES), ("genai", "opencl"), ("genai", "reference")],
)
def test_it_writes_what_transformers_does(folder_of, style, backend, runs):
    with dn.Generator(folder_of(style), backend=backend, strict=True) as opened:
        count = 3 if backend == "reference" else 40
        assert opened.generate(LONG, max_new_tokens=count) == recorded("long")[:count]
        rooms = {room_of(rows) for _, past, results in runs[1:] for rows in (past, results[2])}
        assert len(rooms) == 1 and (None in rooms) == (backend == "reference")
        if backend == "cpu":
            assert list(opened.stream(np.array([SHORT], np.int32), 40)) == recorded("short")


@pytest.mark.parametrize("options", [{"optimize": False}, {"crosscheck": "always"}], ids=str)
def test_options_that_change_how_the_cache_is_written(folder_of, options):
    assert dn.Generator(folder_of("optimum"), backend="cpu", **options).generate(LONG, 4) == recorded("long")[:4]


def test_a_second_step_from_one_past_leaves_the_first_alone(folder_of, native_backend, runs):
    with dn.Generator(folder_of("genai"), backend=native_backend, crosscheck="off") as opened:
        opened.generate(LONG, 3)
        _, past, (_, _, present) = runs[-1]
        live = {"generator.tokens": np.array([[5]]), "generator.cache": past}
        again = opened.network._engine.run_program(opened._step, live)[2]
        assert room_of(present) is room_of(past) is not None and room_of(again) is None
        np.testing.assert_array_equal(on_host(again)[:-1], on_host(present)[:-1])
        assert not np.array_equal(on_host(again)[-1], on_host(present)[-1])


@pytest.mark.parametrize("style", ["genai", "optimum", "merged"])
def test_a_long_prompt_is_read_in_pieces_into_a_cache_that_moves_as_it_grows(folder_of, style, runs, monkeypatch):
    for module, name, value in [(generator, "_PIECE", 16), (cache, "_ROOM_STEP", 1), (cache, "_MOST_SPARE", 0)]:
        monkeypatch.setattr(module, name, value)
    assert dn.Generator(folder_of(style), backend="cpu").generate(LONG, 40) == recorded("long")
    assert [count for count, _, _ in runs] == ([70] if style == "merged" else [14] * 5) + [1] * 39
    assert len({room_of(past) for _, past, _ in runs[1:]}) == (1 if style == "merged" else 2)


@pytest.mark.parametrize("style", ["genai", "merged"])
def test_a_prompt_that_continues_the_last_one_reuses_its_cache(folder_of, style, runs):
    opened, want = dn.Generator(folder_of(style), backend="cpu"), recorded("long")
    assert list(itertools.islice(opened.stream(LONG), 5)) == want[:5]
    for known, unread in [(7, 3), (2, 1), (0, 1)]:
        runs.clear()
        assert opened.generate(LONG + want[:known], 6) == want[known : known + 6]
        assert sum(count for count, _, _ in runs) == unread + 5
    assert opened.generate([*LONG[:66], 1, 2], 1) and opened.generate(LONG, 6) == want[:6]
    assert opened.generate(SHORT, 6) == recorded("short")[:6]


@pytest.mark.parametrize("bits", [32, 4])
def test_only_the_last_logits_are_computed(bits, monkeypatch):
    model, steps = llama.model("genai"), []
    if bits == 4:
        codes, scales = random((llama.WORDS, 3, 8), np.uint8), random((llama.WORDS, 3))
        model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (codes, scales), ("codes", "scales")))
        inputs, sizes = f"{model.graph.node[-1].input[0]},codes,scales", {"K": llama.WIDTH, "N": llama.WORDS}
        model.graph.node[-1].CopyFrom(node("com.microsoft.MatMulNBits", inputs, "logits", block_size=16, **sizes))
    run = Performer.run_plan
    monkeypatch.setattr(Performer, "run_plan", lambda *given: (steps.extend(given[1].steps()), run(*given))[1])
    dn.Generator(model, backend="cpu").generate(LONG, 1)
    assert {step.output.size for _, step, _ in steps if llama.WORDS in step.output.shape} == {llama.WORDS}


def test_no_step_works_out_positions(writer, monkeypatch):
    """They follow from the cache's length."""
    steps, run = [], Performer.run_plan
    monkeypatch.setattr(Performer, "run_plan", lambda *given: (steps.extend(given[1].steps()), run(*given))[1])
    assert writer.generate(LONG, 3) == recorded("long")[:3]
    assert {step.op.label for _, step, _ in steps if step.output.dtype.kind == "i"} == {"ArgReduce"}


def test_a_cache_that_would_evict_grows_with_the_others():
    models = llama.model("genai"), llama.model("genai")
    for evicts, model in enumerate(models):
        first = next(step for step in model.graph.node if step.op_type == "GroupQueryAttention")
        first.attribute.extend(
            map(onnx.helper.make_attribute, ("local_window_size", "sliding_window_cache"), (8, evicts))
        )
    plain, evicting = (dn.Generator(model, backend="cpu").generate(SHORT, 20) for model in models)
    assert plain == evicting != recorded("short")[:20]


def test_streams_do_not_disturb_each_other(writer):
    names = ["long", "short"] * 4
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda name: writer.generate(PROMPTS[name], 40), names)) == list(map(recorded, names))
    in_turns = zip(writer.stream(LONG, 40), writer.stream(LONG, 40), strict=True)
    assert list(in_turns) == [(token, token) for token in recorded("long")]


def test_it_stops_at_an_end_token_or_where_the_context_is_full(tmp_path):
    want = recorded("short")
    opened = dn.Generator(llama.save(tmp_path, "genai", eos_token_id=[want[8], want[4]], max_position_embeddings=20.0))
    assert opened.generate(SHORT) == want[:5]
    assert opened.generate(SHORT, stop=want[2]) == opened.generate(SHORT, stop={want[2]}) == want[:3]
    assert opened.generate(SHORT, stop=()) == want[:18]
    assert opened.generate(SHORT, 0) == []
    with pytest.raises(InputError, match="21 tokens, but the model's context holds only 20"):
        opened.stream(range(21))


def test_a_bare_file_tells_its_context_only_by_its_tables():
    with pytest.raises(InputError, match="161 tokens may be more than the model's context holds"):
        dn.Generator(llama.model("genai"), backend="cpu").generate(range(161))


def test_a_pickle_opens_the_same_folder(writer):
    assert pickle.loads(pickle.dumps(writer)).generate(SHORT, 5) == recorded("short")[:5]


def test_a_seed_repeats_a_sample(writer):
    first, again, other = (writer.generate(SHORT, 20, temperature=1.5, top_p=0.9, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    for narrow in ({"top_k": 1}, {"top_p": 1e-6}):
        assert writer.generate(SHORT, 20, temperature=3, **narrow) == recorded("short")[:20]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ((1, None, None), [1, 4, 0, 2, 3]),
        ((0.5, None, None), [1, 16, 0, 4, 9]),
        ((1, 3, None), [0, 4, 0, 2, 3]),
        ((1, None, 0.65), [0, 4, 0, 0, 3]),
        ((1, 2, 0.55), [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_in_proportion(settings, weights):
    sampler, logits = Sampler(*settings, seed=0), np.float32([0, np.log(4), -np.inf, np.log(2), np.log(3)])
    shares = np.bincount([sampler.draw(logits) for _ in range(3000)], minlength=5) / 3000
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.03)
    assert not shares[np.equal(weights, 0)].any()


@pytest.mark.parametrize(
    ("ids", "settings", "message"),
    [
        ([], {}, "no tokens"),
        ([1, 300], {}, "token 300 is not in the model's vocabulary of 300"),
        ([-1], {}, "token -1 is not"),
        ([1.5], {}, "one sequence of token ids"),
        ([[1], [2]], {}, "one sequence of token ids"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens"),
        ([1], {"stop": "end"}, "stop must be"),
        ([1], {"temperature": float("nan")}, "temperature"),
        ([1], {"top_k": 0}, "top_k"),
        ([1], {"top_p": 1.5}, "top_p"),
        ([1], {"seed": -1}, "seed"),
        ([{"role": "user", "content": "Hello"}], {}, "no chat template"),
    ],
)
def test_bad_arguments_are_refused_at_once(writer, ids, settings, message):
    with pytest.raises(InputError, match=message):
        writer.stream(ids, **settings)


def test_what_is_no_decoder_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"holds no \.onnx file"):
        dn.Generator(tmp_path)
    with pytest.raises(InputError, match="no decoder: it has no input 'input_ids'"):
        dn.Generator(single("Relu", random((2,)))[0])
    listening = llama.model("genai")
    listening.graph.input.append(llama.port("encoder_hidden_states", 1, 5, 8))
    with pytest.raises(InputError, match="input 'encoder_hidden_states'"):
        dn.Generator(listening)


def test_text_goes_in_and_comes_out(writer, folder_of):
    tokenizer, prompt = Tokenizer.from_file(str(folder_of("genai") / "tokenizer.json")), "Tides: 潮"
    tokens = writer.generate(tokenizer.encode(prompt).ids, 30)
    assert writer.generate(prompt, 30) == tokenizer.decode(tokens).rstrip("\ufffd") != ""
    assert list(writer._text.decode([], tokenizer.encode("a潮<256>b").ids)) == ["a", "潮", "b"]


TEMPLATE = """{{ bos_token }}
{% for message in messages %}
  {% if message.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}
  {% generation %}{{ message.role }}: {{ message.content | tojson }}{% endgeneration %}

{% endfor %}
{% if add_generation_prompt %}>{% endif %}"""


@pytest.mark.parametrize("place", ["file", "settings", "named"])
def test_a_chat_template_as_a_windows_editor_saves_it(tmp_path, place):
    settings = {"bos_token": {"content": "<256>"}}
    files = {"chat_template.jinja": TEMPLATE} if place == "file" else {}
    if place != "file":
        settings["chat_template"] = TEMPLATE if place == "settings" else [{"name": "default", "template": TEMPLATE}]
    llama.save(tmp_path, "genai")
    files |= {name: (tmp_path / name).read_text("utf-8") for name in ("config.json", "tokenizer.json")}
    for name, content in (files | {"tokenizer_config.json": json.dumps(settings, indent=1)}).items():
        (tmp_path / name).write_text(content, "utf-8-sig", newline="\r\n")
    opened = dn.Generator(tmp_path, backend="cpu")
    assert opened._accepted([{"role": "user", "content": "é<"}]) == opened._accepted('<256>\nuser: "é<"\n>')
    with pytest.raises(InputError, match="no tools"):
        opened.stream([{"role": "tool", "content": ""}])


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"{,}", "config.json .* is not JSON"), (b"\xff\xfe{", "UTF-8"), (b'{"eos_token_id": "2"}', "eos_token_id")],
)
def test_broken_settings_are_named(tmp_path, content, message):
    (tmp_path / "onnx").mkdir()
    onnx.save(llama.model("genai"), tmp_path / "onnx" / "model_q4.onnx")
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ModelError, match=message):
        dn.Generator(tmp_path)

"""`dualnet generate`, and cross-checking a decoder with and without a planted fault."""

import json
import re

import pytest

import dualnet as dn
from decoders import llama
from dualnet.cli import main
from dualnet.support.text import printable
from dualnet_opencl.codegen import sources

FAULTS = {  # the file, the edit, and the run that alone has that code
    "a token misses its own value": (
        "attention_few",
        "for (; j < count; j += SLOTS)",
        "for (; j < 0; j += SLOTS)",
        "a token",
    ),
    "the cache loses its first row": ("attention_few", "if (row < place) {", "if (row < place) { if (row)", "a token"),
    "a prompt sees the future": ("attention", "stop_row + n.ahead,", "stop_row + n.ahead + 1,", "a prompt"),
}


def plant(monkeypatch, name):
    file, right, wrong, _ = FAULTS[name]
    read = sources.read
    assert right in read(file), "the kernel has changed, so this fault must be planted anew"
    monkeypatch.setattr(sources, "read", lambda each: read(each).replace(right, wrong) if each == file else read(each))


def test_generate_prints_the_text_and_then_the_speed(folder_of, capsys):
    folder, settings = folder_of("genai"), {"max_new_tokens": 12, "temperature": 0.8, "top_k": 20, "seed": 3}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    assert main(["generate", str(folder), "Tides", "--backend=cpu", *flags]) == 0
    printed, want = capsys.readouterr(), dn.Generator(folder, backend="cpu").generate("Tides", **settings)
    assert printable(printed.out) == printable(want + "\n") and want
    assert re.search(r"Read 5 tokens in .* wrote 12 at [\d.]+ tokens/s", printed.err)


def test_generate_applies_the_chat_template(tmp_path, capsys):
    command = [
        "generate",
        str(llama.save(tmp_path, "genai")),
        "Why?",
        "--chat",
        "--system=Be brief.",
        "--max-new-tokens=1",
    ]
    assert main(command) == 2 and "no chat template" in capsys.readouterr().err
    (tmp_path / "chat_template.jinja").write_text("{% for m in messages %}{{ m.role[0] + m.content }}{% endfor %}")
    assert main(command) == 0 and f"Read {len('sBe brief.uWhy?')} tokens" in capsys.readouterr().err


def test_explain_shows_a_tokens_steps(folder_of, capsys):
    assert main(["explain", str(folder_of("genai")), "--backend=cpu"]) == 0
    assert capsys.readouterr().out.count("attention_few") == llama.LAYERS


@pytest.mark.parametrize(("file", "against"), [("", "cpu"), ("model.onnx", "onnxruntime")])
def test_check_needs_no_inputs(folder_of, file, against, capsys):
    assert main(["check", str(folder_of("genai") / file), "--backend=opencl", f"--against={against}"]) == 0
    assert re.search("OK: all .*those of a prompt.*those of a token", capsys.readouterr().out, re.DOTALL)


@pytest.mark.parametrize("name", FAULTS)
def test_check_names_the_layer_and_the_run_of_a_planted_fault(folder_of, name, tmp_path, monkeypatch):
    plant(monkeypatch, name)
    report, reproducer = tmp_path / "report.json", tmp_path / "step.npz"
    assert main(["check", str(folder_of("genai")), f"--report={report}", f"--reproducer={reproducer}"]) == 1
    found = json.loads(report.read_text())
    faults = [step for step in found["steps"] if step["fault"]]
    assert [(step["side"], step["nodes"][-1].rpartition("_")[0]) for step in faults] == [
        ("opencl", f"model.layers.{layer}/GroupQueryAttention") for layer in range(llama.LAYERS)
    ]
    first, last = map(
        int, re.search(rf"Steps (\d+) to (\d+) are those of {FAULTS[name][3]}", str(found["notes"])).groups()
    )
    assert all(first <= step["index"] <= last for step in faults)
    assert main(["check", str(reproducer)]) == 1


def test_a_generator_checks_its_own_token_step(folder_of, monkeypatch):
    plant(monkeypatch, "a token misses its own value")
    tokens = dn.Generator(folder_of("genai"), backend="opencl", crosscheck="always").stream(llama.PROMPTS["long"])
    assert next(tokens) == llama.recorded("long")[0]
    with pytest.raises(dn.CrosscheckError, match=r"layers\.0/GroupQueryAttention"):
        next(tokens)

"""The commands, as a user calls them. `dualnet check` has its own tests."""

import subprocess
import sys

import numpy as np
import onnx
import onnx.parser
import pytest
from PIL import Image

from dualnet.cli import demo, main

MODEL = """<ir_version: 8, opset_import: ["" : 17]>
scores (float[batch, 3] x, float[batch, 3] y) => (float[batch, 3] file, float[batch, 3] total) {
    total = Add(x, y)
    file = Softmax(total)
}"""
X, Y = np.arange(6, dtype=np.float32).reshape(2, 3), np.ones((2, 3), np.float32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.parser.parse_model(MODEL), "model.onnx")
    np.save("x.npy", X)
    np.save("y.npy", Y)
    np.savez("both.npz", x=X, y=Y)
    np.save("objects.npy", np.array([{}]))
    (tmp_path / "empty.npy").touch()
    (tmp_path / "cut.npz").write_bytes((tmp_path / "both.npz").read_bytes()[:200])


@pytest.mark.parametrize("inputs", ["both.npz", "x.npy y.npy", "y=y.npy x.npy"])
def test_run(inputs):
    assert main(f"run model.onnx {inputs} -o out.npz".split()) == 0
    with np.load("out.npz") as saved:
        np.testing.assert_array_equal(saved["total"], X + Y)
        np.testing.assert_allclose(saved["file"], np.exp(X) / np.exp(X).sum(1, keepdims=True), rtol=1e-6)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run absent.onnx", "absent.onnx"),
        ("run model.onnx x.npy", "'y' was not fed"),
        ("run model.onnx x.npy y.npy x.npy", "more files than inputs"),
        ("run model.onnx both.npz x=x.npy", "given twice"),
        ("run model.onnx x=both.npz", "names its own arrays"),
        ("run model.onnx z=x.npy", "no input 'z'"),
        ("run model.onnx absent.npy", "cannot read absent.npy"),
        ("run model.onnx objects.npy", "plain arrays"),
        ("run model.onnx empty.npy", "plain arrays"),
        ("run model.onnx cut.npz", "plain arrays"),
        ("run model.onnx both.npz -o out.npy", "2 outputs"),
        ("run model.onnx both.npz -o out.txt", "must end in"),
        ("run model.onnx both.npz -o absent/out.npz", "cannot write"),
        ("explain model.onnx --shape x=2xthree", "--shape needs"),
        ("explain model.onnx --threads 0", "threads"),
        ("bench model.onnx --seconds 0", "positive"),
        ("demo x.npy", "cannot read the photo"),
    ],
)
def test_bad_usage(words, message, capsys):
    assert main(words.split()) != 0
    assert message in capsys.readouterr().err


def test_made_up_inputs_share_named_sizes(capsys):
    assert main(["explain", "model.onnx", "--backend", "cpu", "--shape", "x=5x3"]) == 0
    assert "f32[5x3]" in capsys.readouterr().out


def test_profile_compares_with_the_peak(capsys):
    assert main(["profile", "model.onnx", "--backend", "cpu"]) == 0
    assert "measured peak" in capsys.readouterr().out


def test_bench_times_backends_and_peers(capsys):
    assert main(["bench", "model.onnx", "--seconds", "0.01"]) == 0
    rows = capsys.readouterr().out.splitlines()
    for engine in ("dualnet cpu", "dualnet opencl", "ONNX Runtime"):
        (row,) = (row for row in rows if row.startswith(engine))
        assert float(row.split()[-1]) < 1e-6


def test_devices(capsys, opencl_device):
    assert main(["devices"]) == 0
    assert opencl_device.name in capsys.readouterr().out


def test_cache_is_warmed_and_cleared(tmp_path, monkeypatch):
    monkeypatch.setenv("DUALNET_CACHE_DIR", str(tmp_path / "cache"))
    subprocess.run([sys.executable, "-m", "dualnet", "cache", "warm", "model.onnx", "--backend", "cpu"], check=True)
    run = "import sys; from dualnet.cli import main; main('run model.onnx both.npz --backend cpu'.split())"
    subprocess.run([sys.executable, "-c", f"{run}; assert 'numba' not in sys.modules"], check=True)
    (foreign := tmp_path / "cache" / "v1" / "cpu" / "notes.txt").touch()
    assert main(["cache", "clear"]) == 0
    assert list(foreign.parent.iterdir()) == [foreign]


def test_demo_without_a_network(monkeypatch, capsys):
    def offline():
        raise ConnectionError

    monkeypatch.setattr(demo, "resnet18", offline)
    Image.new("RGB", (300, 200), (40, 100, 230)).save("sky.png")
    assert main(["demo", "sky.png"]) == 0
    shown = capsys.readouterr().out
    assert "built-in model" in shown
    assert shown.count("blue 100%") == 2
    assert "backends agree" in shown

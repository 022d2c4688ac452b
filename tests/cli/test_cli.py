"""The commands, as a user calls them. `dualnet check` has its own tests."""

import errno
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnx.parser
import pytest
from PIL import Image

import dualnet as dn
from dualnet.cli import bench, demo, main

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
    "inputs", ["lr=0.1/x.npy y.npy", "y=y.npy x=lr=0.1/x.npy", "lr=0.1/both.npz", "unnamed.npz", "y.npz X.NPY"]
)
def test_ordinary_paths_and_archives(inputs, tmp_path):
    (tmp_path / "lr=0.1").mkdir()
    for old, new in (("x.npy", "lr=0.1/x.npy"), ("both.npz", "lr=0.1/both.npz"), ("x.npy", "X.NPY")):
        shutil.copy(old, new)
    np.savez("unnamed.npz", X, Y)
    np.savez("y.npz", y=Y)
    assert main(f"run model.onnx {inputs} --backend reference -o OUT.NPZ".split()) == 0
    with np.load("OUT.NPZ") as saved:
        np.testing.assert_array_equal(saved["total"], X + Y)


def test_an_archive_that_is_damaged_anywhere_gives_no_traceback(tmp_path, capsys):
    np.savez_compressed("packed.npz", x=X, y=Y)
    whole = (tmp_path / "packed.npz").read_bytes()
    for at in range(0, len(whole), 5):
        (tmp_path / "bad.npz").write_bytes(whole[:at] + bytes([whole[at] ^ 0xFF]) + whole[at + 1 :])
        main(["run", "model.onnx", "bad.npz", "--backend", "reference"])
    assert "bad.npz is not a whole" in capsys.readouterr().err


def test_a_failed_write_leaves_the_earlier_output(tmp_path, monkeypatch, capsys):
    def full_disk(file, array):
        file.write(b"part")
        raise OSError(errno.ENOSPC, "No space left on device")

    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(np, "save", full_disk)
    assert main(["run", "model.onnx", "x.npy", "y.npy", "--backend", "reference", "-o", "both.npz"]) != 0
    assert "No space left" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def save(name, signature, body):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> g {signature} {{ {body} }}'), name)


@pytest.mark.parametrize("command", ["check", "explain", "profile", "bench", "run --random", "cache warm"])
def test_a_model_that_refuses_made_up_sizes_names_the_way_out(command, capsys):
    save("picky.onnx", "(float[n] x) => (float[] y)", "rows = Constant<value_ints = [-1, 577]>() y = Reshape(x, rows)")
    assert main([*command.split(), "picky.onnx"]) != 0
    assert "--shape" in capsys.readouterr().err


def test_bench_says_so_where_random_sizes_differ(monkeypatch, capsys):
    monkeypatch.setattr(bench, "PEERS", {"ONNX Runtime": bench.PEERS["ONNX Runtime"]})  # OpenVINO crashes on it
    body = "r = RandomUniformLike(x) p = Round(r) y = NonZero(p)"
    save("random.onnx", "(float[100000] x) => (int64[] y)", body)
    assert main(["bench", "random.onnx", "--backend", "cpu", "--seconds", "0.01"]) == 0
    assert "nan" not in (shown := capsys.readouterr().out)
    assert "other shapes" in shown


def test_a_gather_is_rated_by_what_it_picks():
    save("table.onnx", "(float[9000, 8] x, int64[2] i) => (float[] y)", "y = Gather(x, i)")
    (step,) = dn.load("table.onnx", backend="cpu").explain().steps
    assert step.bytes == 2 * (2 * 8 * 4) + 2 * 8


@pytest.mark.parametrize("kind", ["16 bits", "ink on nothing", "palette"])
def test_the_demo_sees_what_a_viewer_shows(kind, tmp_path):
    grey = np.tile(np.uint8([40, 215]).repeat(150), (300, 1))
    if kind == "palette":
        photo = Image.fromarray((grey > 100).astype(np.uint8), "P")
        photo.putpalette([0, 0, 0, 0, 0, 0])
        photo.info["transparency"] = bytes([215, 40])
    else:
        ink = np.dstack([0 * grey] * 3 + [255 - grey])
        photo = Image.fromarray(grey.astype(np.uint16) * 257 if kind == "16 bits" else ink)
    photo.save("photo.png")
    np.testing.assert_allclose(
        demo._read_photo(tmp_path / "photo.png")[0, :, 0, [0, -1]].T * 255, [[40, 215]] * 3, atol=1
    )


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

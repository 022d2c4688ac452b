"""Whatever happens to its file, a network gives its own model's results, or an error if the content has changed."""

import os

import numpy as np
import onnx
import pytest

import dualnet as dn
from dualnet.frontends import source
from frontends.onnx.build import model, node

X = {"x": np.ones((1, 200), np.float32)}


def save(path, weight, side_file=None):
    """The batch is free, so the weights are not read before the first run."""
    proto = model([node("MatMul", "x,w")], X, constants={"w": np.full((200, 200), weight, np.float32)})
    onnx.save(proto, path, save_as_external_data=bool(side_file), location=side_file)


@pytest.fixture(params=["model.onnx", "weights.bin"])
def loaded(request, tmp_path, monkeypatch):
    """A network, the file that holds its weights, and that file's content for other weights."""
    monkeypatch.setattr(source, "_READ_WHOLE", 1000)
    (tmp_path / "other").mkdir()
    for folder, weight in ((tmp_path, 1), (tmp_path / "other", 2)):
        save(folder / "model.onnx", weight, None if request.param == "model.onnx" else request.param)
    os.utime(file := tmp_path / request.param, (1, 1))
    return dn.load(tmp_path / "model.onnx", backend="cpu"), file, (tmp_path / "other" / request.param).read_bytes()


HARMLESS = {
    "touched": lambda file, _: file.touch(),
    "copied over": lambda file, _: file.write_bytes(file.read_bytes()),
    "appended to": lambda file, _: file.write_bytes(file.read_bytes() + b"more"),
    "deleted": lambda file, _: file.unlink(),
    "replaced": lambda file, other: (file.unlink(), file.write_bytes(other)),
}


@pytest.mark.parametrize("event", HARMLESS)
def test_the_network_outlives(loaded, event):
    net, file, other = loaded
    HARMLESS[event](file, other)
    assert (net.run(X)["y"] == 200).all()


@pytest.mark.parametrize("kept", [None, 0, 70_000], ids=["overwritten", "emptied", "half copied"])
def test_changed_content_is_an_error_until_it_is_put_back(loaded, kept):
    net, file, other = loaded
    own = file.read_bytes()
    file.write_bytes(other if kept is None else own[:kept])
    os.utime(file, (1, 1))
    with pytest.raises(dn.DualnetError, match=f"{file.name}' was overwritten"):
        net.run(X)
    file.write_bytes(own)
    assert (net.run(X)["y"] == 200).all()


@pytest.mark.parametrize(
    ("store", "allowed"),
    [("hub/models--a--b/blobs", True), ("hub/blobs/ab", True), ("hub/elsewhere", False), ("blobs", False)],
)
def test_side_files_in_the_hugging_face_cache(tmp_path, store, allowed):
    snapshot = tmp_path / "hub/models--a--b/snapshots/0/onnx"
    for folder in (snapshot, tmp_path / store):
        folder.mkdir(parents=True)
    save(snapshot / "model.onnx", 1, "weights.bin")
    for digit, name in enumerate(("model.onnx", "weights.bin")):
        (snapshot / name).symlink_to((snapshot / name).rename(tmp_path / store / str(digit)))
    if allowed:
        assert (dn.load(snapshot / "model.onnx", backend="reference").run(X)["y"] == 200).all()
        assert dn.crosscheck(snapshot / "model.onnx", X, backends=("reference", "onnxruntime")).ok
    else:
        with pytest.raises(dn.DualnetError, match="outside the model's folder"):
            dn.load(snapshot / "model.onnx", backend="reference")

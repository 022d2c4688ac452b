"""What the reader accepts and refuses: other kinds of file, damaged models, side files and limits."""

import gc
import io
import os
import pickle
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import dualnet as dn
from dualnet.errors import InputError, LimitError, ModelError, UnsupportedError
from frontends.onnx.build import declare, graph, ints, load, model, node, run, single
from graphs import assert_close, random

X = random((2, 3))
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 90387606\n"


def zipped(member):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(member, b"")
    return content.getvalue()


@pytest.mark.parametrize(
    ("content", "verdict"),
    [
        (b"", "empty"),
        (LFS_POINTER.encode(), "Git LFS pointer"),
        (LFS_POINTER.replace("\n", "\r\n").encode("utf-16"), "Git LFS pointer"),
        (b"\n\n<!DOCTYPE html>\n<html>", "HTML page"),
        (b'\xef\xbb\xbf<html lang="en">', "HTML page"),
        (zipped("archive/data.pkl"), "PyTorch checkpoint"),
        (pickle.dumps({"weight": 1}, 2), "PyTorch checkpoint"),
        (zipped("model.onnx"), "ZIP archive"),
        (b'\x10\0\0\0\0\0\0\0{"w":{"dtype"', "safetensors"),
        (b'{"error": "not found"}', "JSON"),
        (b"Entry not found", "text file"),
        (bytes(range(255, 0, -1)), "not an ONNX or TFLite model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_named_for_what_they_are(content, verdict, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=f"model.onnx.*{verdict}"):
        load(tmp_path / "model.onnx")


def test_the_name_of_a_file_plays_no_part(tmp_path):
    proto, feeds = single("Neg", X)
    (tmp_path / "model.tflite").write_bytes(proto.SerializeToString())
    assert_close(run(str(tmp_path / "model.tflite"), feeds)[0], -X)


def test_what_is_no_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in (("absent.onnx", "No such file"), (".", "folder"), ("pipe", "not a regular file")):
        with pytest.raises(InputError, match=cause):
            load(tmp_path / name)
    with pytest.raises(InputError, match="not a dict"):
        load({})
    with pytest.raises(InputError, match="only TFLite models have signatures"):
        load(single("Neg", X)[0], signature="serving_default")


def test_every_truncation_is_refused():
    content = single("Add", X, X)[0].SerializeToString()
    for length in range(len(content)):
        with pytest.raises(ModelError):
            load(content[:length])


def test_one_refusal_lists_all_that_is_missing():
    hidden = graph([node("Nested", "a", "t", name="deep")], {}, "t")
    nodes = [
        node("vendor.Magic", "x", "a", name="first"),
        node("vendor.Magic", "a", "b", name="second"),
        node("Relu", "b", "c", name="relu", colour=1, weight=2),
        node("Pad", "c,c", "d", name="pad", mode="mirror"),
        node("Cast", "d", "e", name="cast", to=TensorProto.COMPLEX64),
        node("HannWindow", "e", "f", name="window", width=3),
        node("com.microsoft.Attention", "f,f,,,f,,f", "g", name="cached", num_heads=1),
        node("If", "g", then_branch=hidden, else_branch=hidden),
    ]
    with pytest.raises(UnsupportedError) as refusal:
        load(model(nodes, {"x": X, "words": np.array(["a"], object)}))
    assert sorted(line.strip() for line in str(refusal.value).splitlines()[1:]) == [
        "the attribute colour of Relu, in 'relu'",
        "the attribute mode='mirror' of Pad, in 'pad'",
        "the attribute weight of Relu, in 'relu'",
        "the attribute width of HannWindow, in 'window'",
        "the input past_length of Attention, in 'cached'",
        "the op Nested, in 'deep'",
        "the op vendor.Magic, in 'first', 'second'",
        "the type complex64 of Cast, in 'cast'",
        "the type string, in 'words'",
    ]


def test_an_opset_of_the_future_is_refused():
    with pytest.raises(UnsupportedError, match="Neg of opset 999"):
        load(single("Neg", X, opset=999)[0])


def test_chosen_outputs_need_only_their_own_nodes_and_inputs():
    proto = model([node("Neg", "x", "inner"), node("Unknown", "inner,other")], {"x": X, "other": X})
    assert_close(run(proto, {"x": X}, outputs=["inner"])[0], -X)
    with pytest.raises(InputError, match=r"no value 'iner'.*'inner'"):
        load(proto, outputs=["iner"])


def test_a_custom_op_serves_an_unknown_node():
    double = dn.CustomOp("Double", reference=lambda x: x * 2)
    assert_close(run(*single("vendor.Double", X), custom_ops=[double])[0], X * 2)


def test_nodes_may_come_in_any_order():
    nodes = [node("Sub", "a,b"), node("Exp", "a", "b"), node("Neg", "x", "a")]
    assert_close(run(model(nodes, {"x": X}), {"x": X})[0], -X - np.exp(-X))


def weights(dims, **fields):
    return {"w": TensorProto(name="w", data_type=TensorProto.FLOAT, dims=dims, **fields)}


ADD = [node("Add", "x,w")]
ILL_FORMED = {
    "cycle through": ([node("Add", "x,b", "a"), node("Neg", "a", "b"), node("Neg", "b")], {}),
    "nothing defines 'w'": (ADD, {}),
    "defined already": ([node("Neg", "x"), node("Abs", "x")], {}),
    "'weights' is missing": ([node("Conv", "x")], {}),
    "at most 1 inputs": ([node("Neg", "x,x")], {}),
    "'axis' is missing": ([node("Concat", "x")], {}),
    "'axis' has the wrong type": ([node("Concat", "x", axis="rows")], {}),
    "cannot be a sequence": ([node("SequenceConstruct", "x", "s"), node("Neg", "s")], {}),
    "the model names 2": ([node("Neg", "x", "z,y")], {}),
    "contradict auto_pad": ([node("MaxPool", "w", kernel_shape=[3], auto_pad="VALID", pads=[1, 1])], {"w": X[None]}),
    "take 24 bytes, but it has 20": (ADD, weights([2, 3], raw_data=bytes(20))),
    "take 24 bytes, but it has 8": (ADD, weights([2, 3], float_data=[1, 2])),
    "take 4,000,000,000 bytes, but it has 0": (ADD, weights([10**9])),
    "negative size": (ADD, weights([-2, -3], raw_data=bytes(24))),
}


@pytest.mark.parametrize("message", ILL_FORMED)
def test_ill_formed_models(message):
    nodes, constants = ILL_FORMED[message]
    with pytest.raises(ModelError, match=message):
        run(model(nodes, {"x": X}, "y", constants), {"x": X})


def peak_bytes(action):
    gc.collect()  # empties the free lists, whose reuse is not traced
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


HUGE = 1 << 40
TOO_LARGE = {
    "weights": (model(ADD, {"x": X}, "y", weights([1 << 62, 1 << 62])), {"x": X}),
    "empty weights": (model(ADD, {"x": X}, "y", weights([0, 1 << 62, 1 << 62])), {"x": X}),
    "rank": single("Reshape", X, ints(*[1] * 99, 6)),
    "fill": single("ConstantOfShape", ints(HUGE), fed=0),
    "expand": single("Expand", X, ints(HUGE, 1, 1)),
    "tile": single("Tile", X, ints(HUGE, HUGE)),
    "range": single("Range", *ints(0, HUGE, 1)),
    "pad": single("Pad", X, ints(0, 0, 0, HUGE), mode="edge"),
    "resize": single("Resize", X, None, None, ints(2, HUGE)),
    "one-hot": single("OneHot", ints(1), np.int64(HUGE), X[0, :2]),
    "random": single("RandomNormal", shape=[HUGE]),
    "dft": single("DFT", X[:, :, None], np.int64(HUGE)),
    "mel": single("MelWeightMatrix", *ints(HUGE, 16, 8000), *np.float32([0, 99])),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_limits_come_before_allocation(name):
    def attempt():
        with pytest.raises(LimitError, match=r"Limits\((memory|rank)="):
            run(*TOO_LARGE[name])

    assert peak_bytes(attempt) < 20 << 20


OUT_OF_RANGE = {
    "Gather": (X, ints(0, 2)),
    "GatherElements": (X, ints([0, -3, 0])),
    "GatherND": (X, ints([0, 3])),
    "ScatterElements": (X, ints([2, 0, 0]), X[:1]),
    "ScatterND": (X, ints([0, -4]), X[0, :1]),
    "ReverseSequence": (X, ints(1, -1, 2)),
    "RoiAlign": (X[None, None], np.zeros((1, 4), np.float32), ints(1)),
}


@pytest.mark.parametrize("fed", [1, 3])
@pytest.mark.parametrize("op", OUT_OF_RANGE)
def test_an_index_out_of_range_names_its_node(backend, op, fed):
    with pytest.raises(dn.DualnetError, match=r"'y0'.*outside the range"):
        run(*single(op, *OUT_OF_RANGE[op], fed=fed), backend)


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"])
@pytest.mark.parametrize("raw", [False, True])
def test_every_type_in_both_encodings(dtype, raw):
    dtype = np.dtype(dtype)
    bounds = np.finfo(dtype) if dtype.kind == "f" else np.iinfo("u1" if dtype.kind == "b" else dtype)
    data = np.array([bounds.min, 0, 1, bounds.max], dtype)
    tensor = helper.make_tensor("w", helper.np_dtype_to_tensor_dtype(dtype), [4], data.tobytes() if raw else data, raw)
    np.testing.assert_array_equal(run(model([], {}, "w", {"w": tensor}), {})[0], data, strict=True)


@pytest.mark.parametrize("indices", [ints(1, 5), ints([0, 1], [1, 2])], ids=["flat", "coordinates"])
def test_sparse_initializers(indices):
    proto = model(ADD, {"x": X})
    values = numpy_helper.from_array(np.float32([7, 9]), "w")
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, numpy_helper.from_array(indices), [2, 3]))
    assert_close(run(proto, {"x": X})[0], X + np.float32([[0, 7, 0], [0, 0, 9]]))


def with_side_file(path, location, **entries):
    external = [onnx.StringStringEntryProto(key=k, value=str(v)) for k, v in {"location": location, **entries}.items()]
    proto = model([], {}, "w", weights([2, 3], data_location=TensorProto.EXTERNAL, external_data=external))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(proto.SerializeToString())
    return path


@pytest.mark.parametrize(
    "location", ["../private", "sub/../../private", "..\\private", "{}/private", "link", "up/private"]
)
def test_a_side_file_outside_the_folder_is_refused(location, tmp_path):
    (tmp_path / "private").write_bytes(X.tobytes())
    path = with_side_file(tmp_path / "model" / "model.onnx", location.format(tmp_path))
    (path.parent / "link").symlink_to(tmp_path / "private")
    (path.parent / "up").symlink_to(tmp_path)
    with pytest.raises(ModelError, match="outside the model's folder"):
        load(path)


def test_the_links_of_the_hugging_face_cache_work(tmp_path):
    blob = with_side_file(tmp_path / "blobs" / "1111", "model.onnx_data")
    (blob.parent / "2222").write_bytes(X.tobytes())
    (snapshot := tmp_path / "snapshots" / "abc" / "onnx").mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../../blobs/1111")
    (snapshot / "model.onnx_data").symlink_to("../../../blobs/2222")
    assert_close(run(snapshot / "model.onnx", {})[0], X)


@pytest.mark.parametrize(
    ("content", "entries", "message"),
    [
        (None, {}, "No such file"),
        (bytes(20), {}, "needs bytes 0 to 24"),
        (bytes(24), {"offset": -4}, "needs bytes -4"),
        (bytes(24), {"offset": "four"}, "whole numbers"),
        (bytes(24), {"length": 8}, "take 24 bytes"),
        (LFS_POINTER.encode(), {}, "Git LFS pointer"),
    ],
)
def test_a_faulty_side_file(content, entries, message, tmp_path):
    if content:
        (tmp_path / "data").write_bytes(content)
    with pytest.raises(ModelError, match=f"initializer 'w'.*{message}"):
        load(with_side_file(tmp_path / "model.onnx", "data", **entries))


def test_bytes_have_no_side_files(tmp_path):
    with pytest.raises(ModelError, match="by its path"):
        load(with_side_file(tmp_path / "model.onnx", "data").read_bytes())


@pytest.fixture
def large_model(tmp_path):
    """24 layers of 1 MiB each, which together multiply by -1."""
    nodes = [node("MatMul", f"x{i},w{i}", f"x{i + 1}") for i in range(24)]
    layers = {f"w{i}": np.eye(512, dtype=np.float32) * (1 if i else -1) for i in range(24)}
    onnx.save(model(nodes, {"x0": X}, "x24", layers), tmp_path / "large.onnx")
    return tmp_path / "large.onnx", {"x0": random((2, 512))}


def test_large_weights_stay_on_disk(large_model):
    path, feeds = large_model
    assert peak_bytes(lambda: assert_close(run(path, feeds)[0], -feeds["x0"])) < path.stat().st_size / 2


def test_a_large_file_may_be_deleted_but_not_overwritten(large_model):
    path, feeds = large_model
    with load(path) as net, path.open("r+b") as file:
        path.unlink()
        assert_close(net.run(feeds)["x24"], -feeds["x0"])
        file.truncate(100)
        with pytest.raises(ModelError, match="overwritten"):
            net.run(feeds)


def test_reading_a_model_imports_no_protobuf(tmp_path):
    onnx.save(single("Add", X, X)[0], tmp_path / "model.onnx")
    script = "import sys, dualnet; dualnet.load(sys.argv[1], backend='reference'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, tmp_path / "model.onnx"], text=True).split()
    assert "dualnet.frontends.onnx" in modules
    assert not {"onnx", "google.protobuf", "ml_dtypes"} & set(modules)


def chain(length):
    """Each node also reads one further back, so that the graph has forks."""
    nodes = [node("Max" if i % 2 else "Sub", f"x{i},x{max(i - 2, 0)}", f"x{i + 1}") for i in range(length)]
    proto = model(nodes, {}, f"x{length}")
    proto.graph.input.append(declare("x0", X, X.shape))
    return proto.SerializeToString()


def test_the_work_and_memory_of_loading_grow_linearly():
    def cost(length):
        content, calls = chain(length), []
        memory = peak_bytes(lambda: load(content))
        sys.setprofile(lambda *event: calls.append(None))
        try:
            load(content)
        finally:
            sys.setprofile(None)
        return np.array([len(calls), memory])

    load(chain(10))
    assert (cost(1000) < 11 * cost(100)).all()


def test_a_graph_of_20_000_nodes():
    values = [X]
    for i in range(20_000):
        values.append((np.maximum if i % 2 else np.subtract)(values[i], values[max(i - 2, 0)]))
    np.testing.assert_array_equal(run(chain(20_000), {"x0": X})[0], values[-1])

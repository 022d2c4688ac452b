import subprocess
import sys

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import dualnet as dn
from frontends.tflite.cases import IMAGE, PLAIN, i32
from frontends.tflite.files import (
    File,
    Graph,
    Tensor,
    assert_matches,
    constant,
    fed,
    load,
    options,
    result,
    run,
    single,
    table,
)
from graphs import assert_close, random


def with_signatures():
    file = File()
    for key, graph, kind in (("add", file.main, "ADD"), ("subtract", Graph(file), "SUB")):
        left, right = fed(random((3,), seed=1), name=f"{key}_left:0"), fed((3,), name=f"{key}_right:0")
        inner = graph.op(kind, [left, right], options(kind.title()), result(shape=(3,), name=f"{key}/inner"))
        answer = graph.op("TANH", [inner], out=result(shape=(3,), name=f"{key}:0"))
        graph.gives(answer)
        inputs, outputs = (
            [table("TensorMap", name=name, tensorIndex=graph.add(tensor)) for name, tensor in side.items()]
            for side in ({"right": right, "left": left}, {"answer": answer})
        )
        signature = table("SignatureDef", inputs=inputs, outputs=outputs, signatureKey=key, subgraphIndex=graph.index)
        file.model.signatureDefs.append(signature)
    return file


def test_ports_have_their_tensors_names_by_default():
    net = load(with_signatures())
    assert (list(net.inputs), list(net.outputs)) == (["add_left:0", "add_right:0"], ["add:0"])


@pytest.mark.parametrize("key", ["add", "subtract"])
def test_a_signature_chooses_the_graph_and_the_names(key):
    file, feeds = with_signatures(), {"left": random((3,), seed=2), "right": random((3,), seed=3)}
    want = Interpreter(model_content=file.content()).get_signature_runner(key)(**feeds)
    assert_matches(load(file, signature=key).run(feeds), want)


def test_unknown_signatures_and_outputs_are_named():
    with pytest.raises(dn.DualnetError, match="no signature 'serve'; it has 'add', 'subtract'"):
        load(with_signatures(), signature="serve")
    with pytest.raises(dn.DualnetError, match="no tensor 'logits'"):
        load(with_signatures(), outputs=["logits"])


def test_any_tensor_can_be_an_output():
    file = with_signatures()
    assert_close(*run(file, outputs=["add/inner"]), sum(file.feeds.values()))
    assert list(load(file, debug=True).run(file.feeds)) == ["add:0", "add/inner"]


def test_tensors_without_names_or_with_the_same_stay_apart():
    graph, x = File().main, random((3,))
    doubled = graph.op("MUL", [fed(x, name="same"), constant(2.0, name="same")], options("Mul"), result(name="same"))
    outputs = [graph.op(kind, [doubled], out=result(name="")) for kind in ("NEG", "ABS")]
    np.testing.assert_array_equal(run(graph.gives(doubled, *outputs)), [2 * x, -2 * x, np.abs(2 * x)])


def test_a_fixed_size_is_enforced():
    with pytest.raises(dn.DualnetError, match="needs shape 3, but got 4"):
        load(single("NEG", [fed((3,), name="x")])).run({"x": random((4,))})


def partly_unsupported():
    graph, x = File().main, fed((2, 4))
    shuffled = options("FullyConnected", weightsFormat=1)
    return graph.gives(
        graph.op("NEG", [x], out=result(name="fine")),
        graph.op("LSH_PROJECTION", [x], out=result(name="hashes")),
        graph.op("LSH_PROJECTION", [x], out=result(name="more")),
        graph.op("FlexErf", [x], out=result(name="erf")),
        graph.op("FULLY_CONNECTED", [x, random((4, 4))], shuffled, result(name="dense")),
        graph.op("ADD", [x, x], options("Add", fusedActivationFunction=5), result(name="sign")),
        graph.op("ABS", [x], options("LeakyRelu", alpha=2), result(name="newer")),
        graph.op("TransformLandmarks", [x, x], out=result(name="old")),
        graph.op("LceQuantize", [x], {"width": 64}, result("int32", name="bits")),
        graph.op("RESHAPE", [Tensor("string", (1,), data=b"text"), [1]], out=result("string", name="words")),
    )


def test_one_refusal_lists_all_that_is_missing():
    with pytest.raises(dn.DualnetError) as refusal:
        load(partly_unsupported())
    for line in (
        "the op LSH_PROJECTION, in 'hashes', 'more'",
        "the custom op FlexErf, in 'erf'",
        "FULLY_CONNECTED with weights_format 1, in 'dense'",
        "ADD with activation 5, in 'sign'",
        "ABS with option number 0, in 'newer'",
        "version 1 of TransformLandmarks, in 'old'",
        "LceQuantize with option 'width', in 'bits'",
        "RESHAPE with tensors of type string, in 'words'",
    ):
        assert line in str(refusal.value)


def test_what_the_outputs_do_not_need_is_not_refused():
    assert_close(*run(partly_unsupported(), outputs=["fine"]), -random((2, 4)))


def test_a_users_op_serves_an_unknown_one_with_its_options():
    gain = dn.CustomOp("Gain", reference=lambda x, factor: x * factor, attributes={"factor": 1.0})
    file = single("Gain", [fed((3,))], {"factor": 2.5})
    assert_close(*run(file, custom_ops=[gain]), random((3,)) * np.float32(2.5))


def damaged(change):
    file = single("ADD", [fed((3,)), random((3,), seed=1)], options("Add"))
    change(file.model, *file.main.table.tensors, *file.main.table.operators)
    return file


def setting(owner, **values):
    owners = ["model", "input", "weights", "output", "operator"]
    return damaged(lambda *parts: vars(parts[owners.index(owner)]).update(values))


@pytest.mark.parametrize(
    ("file", "fault"),
    [
        (setting("model", version=4), "version 4"),
        (setting("model", subgraphs=[]), "no graph"),
        (setting("weights", shape=[4]), "needs 16 bytes, but the file holds 12"),
        (setting("weights", shape=[-3]), "impossible shape"),
        (setting("weights", shape=[2**31 - 1] * 4), "above the limit"),
        (setting("weights", shape=[1] * 99), "above the limit"),
        (setting("weights", buffer=77), "buffer 77"),
        (setting("weights", buffer=0), "read before anything has computed it"),
        (setting("input", shape=[2**31 - 1] * 3), "above the limit"),
        (setting("output", type=2), "declared as int32"),
        (setting("operator", opcodeIndex=5), "operator code 5"),
        (setting("operator", inputs=[0, 9]), "tensor 9"),
        (setting("operator", inputs=[0, 2]), "read before anything has computed it"),
        (setting("operator", inputs=[0, -1]), "cannot be left out"),
        (setting("operator", inputs=[0]), "takes 2 inputs, but has 1"),
        (setting("operator", outputs=[2, 0]), "already has a value"),
        (single("ADD", [fed((3,)), 1.0], options("Softmax", beta=2)), "another kind of operator"),
        (single("DEQUANTIZE", [constant(np.int8([1, 2, 3]), [0.1, 0.2])]), "2 scales"),
        (single("DEQUANTIZE", [constant(np.int8([1]), np.nan)]), "not finite"),
        (single("CONV_2D", [fed(IMAGE), random((2, 1, 1, 4))], options("Conv2D")), "stride must be positive"),
        (single("CONV_2D", [fed(IMAGE), random((2, 1, 1, 3))], options("Conv2D")), "expect 3 channels"),
        (single("RESIZE_BILINEAR", [fed(IMAGE), [2**31 - 1, 9]]), "above the limit"),
        (single("RANGE", [0.0, 1e30, 1.0]), "above the limit"),
        (single("TILE", [fed((3, 3)), i32(2**30, 2**30)]), "above the limit"),
        (single("LceQuantize", [fed((3,))], b"\x01\x02\x03", "int32"), "not a FlexBuffers map"),
        (single("LceQuantize", [fed((3,))], b"a\0\1\3\1\1\1\7\x11\2\x24\1", "int32"), "not a FlexBuffers map"),
    ],
)
def test_a_damaged_file_is_refused_at_load(file, fault):
    with pytest.raises(dn.DualnetError, match=fault):
        load(file)


def test_every_truncation_is_refused():
    content = PLAIN["CONV_2D-0"].content().rstrip(b"\0")
    for length in range(len(content)):
        with pytest.raises(dn.DualnetError):
            dn.load(content[:length], backend="reference")


def test_reading_needs_no_other_engine(tmp_path):
    (tmp_path / "model.bin").write_bytes(PLAIN["TFLite_Detection_PostProcess-0"].content())
    script = "import sys, dualnet; dualnet.load('model.bin', backend='reference'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split()
    assert "dualnet.frontends.tflite" in modules
    assert not {"ai_edge_litert", "tensorflow", "onnx"} & set(modules)

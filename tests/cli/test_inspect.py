"""`dualnet inspect`."""

import numpy as np
import onnx
import pytest

from dualnet.cli import main
from dualnet.planning.selection import Selector
from frontends.onnx.build import declare, graph, model, node
from frontends.tflite import files
from frontends.tflite.cases import state
from graphs import random


@pytest.fixture
def inspect(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(Selector, "__init__", None)  # no backend may be opened

    def run(content):
        (tmp_path / "model").write_bytes(content)
        status = main(["inspect", str(tmp_path / "model")])
        return status, [" ".join(line.split()) for line in capsys.readouterr().out.split("\n") if line]

    return run


def test_an_onnx_file(inspect):
    branch = graph([node("Add", "h,k", "b")], {}, "b", {"k": np.ones(5, np.float16)})
    nodes = [node("MatMul", "x,w", "h"), node("If", "c", then_branch=branch, else_branch=branch)]
    proto = model(nodes, {"c": True}, constants={"w": random((300, 5))})
    proto.graph.input.append(declare("x", np.float32(0), ["batch\x1b[2J", 300]))
    assert inspect(proto.SerializeToString()) == (
        0,
        [
            *("format: ONNX", "opsets: ai.onnx 21"),
            *(
                "input type shape",
                "c bool any",
                r"x float32 batch\x1b[2J x 300",
                "output type shape",
                "y undefined any",
            ),
            *("op count", "Add 2", "If 1", "MatMul 1"),
            *("weights tensors values bytes", "float16 2 10 20", "float32 1 1,500 6,000", "all 3 1,510 6,020"),
            "every op, attribute and type is supported",
        ],
    )


def test_all_that_is_unsupported_is_listed_after_the_rest(inspect):
    proto = model([node("org.example.Odd", "x", "h"), node("Relu", "h", tilt=2)], {})
    proto.graph.input.append(onnx.helper.make_tensor_value_info("x", onnx.TensorProto.STRING, [2]))
    status, lines = inspect(proto.SerializeToString())
    assert status == 1
    assert {"x string 2", "org.example.Odd 1", "opsets: ai.onnx 21, org.example 1"} <= set(lines)
    assert lines[-3:] == [
        "the op org.example.Odd, in 'h'",
        "the attribute tilt of Relu, in 'y'",
        "the type string, in 'x'",
    ]


def test_a_tflite_file(inspect):
    inputs = [files.fed((2, 3)), random((4, 3)), random((4, 4)), random((4,)), state(2, 4)]
    status, lines = inspect(files.single("RNN", inputs, files.options("RNN")).content())
    assert status == 0
    assert {"format: TFLite", "t0_0 float32 2x3", "RNN 1", "float32 3 32 128"} <= set(lines)
    assert "its state passes through the further inputs 't0_4'" in lines

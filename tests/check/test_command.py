"""`dualnet check`, and ONNX Runtime as a side."""

import json

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import TensorProto, helper

import dualnet as dn
from check.doubles import normal
from check.zoo import zoo
from dualnet.check import peer
from dualnet.cli import main


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    model, feeds = zoo()
    monkeypatch.chdir(tmp_path)
    onnx.save(model, "zoo.onnx")
    np.savez("feeds.npz", **feeds)
    np.save("picks.npy", feeds["picks"])


@pytest.mark.parametrize(
    ("arguments", "sides"),
    [
        ("feeds.npz", "cpu and opencl"),
        ("picks=picks.npy --precision f16", "cpu f32 and opencl f16"),
        ("feeds.npz --backend cpu --against reference", "reference and cpu"),
        ("feeds.npz --against onnxruntime", "opencl and onnxruntime"),
        ("feeds.npz --against onnxruntime --backend cpu --precision f16", "cpu and onnxruntime"),
    ],
)
def test_all_is_well(capsys, arguments, sides):
    assert main(["check", "zoo.onnx", *arguments.split()]) == 0
    assert f"steps of {sides} are right" in capsys.readouterr().out


def test_a_mismatch_exits_with_1_and_its_reproducer_replays(double, capsys, tmp_path):
    double.faults["depthwise"] = lambda y: y + 0.01
    saving = "--report r.json --report r.html --reproducer step.npz"
    assert main(f"check zoo.onnx feeds.npz --backend double {saving}".split()) == 1
    assert json.loads((tmp_path / "r.json").read_text())["ok"] is False
    assert "first bad step: depthwise" in (tmp_path / "r.html").read_text()
    capsys.readouterr()
    assert main(["check", "step.npz"]) == 1
    assert "double is wrong at 'depthwise'" in capsys.readouterr().out
    assert main(["check", "step.npz", "--backend", "opencl"]) == 0


def one_op(kind, **attributes):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 6]) for name in "xy")
    graph = helper.make_graph([helper.make_node(kind, ["x"], ["y"], "node", **attributes)], "g", [x], [y])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)


def test_made_up_inputs_and_custom_ops(capsys, tmp_path):
    onnx.save(one_op("Gain"), "gain.onnx")
    (tmp_path / "ops.py").write_text("import dualnet\nop = dualnet.CustomOp('Gain', abs, opencl='out[i] = -in0[i];')")
    assert main(["check", "gain.onnx", "--custom-ops", "ops.py"]) == 1
    assert "Made-up inputs: x (1, 6)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("absent.onnx", "cannot read"),
        ("feeds.npz", "zip archive with no step.json"),
        ("zoo.onnx x=picks.npy", "it needs floats"),
        ("zoo.onnx feeds.npz --against tpu", "unknown backend"),
        ("zoo.onnx feeds.npz --report r.pdf", "must end in"),
        ("zoo.onnx --custom-ops absent.py", "cannot run"),
        ("zoo.onnx feeds.npz --keep-f32 nobody", "keep_f32 names 'nobody'"),
    ],
)
def test_bad_usage_exits_with_2(capsys, arguments, words):
    assert main(["check", *arguments.split()]) == 2
    assert words in capsys.readouterr().err


def test_against_onnxruntime_our_fault_is_ours(double):
    double.faults["pointwise"] = lambda y: y * 1.001
    report = dn.crosscheck(*zoo(), ("double", "onnxruntime"))
    assert [(step.side, step.nodes) for step in report.faults] == [("double", ("pointwise",))]


def test_against_onnxruntime_its_difference_is_placed_at_one_step(monkeypatch):
    def with_another_epsilon(source, load=peer._load):
        model = load(source)
        next(node for node in model.graph.node if node.name == "norm").attribute.append(
            helper.make_attribute("epsilon", 0.5)
        )
        return model

    monkeypatch.setattr(peer, "_load", with_another_epsilon)
    report = dn.crosscheck(*zoo(), ("reference", "onnxruntime"))
    assert [(step.side, step.nodes) for step in report.faults] == [("onnxruntime", ("norm",))]


def test_against_onnxruntime_its_rounding_is_not_blamed_on_a_later_jump():
    """The sign of an imaginary part near zero decides between pi and -pi."""
    phase = """<ir_version: 10, opset_import: ["": 21]> g (float[1, 400] x, float[20] window) => (float[] y)
    <int64 hop = {5}, int64 first = {0}, int64 second = {1}, float zero = {0}, float pi = {3.1415927}> {
        s = STFT(x, hop, window) re = Gather<axis=3>(s, first) im = Gather<axis=3>(s, second) q = Div(im, re)
        a = Atan(q) up = Greater(im, zero) left = Less(re, zero) p = Add(a, pi) m = Sub(a, pi)
        turned = Where(up, p, m) y = Where(left, turned, a) }"""
    feeds = {"x": np.full((1, 400), -0.1, np.float32), "window": np.hanning(21)[:20].astype(np.float32)}
    report = dn.crosscheck(onnx.parser.parse_model(phase), feeds, ("cpu", "onnxruntime"))
    assert report.ok, str(report)


def test_against_onnxruntime_an_output_that_no_step_computes_is_compared(monkeypatch):
    monkeypatch.setattr(peer, "_load", lambda source: one_op("Neg"))
    report = dn.crosscheck(one_op("Identity"), {"x": normal(2, 6)}, ("reference", "onnxruntime"))
    assert report.first.side == "onnxruntime"

"""A small model of free shape for the production tests, and ways to watch a process."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import dualnet as dn
from graphs import random

FULL_SIZE = os.environ.get("DUALNET_FULL_TESTS") == "1"
SHAPES = [(batch, 8, height, width) for batch in (1, 3) for height in (9, 16, 33) for width in (12, 40)]


def model(features=32, repeats=1):
    """Convolutions, pooling, a dense layer and a softmax."""
    weights = {
        "first": random((features, 8, 3, 3)) / 8,
        "again": random((features, features, 3, 3)) / np.float32(2.1 * features**0.5),
        "dense": random((features, 10)),
        "axes": np.array([2, 3]),
    }
    nodes = [helper.make_node("Conv", ["x", "first"], ["c0"], pads=[1] * 4)]
    for i in range(repeats):
        nodes += [helper.make_node("Relu", [f"c{i}"], [f"r{i}"])]
        nodes += [helper.make_node("Conv", [f"r{i}", "again"], [f"c{i + 1}"], pads=[1] * 4)]
    nodes += [
        helper.make_node("MaxPool", [f"c{repeats}"], ["pooled"], kernel_shape=[2, 2]),
        helper.make_node("ReduceMean", ["pooled", "axes"], ["mean"], keepdims=0),
        helper.make_node("MatMul", ["mean", "dense"], ["logits"]),
        helper.make_node("Softmax", ["logits"], ["y"]),
    ]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 8, "height", "width"])
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("y", "pooled")]
    graph = helper.make_graph(
        nodes, "served", [x], outputs, [numpy_helper.from_array(w, n) for n, w in weights.items()]
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)


def relu():
    """The model that is quickest to plan for a new length."""
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["length"]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "relu", [x], [y])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)


def feeds(shape=SHAPES[0], seed=0):
    return {"x": random(shape, seed=seed)}


def same(got, want):
    return list(got) == list(want) and all(np.array_equal(got[name], want[name]) for name in want)


def is_right(net, fed):
    want = dn.load(model(), backend="reference").run(fed)
    return all(np.allclose(got, want[name], rtol=0, atol=1e-4) for name, got in net.run(fed).items())


def resident_megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def start(script, *arguments, **variables):
    """A Python process with `dn`, `np` and this module imported, in which our warnings are errors."""
    prelude = (
        "import sys, warnings, numpy as np, dualnet as dn\nfrom network import served\n"
        "warnings.simplefilter('error', dn.DualnetWarning)\n"
    )
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | {k: str(v) for k, v in variables.items()}
    command = [sys.executable, "-c", prelude + script, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def finish(process, seconds=900):
    """What it printed. It must end well, and not hang."""
    try:
        output = process.communicate(timeout=seconds)[0]
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output.strip()

"""A plan that is reused beyond its range gives a silent wrong answer. So series of shapes run on one network, and each
result is compared with that of a plan for its exact shapes."""

import copy

import numpy as np
import onnx
import pytest

from frontends.onnx import node_cases
from frontends.onnx.build import load, model, node
from frontends.tflite.cases import PLAIN, QUANTIZED
from planning import series
from planning.series import NODE_TOLERANCE, case_series, series_around, suitable_cases
from random_graphs import changing
from random_graphs.changing import changing_graph, check_changing_graph, check_series, open_network


@pytest.mark.parametrize("first", [1060, 1090])
def test_random_graphs_in_numpy(first):
    for seed in range(first, first + 30):
        check_changing_graph(seed, "ranges")


@pytest.mark.parametrize("seed", [*range(11), 5324])
def test_random_graphs(seed):
    check_changing_graph(seed, "cpu")


@pytest.mark.parametrize("seed", range(100, 106))
def test_random_graphs_in_opencl(seed):
    check_changing_graph(seed, "opencl")


@pytest.mark.parametrize(("seed", "op"), [(2033, "TakeRows+MatMul"), (2049, "Excitation"), (2510, "Conv+max+Conv")])
def test_random_graphs_reach_the_steps_that_save_launches(seed, op):
    proto, shapes = changing_graph(seed)
    with open_network(proto, "opencl") as net:
        feeds = {"x": np.zeros([5 if isinstance(size, str) else size for size in shapes["x"]], np.float32)}
        assert any(step.op.startswith(op) for step in net.explain(feeds).steps)
    check_changing_graph(seed, "opencl")


@pytest.mark.parametrize(
    ("backend", "share"),
    [("ranges", np.s_[::2]), ("ranges", np.s_[1::2]), ("cpu", np.s_[::9]), ("opencl", np.s_[4::18])],
)
def test_node_cases(backend, share):
    for cases in list(suitable_cases().values())[share]:
        case = cases[len(cases) // 2]
        try:
            check_series(*case_series(case), backend, NODE_TOLERANCE)
        except Exception as error:
            error.add_note(f"in {case.name} of onnx {onnx.__version__}")
            raise


@pytest.mark.parametrize("name", ["test_convtranspose_group_2", "test_matmulinteger"])
def test_node_cases_whose_inner_sizes_reach_zero(name, native_backend):
    check_series(*case_series(next(case for case in node_cases.all_cases() if case.name == name)), native_backend)


def tflite_series(file):
    file = copy.deepcopy(file)
    table = file.main.table
    for index in table.inputs:
        table.tensors[index].shapeSignature = [-1] * len(table.tensors[index].shape)
    return file.content(), series_around(file.main.feeds)


def test_tflite_cases():
    for name, file in list((PLAIN | QUANTIZED).items())[::2]:
        try:
            check_series(*tflite_series(file), "ranges")
        except Exception as error:
            error.add_note(f"in {name}")
            raise


def test_the_command_runs_a_model_file_and_reports_a_wrong_result(tmp_path, monkeypatch, capsys):
    right, wrong = (model([node(op, "x")], {"x": np.float32(0)}) for op in ("Softmax", "Relu"))
    onnx.save(right, path := tmp_path / "model.onnx")
    arguments = ["--backend", "ranges", "model", str(path), "x=n,t", "--sizes", "n=1,2", "t=2,3,4", "--count", "6"]
    assert series.main(arguments) == 0
    assert "6 results agree" in capsys.readouterr().out
    monkeypatch.setattr(changing, "open_network", lambda *_, **__: load(wrong))
    assert series.main(arguments) == 1
    assert "1 series failed" in capsys.readouterr().out
